//! The out-of-line values that are one row's own. The rows of a COPY share a `Toast`.

use super::row::{NewRow, Row};
use super::table::Table;
use super::toast::{Pointer, Toast};
use super::tuple::{Attribute, Attributes, Stored};

impl<'a> Row<'a> {
    /// What they come to once they are decompressed.
    pub fn toasted_bytes(&self, table: &Table) -> usize {
        self.toasted(table).map(|(pointer, value)| pointer.content_bytes.max(value.len())).sum()
    }

    pub fn copy_toast(&self, table: &Table, to: &mut Toast) {
        self.toasted(table).for_each(|(pointer, value)| to.insert(pointer.id, value));
    }

    /// Ends where the tuple is damaged, which whoever decodes it will report.
    fn toasted(&self, table: &Table) -> impl Iterator<Item = (Pointer, &'a [u8])> {
        let mut attributes = match self.new {
            NewRow::Tuple(tuple) => Attributes::new(tuple).ok(),
            NewRow::None | NewRow::Text(_) => None,
        };
        let (columns, toast) = (table.relation.columns.iter(), self.toast);
        let attributes = columns.map_while(move |it| attributes.as_mut()?.take(it.storage).ok());
        attributes.filter_map(move |attribute| {
            let Attribute::Stored(Stored::OutOfLine(pointer)) = attribute else { return None };
            let pointer = Pointer::new(pointer).ok()?;
            toast.get(pointer.id).map(|value| (pointer, value))
        })
    }
}
