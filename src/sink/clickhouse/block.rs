//! One table's rows on their way to one insert, column by column.

use std::sync::Arc;

use super::cell::{self, EPOCH_MICROS, Fault, Source, Way};
use super::inventory::Version;
use super::kind::{Kind, push_length, push_string, take_length};
use super::layout::{Field, LEAF_COLUMN, Layout, OWN_COLUMNS};
use crate::decode::{BadValue, ForeignBatch, ForeignPrinter, Row, RowReader, Stamp, Value};
use crate::error::Result;
use crate::wal::Lsn;

#[derive(Default)]
pub struct Column {
    /// One flag a row, if the field is nullable.
    pub nulls: Vec<u8>,
    pub cells: Vec<u8>,
}

/// A cell that is blank for now: its row and its field.
pub type Hole = (usize, usize);

/// A value that the field's type cannot hold.
pub struct Misfit {
    pub field: usize,
    pub text: String,
    /// Such as " in the row with id = 3", or empty.
    pub row: String,
}

/// The versions that a change adds. An update that changes the key adds both.
#[derive(Clone, Copy)]
pub struct Versions {
    pub deleted: Option<Version>,
    pub new: Option<Version>,
}

#[derive(Default)]
pub struct Block {
    pub rows: usize,
    pub columns: Vec<Column>,
    own: [Vec<u8>; OWN_COLUMNS.len()],
    /// Values that an update left alone, in row order.
    pub unchanged: Vec<Hole>,
    /// The rows whose key changed. Each follows the row that deletes its old key.
    pub moved: Vec<usize>,
    foreign: ForeignBatch,
    foreign_holes: Vec<Hole>,
    /// What it takes now, and what its holes will.
    pub bytes: usize,
}

/// Buffers that rows pass through.
#[derive(Default)]
pub struct Scratch {
    reader: RowReader,
    text: Vec<u8>,
    old_key: Vec<u8>,
    new_key: Vec<u8>,
}

impl Scratch {
    /// Whether an update's old row has another key than its new one.
    pub fn key_changed(&mut self, layout: &Layout, row: &Row<'_>) -> Result<bool> {
        let keep = |index: usize, value: Value<'_>, out: &mut Vec<u8>| {
            if layout.field_of[index].is_some_and(|field| layout.key.contains(&field)) {
                match value {
                    Value::Datum(bytes) | Value::Text(bytes) => push_string(bytes, out),
                    Value::Null | Value::Unchanged(_) => out.extend([0x80, 0]),
                }
            }
            Ok(())
        };
        self.old_key.clear();
        self.new_key.clear();
        self.reader
            .read_old(&layout.table, row, |index, value| keep(index, value, &mut self.old_key))?;
        self.reader
            .read_new(&layout.table, row, |index, value| keep(index, value, &mut self.new_key))?;
        Ok(self.old_key != self.new_key)
    }
}

impl Block {
    pub fn new(layout: &Layout) -> Self {
        Self {
            columns: layout.fields.iter().map(|_| Column::default()).collect(),
            ..Self::default()
        }
    }

    /// After an error or a misfit the block is of no use.
    #[inline]
    pub fn push(
        &mut self,
        layout: &Layout,
        row: &Row<'_>,
        Versions { deleted, new }: Versions,
        scratch: &mut Scratch,
    ) -> Result<Option<Misfit>> {
        if deleted.is_some() && new.is_some() {
            self.moved.push(self.rows + 1);
        }
        for (is_deleted, version) in [(true, deleted), (false, new)] {
            if let Some(version) = version
                && let Some((field, text)) =
                    self.push_version(layout, row, is_deleted, version, scratch)?
            {
                return Ok(Some(Misfit {
                    field,
                    text,
                    row: scratch.reader.name_row(&layout.table, row),
                }));
            }
        }
        Ok(None)
    }

    /// Moves the other block's rows to the end of this one.
    pub fn append(&mut self, mut other: Self) {
        for (column, more) in self.columns.iter_mut().zip(&other.columns) {
            column.nulls.extend_from_slice(&more.nulls);
            column.cells.extend_from_slice(&more.cells);
        }
        self.own.iter_mut().zip(&other.own).for_each(|(cells, more)| cells.extend_from_slice(more));
        let shift = |(row, field): Hole| (self.rows + row, field);
        self.unchanged.extend(other.unchanged.into_iter().map(shift));
        self.foreign_holes.extend(other.foreign_holes.into_iter().map(shift));
        self.moved.extend(other.moved.iter().map(|row| self.rows + row));
        self.foreign.append(&mut other.foreign);
        self.rows += other.rows;
        self.bytes += other.bytes;
    }

    /// `None` if the last row was loaded from the source.
    pub fn last_commit(&self) -> Option<Lsn> {
        // It is the high half of the last version.
        Some(Lsn(u64::from_le_bytes(*self.own[0].last_chunk()?))).filter(|&lsn| lsn != Lsn::NONE)
    }

    /// Adds the new row, or the old row's key as deleted. Returns the field and text of a misfit.
    #[inline]
    fn push_version(
        &mut self,
        layout: &Layout,
        row: &Row<'_>,
        is_deleted: bool,
        version: Version,
        scratch: &mut Scratch,
    ) -> Result<Option<(usize, String)>> {
        let (Scratch { reader, text, .. }, mut misfit) = (scratch, None);
        let mut visit = |index: usize, value: Value<'_>| {
            let Some(field) =
                layout.field_of[index].filter(|it| !is_deleted || layout.key.contains(it))
            else {
                return Ok(());
            };
            match self.push_value(layout, field, value, row.stamp, text) {
                Ok(()) => {}
                Err(Fault::Bad(bad)) => return Err(bad),
                Err(Fault::Misfit) => misfit = Some((field, value.excerpt(&layout.table, index))),
            }
            Ok::<(), BadValue>(())
        };
        if is_deleted {
            reader.read_old(&layout.table, row, &mut visit)?;
            for (index, field) in
                layout.fields.iter().enumerate().filter(|(it, _)| !layout.key.contains(it))
            {
                self.columns[index].push_blank(field);
                self.bytes += field.kind.width().unwrap_or(1);
            }
        } else {
            reader.read_new(&layout.table, row, &mut visit)?;
        }
        let (xid, time) = row.stamp.map_or((0, 0), |it| (it.xid.0, it.commit_time + EPOCH_MICROS));
        self.own[0].extend(version.to_le_bytes());
        self.own[1].extend(xid.to_le_bytes());
        self.own[2].extend(time.to_le_bytes());
        self.own[3].push(is_deleted.into());
        self.bytes += 32 + layout.fields.len();
        self.rows += 1;
        Ok(misfit)
    }

    #[inline(always)]
    fn push_value(
        &mut self,
        layout: &Layout,
        index: usize,
        value: Value<'_>,
        stamp: Option<Stamp>,
        scratch: &mut Vec<u8>,
    ) -> Result<(), Fault> {
        let (field, column, table) =
            (&layout.fields[index], &mut self.columns[index], &layout.table);
        let before = column.cells.len();
        match value {
            Value::Datum(datum) if field.way == Way::Foreign => {
                self.foreign.push(table, field.column, stamp, datum).map_err(Fault::Bad)?;
                self.foreign_holes.push((self.rows, index));
                self.bytes += 3 * datum.len() + 128;
                field.kind.push_blank(&mut column.cells);
            }
            Value::Datum(datum) => {
                let source = Source {
                    codec: &table.columns[field.column].codec,
                    charset: &table.charset,
                    scratch,
                };
                cell::from_datum(field.way, &field.kind, datum, source, &mut column.cells)?;
            }
            Value::Text(text) => {
                cell::from_text(&field.kind, text, &mut column.cells).ok_or(Fault::Misfit)?
            }
            Value::Unchanged(bytes) => {
                self.unchanged.push((self.rows, index));
                self.bytes += bytes;
                field.kind.push_blank(&mut column.cells);
            }
            Value::Null if field.nullable => field.kind.push_blank(&mut column.cells),
            Value::Null => return Err(Fault::Misfit),
        }
        if field.nullable {
            column.nulls.push(matches!(value, Value::Null).into());
        }
        self.bytes += column.cells.len() - before;
        Ok(())
    }

    /// Has the shadow print the values that only it can.
    pub fn fill_foreign(
        &mut self,
        layout: &Layout,
        printer: &mut dyn ForeignPrinter,
    ) -> Result<Option<Misfit>> {
        let (holes, mut cells, mut misfit) =
            (std::mem::take(&mut self.foreign_holes), Vec::new(), None);
        self.foreign.print(printer, |text| {
            let (field, mut cell) = (holes[cells.len()].1, Vec::new());
            if cell::from_text(&layout.fields[field].kind, text, &mut cell).is_none() {
                misfit = Some(Misfit {
                    field,
                    text: Value::Text(text).excerpt(&layout.table, 0),
                    row: String::new(),
                });
            }
            cells.push(cell);
        })?;
        if misfit.is_none() {
            self.fill(layout, holes.into_iter().zip(cells.iter().map(Vec::as_slice)).collect());
        }
        Ok(misfit)
    }

    /// Each row's cell in one field.
    pub fn cells<'a>(&'a self, layout: &'a Layout, field: usize) -> impl Iterator<Item = &'a [u8]> {
        let mut rest = self.columns[field].cells.as_slice();
        std::iter::from_fn(move || layout.fields[field].kind.take_cell(&mut rest))
    }

    pub fn is_deleted(&self, row: usize) -> bool {
        self.own[3][row] != 0
    }

    pub fn fill(&mut self, layout: &Layout, mut fillings: Vec<(Hole, &[u8])>) {
        fillings.sort_by_key(|&((row, field), _)| (field, row));
        for fillings in fillings.chunk_by(|one, other| one.0.1 == other.0.1) {
            let (field, mut fillings) = (fillings[0].0.1, fillings.iter().peekable());
            let mut cells = Vec::new();
            for (row, cell) in self.cells(layout, field).enumerate() {
                cells.extend_from_slice(
                    fillings.next_if(|it| it.0.0 == row).map_or(cell, |it| it.1),
                );
            }
            self.columns[field].cells = cells;
        }
    }

    /// The block in the Native format, in pieces.
    pub fn into_native(self, layout: &Arc<Layout>) -> Vec<Vec<u8>> {
        let heading = |name: &str, type_name: &str| {
            let mut heading = Vec::new();
            [name, type_name].iter().for_each(|text| push_string(text.as_bytes(), &mut heading));
            heading
        };
        let mut counts = Vec::new();
        push_length(
            layout.fields.len() + OWN_COLUMNS.len() + usize::from(layout.is_partition()),
            &mut counts,
        );
        push_length(self.rows, &mut counts);
        let mut pieces = vec![counts];
        for (field, Column { nulls, cells }) in layout.fields.iter().zip(self.columns) {
            pieces.push(heading(&field.name, &field.sent_type()));
            match &field.kind {
                Kind::Array(element) => pieces.extend(transpose(element, &cells)),
                _ => pieces.extend([nulls, cells]),
            }
        }
        for ((name, type_name), cells) in OWN_COLUMNS.into_iter().zip(self.own) {
            pieces.extend([heading(name, type_name), cells]);
        }
        if layout.is_partition() {
            let leaf = layout.table.id.oid.0.to_le_bytes().repeat(self.rows);
            pieces.extend([heading(LEAF_COLUMN.0, LEAF_COLUMN.1), leaf]);
        }
        pieces
    }
}

impl Column {
    fn push_blank(&mut self, field: &Field) {
        self.nulls.extend(field.nullable.then_some(1));
        field.kind.push_blank(&mut self.cells);
    }
}

/// Native has all arrays' ends, then all elements' null flags, then all elements.
fn transpose(element: &Kind, mut arrays: &[u8]) -> [Vec<u8>; 3] {
    let [mut ends, mut nulls, mut cells] = [Vec::new(), Vec::new(), Vec::new()];
    while let Some(count) = take_length(&mut arrays) {
        for cell in (0..count).filter_map(|_| element.take_nullable(&mut arrays)) {
            nulls.push(cell.is_none().into());
            match cell {
                Some(cell) => cells.extend_from_slice(cell),
                None => element.push_blank(&mut cells),
            }
        }
        ends.extend((nulls.len() as u64).to_le_bytes());
    }
    [ends, nulls, cells]
}
