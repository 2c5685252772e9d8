//! A database's encoding, as a way to UTF-8.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Charset {
    /// UTF8, or SQL_ASCII, whose text is accepted where it is valid UTF-8.
    Utf8,
}

impl Charset {
    /// Appends `text` as UTF-8. The error is the offset of the first byte that has no equivalent.
    pub fn append_utf8(&self, text: &[u8], out: &mut Vec<u8>) -> Result<(), usize> {
        std::str::from_utf8(text).map_err(|error| error.valid_up_to())?;
        out.extend_from_slice(text);
        Ok(())
    }
}
