//! What becomes of a column that a rule withholds.

use std::fmt::{self, Debug};
use std::sync::Arc;

use ring::{digest, hmac};
use serde::{Deserialize, Serialize};

use super::BadValue;
use crate::wal::Oid;

/// No printed value has a zero byte, so none has this text's hash.
const DIGESTED_TEXT: &[u8] = b"\0walpump's hash key";

const UNPRINTABLE: BadValue =
    BadValue::new("it cannot be printed. The cause is not shown, as a rule withholds the value");

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Withheld {
    Excluded,
    Hashed(HashKey),
}

/// Says what is withheld of a relation's column with this number.
pub type Withholding<'a> = dyn Fn(Oid, i16) -> Option<Withheld> + 'a;

/// A key for HMAC-SHA-256. It can be neither printed nor stored.
#[derive(Clone)]
pub struct HashKey(Arc<(hmac::Key, KeyDigest)>);

/// Tells one key from another, without giving it away.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyDigest([u8; 32]);

/// Tells one way of withholding a value from another. It has a key's digest only in hashed form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RuleDigest([u8; 8]);

impl RuleDigest {
    pub(super) const EXCLUDED: Self = Self([0; 8]);

    pub(super) fn hashed(key: &HashKey, inner: Option<Self>) -> Self {
        Self::of(b'h', key.digest().0.into_iter().chain(inner.into_iter().flat_map(|it| it.0)))
    }

    /// `None` if no field has a rule.
    pub(super) fn of_fields(fields: impl Iterator<Item = Option<Self>>) -> Option<Self> {
        let ruled = fields.zip(0u64..).filter_map(|(rule, at)| Some([at.to_le_bytes(), rule?.0]));
        let mut bytes = ruled.flatten().flatten().peekable();
        bytes.peek().is_some().then(|| Self::of(b'f', bytes))
    }

    fn of(tag: u8, bytes: impl Iterator<Item = u8>) -> Self {
        let hash = digest::digest(&digest::SHA256, &Vec::from_iter([tag].into_iter().chain(bytes)));
        Self(*hash.as_ref().first_chunk().expect("SHA-256 has 32 bytes"))
    }
}

impl fmt::Display for RuleDigest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl HashKey {
    pub fn new(secret: &[u8]) -> Self {
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret);
        let digest = hmac::sign(&key, DIGESTED_TEXT).as_ref().try_into();
        Self(Arc::new((key, KeyDigest(digest.expect("SHA-256 has 32 bytes")))))
    }

    pub fn digest(&self) -> KeyDigest {
        self.0.1
    }

    /// Replaces the text in `out[start..]` with its hash in hex. If `printed` says that it is
    /// incomplete, neither it nor the error's cause is kept, as either may show the value.
    pub(super) fn replace(
        &self,
        printed: Result<(), BadValue>,
        out: &mut Vec<u8>,
        start: usize,
    ) -> Result<(), BadValue> {
        let hash = printed.map(|()| hmac::sign(&self.0.0, &out[start..]));
        out.truncate(start);
        let mut digits = [0; 64];
        hex::encode_to_slice(hash.map_err(|_| UNPRINTABLE)?, &mut digits)
            .expect("SHA-256 has 64 digits");
        out.extend_from_slice(&digits);
        Ok(())
    }
}

impl PartialEq for HashKey {
    fn eq(&self, other: &Self) -> bool {
        self.digest() == other.digest()
    }
}

impl Eq for HashKey {}

impl Debug for HashKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("HashKey")
    }
}
