//! Gives a sink each column of a row as borrowed bytes, whatever form the row arrived in.

use super::copy_text::Fields;
use super::toast::{Pointer, recycle};
use super::tuple::{Attribute, Attributes, Stored};
use super::{BadValue, NewRow, OldRow, Op, Row, Table, TableColumn, Value};
use crate::error::{Error, Result};

/// Takes a column's index in [`Table::columns`], and its value.
trait Visit: FnMut(usize, Value<'_>) -> Result<(), BadValue> {}

impl<F: FnMut(usize, Value<'_>) -> Result<(), BadValue>> Visit for F {}

enum Fault {
    /// With the index of its column, if it has one.
    Unreadable(Option<usize>, BadValue),
    /// The table's descriptor rules the row out.
    Contradiction(BadValue),
}

#[cold]
fn forbidden_null(column: &TableColumn) -> Fault {
    Fault::Contradiction(format!("column {} is NOT NULL, but has no value", column.name).into())
}

#[derive(Default)]
pub struct RowReader {
    /// The value being visited, if it had to be decompressed or unescaped.
    buffer: Vec<u8>,
    /// The same, if the source's text is not what its codec prints.
    reprinted: Vec<u8>,
}

impl RowReader {
    /// Visits every column of the new row, if there is one.
    #[inline(always)]
    pub fn read_new(
        &mut self,
        table: &Table,
        row: &Row<'_>,
        visit: impl FnMut(usize, Value<'_>) -> Result<(), BadValue>,
    ) -> Result<()> {
        let read = match row.new {
            NewRow::None => Ok(()),
            NewRow::Tuple(tuple) => self.tuple(table, row, tuple, Part::New, visit),
            NewRow::Text(line) => self.text(table, line, visit),
        };
        self.finish(table, row, read)
    }

    /// Visits the columns that WAL has of the old row.
    #[inline(always)]
    pub fn read_old(
        &mut self,
        table: &Table,
        row: &Row<'_>,
        visit: impl FnMut(usize, Value<'_>) -> Result<(), BadValue>,
    ) -> Result<()> {
        let (tuple, part) = match row.old {
            OldRow::None => return Ok(()),
            OldRow::Key(tuple) => (tuple, Part::OldKey),
            OldRow::Full(tuple) => (tuple, Part::OldRow),
        };
        let read = self.tuple(table, row, tuple, part, visit);
        self.finish(table, row, read)
    }

    #[inline]
    fn finish(&mut self, table: &Table, row: &Row<'_>, read: Result<(), Fault>) -> Result<()> {
        recycle(&mut self.buffer);
        read.map_err(|fault| self.explain(table, row, fault))
    }

    #[cold]
    fn explain(&mut self, table: &Table, row: &Row<'_>, fault: Fault) -> Error {
        let name = self.name_row(table, row);
        match fault {
            Fault::Unreadable(column, cause) => {
                table.unreadable(column, row.stamp, format!("{cause}{name}"))
            }
            Fault::Contradiction(cause) => table.contradicted(row.stamp, format!("{cause}{name}")),
        }
    }

    /// Such as " in the row with id = 3". Empty if none of the key can be read.
    #[cold]
    pub fn name_row(&mut self, table: &Table, row: &Row<'_>) -> String {
        let mut parts = Vec::new();
        let mut visit = |index: usize, value: Value<'_>| {
            if table.key.contains(&index) {
                parts.push(format!(
                    "{} = {}",
                    table.columns[index].name,
                    value.excerpt(table, index)
                ));
            }
            Ok(())
        };
        _ = match (row.new, row.old) {
            (NewRow::Text(line), _) => {
                // The key may come after the field that cannot be read.
                let mut fields = Fields::new(line, table.columns.len());
                for index in 0..table.columns.len() {
                    _ = (self.field(&mut fields, &table.columns[index]))
                        .and_then(|value| visit(index, value));
                }
                Ok(())
            }
            (NewRow::Tuple(tuple), _) => self.tuple(table, row, tuple, Part::New, visit),
            (_, OldRow::Key(tuple) | OldRow::Full(tuple)) => {
                self.tuple(table, row, tuple, Part::OldKey, visit)
            }
            (NewRow::None, OldRow::None) => Ok(()),
        };
        if parts.is_empty() {
            String::new()
        } else {
            format!(" in the row with {}", parts.join(", "))
        }
    }

    #[inline(always)]
    fn text(&mut self, table: &Table, line: &[u8], mut visit: impl Visit) -> Result<(), Fault> {
        let mut fields = Fields::new(line, table.columns.len());
        for (index, column) in table.columns.iter().enumerate() {
            let fault = |cause| Fault::Unreadable(Some(index), cause);
            match self.field(&mut fields, column).map_err(fault)? {
                Value::Null if !column.nullable => return Err(forbidden_null(column)),
                value => visit(index, value).map_err(fault)?,
            }
        }
        recycle(&mut self.reprinted);
        fields.finish().map_err(|cause| Fault::Unreadable(None, cause))
    }

    /// The next field of a COPY line, as the column's codec prints it.
    #[inline(always)]
    fn field<'a: 'b, 'b>(
        &'b mut self,
        fields: &mut Fields<'a>,
        column: &TableColumn,
    ) -> Result<Value<'b>, BadValue> {
        match fields.take(&mut self.buffer)? {
            Value::Text(text) if column.codec.needs_reprint() => {
                self.reprinted.clear();
                column.codec.reprint(text, &mut self.reprinted)?;
                Ok(Value::Text(&self.reprinted))
            }
            value => Ok(value),
        }
    }

    #[inline(always)]
    fn tuple(
        &mut self,
        table: &Table,
        row: &Row<'_>,
        tuple: &[u8],
        part: Part,
        mut visit: impl Visit,
    ) -> Result<(), Fault> {
        let row_fault = |cause| Fault::Unreadable(None, cause);
        let mut attributes = Attributes::new(tuple).map_err(row_fault)?;
        let mut old = None;
        for (index, column) in table.columns.iter().enumerate() {
            let fault = |cause| Fault::Unreadable(Some(index), cause);
            let value = match advance(&mut attributes, table, column).map_err(fault)? {
                Attribute::Stored(Stored::OutOfLine(pointer)) if part == Part::New => {
                    self.out_of_line(table, column, row, pointer, &mut old).map_err(fault)?
                }
                Attribute::Stored(stored) => {
                    Value::Datum(stored.content(&mut self.buffer).map_err(fault)?)
                }
                Attribute::Null | Attribute::Absent if part == Part::OldKey => continue,
                Attribute::Absent if column.missing.is_some() => {
                    column.missing_value().map_err(fault)?
                }
                // An old row may be from before the constraint.
                Attribute::Null | Attribute::Absent if column.nullable || part != Part::New => {
                    Value::Null
                }
                Attribute::Null | Attribute::Absent => return Err(forbidden_null(column)),
            };
            visit(index, value).map_err(fault)?;
        }
        skip_to(&mut attributes, table, table.relation.columns.len()).map_err(row_fault)?;
        attributes.finish().map_err(Fault::Contradiction)
    }

    /// `old` is how far the old row has been read for earlier columns.
    fn out_of_line<'a: 'b, 'b>(
        &'b mut self,
        table: &Table,
        column: &TableColumn,
        row: &Row<'a>,
        pointer: &[u8; 16],
        old: &mut Option<Attributes<'a>>,
    ) -> Result<Value<'b>, BadValue> {
        let pointer = Pointer::new(pointer)?;
        let unchanged = Value::Unchanged(pointer.content_bytes);
        let stored = match (row.toast.get(pointer.id), row.old) {
            (Some(chunks), _) => pointer.stored(chunks)?,
            (None, OldRow::Key(tuple) | OldRow::Full(tuple)) => {
                let old = match old {
                    Some(old) => old,
                    None => old.insert(Attributes::new(tuple)?),
                };
                match advance(old, table, column)? {
                    Attribute::Null | Attribute::Absent => return Ok(unchanged),
                    Attribute::Stored(stored) => stored,
                }
            }
            (None, OldRow::None) if row.op == Op::Update => return Ok(unchanged),
            (None, OldRow::None) => {
                let id = pointer.id;
                return Err(BadValue::from(format!("WAL has no chunks of TOAST value {id}")));
            }
        };
        pointer.content(stored, &mut self.buffer).map(Value::Datum)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    New,
    OldKey,
    OldRow,
}

#[inline(always)]
fn advance<'a>(
    attributes: &mut Attributes<'a>,
    table: &Table,
    column: &TableColumn,
) -> Result<Attribute<'a>, BadValue> {
    skip_to(attributes, table, column.attnum as usize - 1)?;
    attributes.take(column.storage)
}

#[inline(always)]
fn skip_to(attributes: &mut Attributes<'_>, table: &Table, index: usize) -> Result<(), BadValue> {
    while attributes.taken() < index {
        attributes.take(table.relation.columns[attributes.taken()].storage)?;
    }
    Ok(())
}
