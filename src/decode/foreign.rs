//! Prints values of extension types, many at a time, through their own output functions.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::print::{PrintForeign, Printer};
use super::toast::recycle;
use super::{BadValue, Stamp, Table};
use crate::catalog::{OutputFunction, Storage};
use crate::error::{Class, Error, Result};
use crate::wal::Oid;

/// Calls output functions, which only a server can do.
pub trait ForeignPrinter: Send {
    /// Returns the text of each datum, in the database's encoding.
    fn print(
        &mut self,
        database: Oid,
        values: &[(&OutputFunction, Storage, &[u8])],
    ) -> Result<Vec<Vec<u8>>>;
}

/// Column values that wait to be printed, because they are foreign or contain what is.
///
/// How a container quotes an element depends on the element's text. So a value is walked twice:
/// when it is added, to find its foreign parts, and again once these have their text.
#[derive(Default)]
pub struct ForeignBatch {
    values: Vec<Waiting>,
    parts: Vec<Part>,
    bytes: Vec<u8>,
    text: Vec<u8>,
}

struct Waiting {
    table: Arc<Table>,
    column: usize,
    stamp: Option<Stamp>,
    datum: Range<usize>,
    parts: Range<usize>,
}

struct Part {
    database: Oid,
    output: Arc<OutputFunction>,
    storage: Storage,
    datum: Range<usize>,
}

impl ForeignBatch {
    /// Roughly the memory that the waiting values take.
    pub fn size_bytes(&self) -> usize {
        self.bytes.len() + size_of_val(&self.values[..]) + size_of_val(&self.parts[..])
    }

    pub fn push(
        &mut self,
        table: &Arc<Table>,
        column: usize,
        stamp: Option<Stamp>,
        datum: &[u8],
    ) -> Result<(), BadValue> {
        let Self { values, parts, bytes, text } = self;
        let mut keep = |datum: &[u8]| {
            bytes.extend_from_slice(datum);
            bytes.len() - datum.len()..bytes.len()
        };
        let (whole, first_part) = (keep(datum), parts.len());
        let foreign: &mut PrintForeign<'_> = &mut |output, storage, part, _| {
            let datum = if std::ptr::eq(part, datum) { whole.clone() } else { keep(part) };
            parts.push(Part {
                database: table.id.database,
                output: output.clone(),
                storage,
                datum,
            });
            Ok(())
        };
        let mut printer = Printer::new(&table.charset, foreign, text);
        let walked = printer.value(&table.columns[column].codec, datum);
        recycle(text);
        walked.inspect_err(|_| parts.truncate(first_part))?;
        let parts = first_part..parts.len();
        values.push(Waiting { table: table.clone(), column, stamp, datum: whole, parts });
        Ok(())
    }

    /// Moves the other batch's values to the end of this one.
    pub fn append(&mut self, other: &mut Self) {
        let shift = |range: Range<usize>, by: usize| range.start + by..range.end + by;
        let (bytes, parts) = (self.bytes.len(), self.parts.len());
        self.values.extend(other.values.drain(..).map(|value| Waiting {
            datum: shift(value.datum, bytes),
            parts: shift(value.parts, parts),
            ..value
        }));
        self.parts
            .extend(other.parts.drain(..).map(|it| Part { datum: shift(it.datum, bytes), ..it }));
        self.bytes.extend_from_slice(&other.bytes);
        recycle(&mut other.bytes);
    }

    /// Keeps only the first `count` values.
    pub fn truncate(&mut self, count: usize) {
        if let Some(first_dropped) = self.values.get(count) {
            self.parts.truncate(first_dropped.parts.start);
            self.bytes.truncate(first_dropped.datum.start);
            self.values.truncate(count);
        }
    }

    /// Gives `take` each value's UTF-8 text in order, up to the first that fails, and empties the
    /// batch.
    pub fn print(
        &mut self,
        printer: &mut dyn ForeignPrinter,
        take: impl FnMut(&[u8]),
    ) -> Result<()> {
        let printed = self.print_values(printer, take);
        self.truncate(0);
        recycle(&mut self.bytes);
        printed
    }

    fn print_values(
        &self,
        printer: &mut dyn ForeignPrinter,
        mut take: impl FnMut(&[u8]),
    ) -> Result<()> {
        let Some(first) = self.values.first() else { return Ok(()) };
        let together = match self.ask(printer, &self.parts) {
            Err(error) if error.class() == Class::Retry => return Err(first.error(error)),
            answer => answer.ok(),
        };
        let mut text = Vec::new();
        for value in &self.values {
            let alone;
            let answers = match &together {
                Some(answers) => &answers[value.parts.clone()],
                // The printer does not say which value it refused, so each is tried alone.
                None => {
                    let asked = self.ask(printer, &self.parts[value.parts.clone()]);
                    alone = asked.map_err(|error| value.refusal(error, printer))?;
                    &alone
                }
            };
            text.clear();
            (value.print(&self.bytes, answers, &mut text))
                .map_err(|cause| value.table.unreadable(Some(value.column), value.stamp, cause))?;
            take(&text);
        }
        Ok(())
    }

    /// The text of each part, from one call for each database.
    fn ask(&self, printer: &mut dyn ForeignPrinter, parts: &[Part]) -> Result<Vec<Vec<u8>>> {
        let mut calls = BTreeMap::<Oid, (Vec<_>, Vec<_>)>::new();
        for (index, part) in parts.iter().enumerate() {
            let value = (&*part.output, part.storage, &self.bytes[part.datum.clone()]);
            calls.entry(part.database).or_default().extend([(index, value)]);
        }
        let mut answers = vec![Vec::new(); parts.len()];
        for (database, (indexes, values)) in calls {
            let texts = printer.print(database, &values)?;
            if texts.len() != values.len() {
                let (got, asked) = (texts.len(), values.len());
                return Err(Error::permanent(format_args!("{got} of {asked} values were printed")));
            }
            indexes.into_iter().zip(texts).for_each(|(index, text)| answers[index] = text);
        }
        Ok(answers)
    }
}

impl Waiting {
    fn print(&self, bytes: &[u8], answers: &[Vec<u8>], out: &mut Vec<u8>) -> Result<(), BadValue> {
        let (charset, mut answers) = (&*self.table.charset, answers.iter());
        let foreign: &mut PrintForeign<'_> = &mut |_, _, _, out| {
            let text = answers.next().expect("both walks find the same parts");
            charset.append_utf8(text, out).map_err(|at| {
                BadValue::from(format!("byte {at} of its text has no equivalent in UTF-8"))
            })
        };
        let codec = &self.table.columns[self.column].codec;
        Printer::new(charset, foreign, out).value(codec, &bytes[self.datum.clone()])
    }

    /// The error for this value alone. An output function's own message may quote the value.
    fn refusal(&self, error: Error, printer: &mut dyn ForeignPrinter) -> Error {
        if !self.table.columns[self.column].codec.withholds() {
            return self.error(error);
        }
        // What the printer says when it is given no value is safe to show.
        self.error(printer.print(self.table.id.database, &[]).err().unwrap_or_else(|| {
            Error::new(
                error.class(),
                "its type's output function failed. The cause is not shown, as a rule withholds \
                 the value. Check that the extension's package is installed on this host, or move \
                 the column to exclude_columns",
            )
        }))
    }

    fn error(&self, error: Error) -> Error {
        match error.class() {
            Class::Retry => {
                let place = self.table.place(Some(self.column), self.stamp);
                Error::retry(format_args!("cannot print {place}: {error}"))
            }
            Class::Usage | Class::Permanent => {
                self.table.cannot_decode(Some(self.column), self.stamp, error)
            }
        }
    }
}
