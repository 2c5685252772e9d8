//! Checked reads of a datum's bytes, and the error for a datum that no server would write.

use std::borrow::Cow;
use std::fmt;

/// Why a value cannot be printed. The caller adds the table and the column.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BadValue(pub Cow<'static, str>);

impl BadValue {
    pub const fn new(why: &'static str) -> Self {
        Self(Cow::Borrowed(why))
    }
}

impl fmt::Display for BadValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for BadValue {}

pub(super) const CUT_SHORT: BadValue = BadValue::new("the stored value is cut short");

/// The whole of a fixed-length datum.
#[inline]
pub(super) fn exact<const N: usize>(datum: &[u8]) -> Result<[u8; N], BadValue> {
    datum.try_into().map_err(|_| wrong_length(datum.len(), N))
}

#[cold]
fn wrong_length(found: usize, expected: usize) -> BadValue {
    BadValue(format!("the stored value has {found} bytes, expected {expected}").into())
}

/// The bytes of a datum that are not yet read.
#[derive(Clone, Copy)]
pub(super) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub fn bytes(&mut self, length: usize) -> Result<&'a [u8], BadValue> {
        self.0.split_off(..length).ok_or(CUT_SHORT)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], BadValue> {
        exact(self.bytes(N)?)
    }

    #[inline]
    pub fn u16(&mut self) -> Result<u16, BadValue> {
        self.array().map(u16::from_le_bytes)
    }

    #[inline]
    pub fn u32(&mut self) -> Result<u32, BadValue> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, BadValue> {
        self.array().map(u64::from_le_bytes)
    }

    /// `count` items of `N` bytes each.
    pub fn items<const N: usize>(&mut self, count: u32) -> Result<&'a [[u8; N]], BadValue> {
        Ok(self.bytes(N * count as usize)?.as_chunks().0)
    }

    /// A second reader that starts `offset` bytes further on.
    pub fn at(self, offset: usize) -> Result<Self, BadValue> {
        self.0.get(offset..).map(Self).ok_or(CUT_SHORT)
    }

    /// The content of an embedded varlena, which is never compressed or out of line.
    #[inline]
    pub fn varlena(&mut self) -> Result<&'a [u8], BadValue> {
        let length = match self.0.first() {
            Some(first) if first & 1 == 1 => usize::from(self.bytes(1)?[0] >> 1).checked_sub(1),
            _ => (self.u32()? as usize >> 2).checked_sub(4),
        };
        self.bytes(length.ok_or(CUT_SHORT)?)
    }
}

/// How much of a datum may still be visited. Damaged links can lead to the same bytes without end.
pub(super) struct Budget(pub usize);

impl Budget {
    pub fn spend(&mut self, amount: usize) -> Result<(), BadValue> {
        let left = self.0.checked_sub(amount);
        self.0 = left.ok_or(BadValue::new("parts of the stored value overlap"))?;
        Ok(())
    }
}
