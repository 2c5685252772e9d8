//! The record that `pg_logical_emit_message` writes.

use super::Oid;
use super::record::{Fields, Malformed};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogicalMessage<'a> {
    pub database: Oid,
    /// It counts only if its transaction commits.
    pub is_transactional: bool,
    /// Text in the database's encoding.
    pub prefix: &'a [u8],
    /// Text or `bytea`. The record does not say which.
    pub content: &'a [u8],
}

impl<'a> LogicalMessage<'a> {
    /// Reads the record's main data.
    pub fn parse(main: &'a [u8]) -> Result<Self, Malformed> {
        let mut fields = Fields(main);
        let (database, [transactional, _, _, _]): (_, [u8; 4]) = (fields.take()?, fields.take()?);
        let [prefix_bytes, content_bytes]: [usize; 2] = fields.take()?;
        let prefix = fields.bytes(prefix_bytes)?.strip_suffix(b"\0");
        Ok(Self {
            database,
            is_transactional: transactional != 0,
            prefix: prefix.ok_or(Malformed("its message's prefix has no end"))?,
            content: fields.bytes(content_bytes)?,
        })
    }
}
