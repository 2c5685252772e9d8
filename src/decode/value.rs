//! One column's value, as a tuple or a line of `COPY` has it.

use super::{BadValue, Table, TableColumn};
use crate::catalog::Missing;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value<'a> {
    Null,
    /// An out-of-line value that an update left alone, and that WAL does not have. Only its size
    /// is known.
    Unchanged(usize),
    /// Fixed-length bytes, or a varlena's content.
    Datum(&'a [u8]),
    /// As PostgreSQL printed it, in UTF-8.
    Text(&'a [u8]),
}

impl Value<'_> {
    /// The start of its text, as the table's column with this index, for a message.
    pub fn excerpt(self, table: &Table, index: usize) -> String {
        let mut text = Vec::new();
        match self {
            Self::Datum(datum) => {
                _ = table.columns[index].codec.print(datum, &table.charset, &mut text)
            }
            Self::Text(bytes) => text.extend(bytes),
            Self::Null | Self::Unchanged(_) => text.extend(b"NULL"),
        }
        String::from_utf8_lossy(&text).chars().take(80).collect()
    }
}

impl TableColumn {
    /// The value in rows that are older than the column.
    pub fn missing_value(&self) -> Result<Value<'_>, BadValue> {
        Ok(match &self.missing {
            None => Value::Null,
            Some(Missing::Stored(datum)) => Value::Datum(datum),
            Some(Missing::Text(text)) => Value::Text(text.as_bytes()),
            Some(Missing::Unreadable) => {
                return Err(BadValue::new(
                    "its value in older rows could not be read without the module",
                ));
            }
        })
    }
}
