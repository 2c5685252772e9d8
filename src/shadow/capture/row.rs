//! Takes values out of the rows that the catalog queries return.

use std::fmt::Display;

use crate::catalog::{Charset, Storage};
use crate::pgwire::{PgError, Row};

pub fn only(mut rows: Vec<Row>) -> Result<Row, PgError> {
    rows.pop().ok_or_else(|| damaged("a row is absent"))
}

pub fn name(row: &Row, column: usize, charset: &Charset) -> String {
    charset.to_utf8_lossy(row.bytes(column).unwrap_or_default()).into_owned()
}

/// A name in a shared catalog is in the encoding of whichever database it was created from.
pub fn shared_name(row: &Row, column: usize, charset: &Charset) -> String {
    row.get(column).unwrap_or_else(|_| name(row, column, charset))
}

pub fn bytea(row: &Row, column: usize) -> Result<Vec<u8>, PgError> {
    let digits = row.bytes(column).and_then(|text| text.strip_prefix(br"\x"));
    digits.and_then(|digits| hex::decode(digits).ok()).ok_or_else(|| damaged("bytes are not hex"))
}

/// From a length, an alignment code and a by-value flag, starting at `column`.
pub fn storage(row: &Row, column: usize) -> Result<Storage, PgError> {
    let align = match row.get(column + 1)? {
        'c' => 1,
        's' => 2,
        'i' => 4,
        'd' => 8,
        code => return Err(damaged(format_args!("unknown alignment {code:?}"))),
    };
    Ok(Storage { length: row.get(column)?, align, by_value: row.flag(column + 2)? })
}

pub fn damaged(problem: impl Display) -> PgError {
    PgError::Protocol(format!("the shadow's catalog is damaged: {problem}. Run `walpump resync`"))
}
