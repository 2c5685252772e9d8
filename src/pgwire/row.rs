//! One row of a result, with its columns in text form.

use std::any::type_name;
use std::ops::Range;
use std::str::FromStr;

use super::PgError;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    body: Vec<u8>,
    columns: Vec<Option<Range<usize>>>,
}

impl Row {
    /// Reads the body of a DataRow.
    pub(super) fn parse(body: &[u8]) -> Result<Self, PgError> {
        let columns = locate_columns(body)
            .ok_or_else(|| PgError::Protocol("the server sent a malformed row".into()))?;
        Ok(Self { body: body.to_vec(), columns })
    }

    pub fn len(&self) -> usize {
        self.columns.len()
    }

    pub fn is_empty(&self) -> bool {
        self.columns.is_empty()
    }

    /// `None` for NULL, and past the last column.
    pub fn bytes(&self, column: usize) -> Option<&[u8]> {
        Some(&self.body[self.columns.get(column)?.clone()?])
    }

    pub fn get<T: FromStr>(&self, column: usize) -> Result<T, PgError> {
        self.opt(column)?.ok_or_else(|| bad_column(column, "is NULL"))
    }

    pub fn opt<T: FromStr>(&self, column: usize) -> Result<Option<T>, PgError> {
        if column >= self.len() {
            return Err(bad_column(column, "is missing"));
        }
        let parse = |bytes| {
            let text = str::from_utf8(bytes).map_err(|_| bad_column(column, "is not UTF-8"))?;
            text.parse()
                .map_err(|_| bad_column(column, &format!("is not a valid {}", type_name::<T>())))
        };
        self.bytes(column).map(parse).transpose()
    }

    pub fn flag(&self, column: usize) -> Result<bool, PgError> {
        match self.bytes(column) {
            Some(b"t") => Ok(true),
            Some(b"f") => Ok(false),
            _ => Err(bad_column(column, "is not a boolean")),
        }
    }
}

fn bad_column(column: usize, problem: &str) -> PgError {
    PgError::Protocol(format!("column {column} (from 0) of the server's answer {problem}"))
}

fn locate_columns(body: &[u8]) -> Option<Vec<Option<Range<usize>>>> {
    let (count, mut rest) = body.split_first_chunk()?;
    let mut columns = Vec::new();
    for _ in 0..u16::from_be_bytes(*count) {
        let (length, after) = rest.split_first_chunk()?;
        let start = body.len() - after.len();
        let length = usize::try_from(i32::from_be_bytes(*length)).ok();
        rest = after.get(length.unwrap_or(0)..)?;
        columns.push(length.map(|length| start..start + length));
    }
    rest.is_empty().then_some(columns)
}
