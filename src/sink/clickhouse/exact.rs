//! PostgreSQL's text of the values that their cells do not hold exactly: in a block, and in a table.

use std::ops::Range;

use super::cell::Fit;
use super::field::Field;
use super::kind::{push_string, take_length};
use super::names::EXACT_COLUMN;
use super::sql;

const EXACT: &str = EXACT_COLUMN.0;

/// A cell in a block: its row and its field.
pub type Place = (usize, usize);

struct Entry {
    place: Place,
    fit: Fit,
    /// In `ExactTexts::bytes`. `None` for a null.
    text: Option<Range<usize>>,
}

pub struct Inexact<'a> {
    pub place: Place,
    pub fit: Fit,
    /// `None` for a null.
    pub text: Option<&'a [u8]>,
}

#[derive(Default)]
pub struct ExactTexts {
    entries: Vec<Entry>,
    bytes: Vec<u8>,
}

impl ExactTexts {
    /// Returns about how many bytes that takes.
    pub fn push(&mut self, place: Place, fit: Fit, text: Option<&[u8]>) -> usize {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(text.unwrap_or_default());
        self.entries.push(Entry { place, fit, text: text.map(|_| start..self.bytes.len()) });
        size_of::<Entry>() + self.bytes.len() - start
    }

    /// Adds those of a block that follows `rows` rows.
    pub fn append(&mut self, other: &Self, rows: usize) {
        for Inexact { place: (row, field), fit, text } in other.iter() {
            self.push((rows + row, field), fit, text);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Inexact<'_>> {
        self.entries.iter().map(|Entry { place, fit, text }| Inexact {
            place: *place,
            fit: *fit,
            text: text.clone().map(|range| &self.bytes[range]),
        })
    }

    /// By row and then field, as `to_native` and `key_cells` need them.
    pub fn sort(&mut self) {
        self.entries.sort_by_key(|entry| entry.place);
    }

    /// The `_exact` column in the Native format: the maps' ends, names, null flags and texts.
    pub fn to_native(&self, fields: &[Field], rows: usize) -> [Vec<u8>; 4] {
        let [mut ends, mut names, mut nulls, mut texts] = [const { Vec::new() }; 4];
        let mut entries = self.iter().peekable();
        ends.reserve(8 * rows);
        for row in 0..rows {
            while let Some(Inexact { place, text, .. }) = entries.next_if(|it| it.place.0 == row) {
                push_string(fields[place.1].name.as_bytes(), &mut names);
                nulls.push(text.is_none().into());
                push_string(text.unwrap_or_default(), &mut texts);
            }
            ends.extend((nulls.len() as u64).to_le_bytes());
        }
        [ends, names, nulls, texts]
    }

    /// Gives `take` each row's cell of `_exact_key`. For each inexact field of `key`, it has the field's
    /// position there, `=` and the text unless that is null, and a zero byte, which no text has.
    pub fn key_cells(&self, key: &[usize], rows: usize, mut take: impl FnMut(usize, &[u8])) {
        let mut entries = self.iter().filter(|it| key.contains(&it.place.1)).peekable();
        let (mut found, mut text, mut cell) = (Vec::new(), Vec::new(), Vec::new());
        for row in 0..rows {
            found.extend(std::iter::from_fn(|| entries.next_if(|it| it.place.0 == row)));
            for (position, field) in key.iter().enumerate() {
                let Some(entry) = found.iter().find(|it| it.place.1 == *field) else { continue };
                text.extend_from_slice(itoa::Buffer::new().format(position).as_bytes());
                text.extend(entry.text.map(|_| b'='));
                text.extend_from_slice(entry.text.unwrap_or_default());
                text.push(0);
            }
            push_string(&text, &mut cell);
            take(row, &cell);
            found.clear();
            text.clear();
            cell.clear();
        }
    }
}

/// A column's name, and its value's text unless that is null.
type NamedText<'a> = (&'a [u8], Option<&'a [u8]>);

/// Splits a row's `_exact` off the front of a RowBinary answer.
pub fn take_texts<'a>(bytes: &mut &'a [u8]) -> Option<Vec<NamedText<'a>>> {
    fn string<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
        let length = take_length(bytes)?;
        bytes.split_off(..length)
    }
    let count = take_length(bytes)?;
    let entry = |_| {
        let (name, is_null) = (string(bytes)?, *bytes.split_off_first()? != 0);
        Some((name, if is_null { None } else { Some(string(bytes)?) }))
    };
    (0..count).map(entry).collect()
}

/// A condition for the rows whose `_exact` has an entry for this column.
pub fn has_entry(column: &str) -> String {
    format!("mapContains({EXACT}, {})", sql::text(column))
}

/// An expression for that entry's text, which is null without one.
pub fn entry_text(column: &str) -> String {
    format!("{EXACT}[{}]", sql::text(column))
}

/// What must happen to a table's `_exact` before one of its columns is altered. Each can be repeated.
pub enum Edit {
    Drop(String),
    Rename {
        from: String,
        to: String,
    },
    /// The text that older rows have in a new column, or `None` for a null.
    Add {
        column: String,
        text: Option<Vec<u8>>,
    },
}

impl Edit {
    /// A condition for the rows that it changes.
    pub fn rows(&self) -> String {
        match self {
            Self::Drop(column) | Self::Rename { from: column, .. } => has_entry(column),
            Self::Add { column, .. } => format!("NOT {}", has_entry(column)),
        }
    }

    /// An expression for their new `_exact`.
    pub fn result(&self) -> String {
        match self {
            Self::Drop(column) => {
                format!("mapFilter((k, v) -> k != {}, {EXACT})", sql::text(column))
            }
            Self::Rename { from, to } => {
                let (from, to) = (sql::text(from), sql::text(to));
                format!("mapApply((k, v) -> (if(k = {from}, {to}, k), v), {EXACT})")
            }
            Self::Add { column, text } => {
                let (column, text) = (sql::text(column), sql::bytes_or_null(text.as_deref()));
                format!("mapConcat({EXACT}, map({column}, CAST({text} AS Nullable(String))))")
            }
        }
    }
}
