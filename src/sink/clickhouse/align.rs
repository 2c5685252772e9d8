//! Gets a table into the shape of a layout, by altering it or else by copying its rows.

use std::sync::Arc;

use tracing::info;

use super::cell::{self, Fit, Way};
use super::conversion::{Cell, Origin};
use super::ddl::staging_name;
use super::difference::{Difference, add_clause, difference};
use super::exact::{Edit, entry_text};
use super::inventory::Version;
use super::layout::{Layout, owner_of};
use super::replica::ClickHouse;
use super::sql;
use crate::advice::Problem;
use crate::decode::{ForeignBatch, Table, Value};
use crate::error::Result;

impl ClickHouse {
    pub(super) fn try_plan(&self, table: &Arc<Table>) -> Result<Layout, Problem> {
        let inventory = &self.ddl.inventory;
        // A load has chosen the types already. A partition's are its root's.
        let existing = match self.copying.contains(&table.id) && table.root.is_none() {
            true => inventory.named(&staging_name(table.id)),
            false => inventory.of(owner_of(table)).map(|(existing, _)| existing),
        };
        self.planner.plan(table, &self.state.bindings, existing, false)
    }

    pub(super) fn plan(&self, table: &Arc<Table>) -> Result<Layout> {
        Ok(self.try_plan(table)?)
    }

    /// Creates, alters or copies the owner's table to fit. `None`: its rows do not tell what it should hold.
    pub(super) fn align(&mut self, table: &Arc<Table>, version: Version) -> Result<Option<Layout>> {
        let (mut is_changed, mut must_copy, mut is_copied) = (false, false, false);
        let mut is_marked = false;
        loop {
            let layout = self.plan(table)?;
            let (owner, inventory) = (layout.owner, &self.ddl.inventory);
            let Some((existing, note)) = inventory.of(owner) else {
                self.free_name(&layout)?;
                self.ddl.create(&layout.name, &layout, &self.ddl.note(&layout, version, 0), &[])?;
                is_changed = true;
                continue;
            };
            let is_named = note.source == layout.source
                && inventory.shown(owner).is_some_and(|it| it.name == layout.name);
            let next = match must_copy {
                true => Difference::Rebuild,
                false => difference(existing, note, &layout),
            };
            let step = match next {
                Difference::None if is_named => {
                    // An earlier run may have died between a change and the view's.
                    let is_resumed =
                        self.unchecked.contains(&owner) && !self.checked.contains_key(&table.id);
                    return (is_changed || is_resumed)
                        .then(|| self.ddl.renew_view(owner))
                        .transpose()
                        .map(|_| Some(layout));
                }
                Difference::Add(_) if !self.knows_missing_values(&layout) => return Ok(None),
                _ if !is_marked => {
                    // What would stop the change halfway is found before any of it is applied.
                    self.former_holder(&layout)?;
                    // The rows that this sends may make a column nullable, which outdates the plan.
                    self.mark(owner, version)?;
                    is_marked = true;
                    continue;
                }
                Difference::Rebuild if is_named => {
                    if is_copied || !self.rebuild(&layout, version)? {
                        return Ok(None);
                    }
                    (is_changed, must_copy, is_copied) = (true, false, true);
                    continue;
                }
                Difference::None | Difference::Rebuild => None,
                Difference::Alter(clause, edit) => Some((clause, edit)),
                Difference::Widen { clause, column } => {
                    // No precision has room for NaN.
                    let may_fit = format!("{} != 'NaN'", entry_text(&column));
                    if self.table_with_entry(owner, &may_fit)?.is_some() {
                        must_copy = true;
                        continue;
                    }
                    Some((clause, None))
                }
                Difference::AddOwn(clause) => Some((clause, None)),
                Difference::Add(field) => Some(self.add_step(&layout, field)?),
            };
            match step {
                Some((clause, edit)) => must_copy = !self.try_alter(&layout, &clause, edit)?,
                None => self.take_name(&layout)?,
            }
            is_changed = true;
        }
    }

    /// Only a partition that had rows knows what its siblings' rows have in a new column.
    fn knows_missing_values(&self, layout: &Layout) -> bool {
        let members = &self.state.members;
        !layout.is_partition()
            || members.owner_of(layout.table.id) == Some(layout.owner)
            || !members.has_any_of(layout.owner)
    }

    /// False: ClickHouse refuses, as it does for a column that an index or a projection names.
    fn try_alter(&mut self, layout: &Layout, clause: &str, edit: Option<Edit>) -> Result<bool> {
        edit.iter().try_for_each(|edit| self.edit_exact(layout.owner, edit))?;
        let Err(error) = self.ddl.alter(layout.owner, clause) else { return Ok(true) };
        let (table, error) = (&layout.table, self.ddl.client.confine(error)?);
        info!(%table, "cannot alter the table of {} in place: {error}", layout.source);
        if let Some(Edit::Rename { from, to }) = edit {
            self.edit_exact(layout.owner, &Edit::Rename { from: to, to: from })?;
        }
        Ok(false)
    }

    /// Copies the owner's rows into a table of the new shape, which one `EXCHANGE` puts in place.
    fn rebuild(&mut self, layout: &Layout, version: Version) -> Result<bool> {
        let Some((table, _)) = self.ddl.inventory.of(layout.owner) else { return Ok(false) };
        let mut origins = Origin::of_fields(table, layout);
        for (index, origin) in origins.iter_mut().enumerate() {
            if let Origin::Constant(cell) = origin {
                let Some(missing) = self.missing_cell(layout, index)? else { return Ok(false) };
                *cell = missing;
            }
        }
        self.ddl.replace_by_copy(layout, &origins, version)
    }

    /// What the rows of a copy have in a new field, if that is known and the field can hold it.
    fn missing_cell(&mut self, layout: &Layout, index: usize) -> Result<Option<Cell>> {
        let (field, mut cell) = (&layout.fields[index], Vec::new());
        let (fit, text) = self.missing_value(layout, index, &mut cell)?;
        let value = (fit != Fit::Null && text.is_some()).then(|| field.kind.literal(&cell));
        let text = sql::bytes_or_null(text.as_deref());
        let is_known = self.knows_missing_values(layout) && (fit != Fit::Null || field.nullable);
        Ok(is_known
            .then(|| Cell { value, exact: (fit != Fit::Exact).then(|| ("true".into(), text)) }))
    }

    /// The clause that adds a field, and the edit that older rows need if their value does not fit.
    fn add_step(&mut self, layout: &Layout, index: usize) -> Result<(String, Option<Edit>)> {
        let (field, mut cell) = (&layout.fields[index], Vec::new());
        let (fit, text) = self.missing_value(layout, index, &mut cell)?;
        let clause = match fit {
            Fit::Null => add_clause(&layout.with_nullable(field.attnum), index, ""),
            _ if text.is_none() => add_clause(layout, index, ""),
            _ => add_clause(layout, index, &field.kind.literal(&cell)),
        };
        Ok((clause, (fit != Fit::Exact).then(|| Edit::Add { column: field.name.clone(), text })))
    }

    /// Makes the cell that older rows have in a new field. Also returns its text, unless it is null.
    fn missing_value(
        &mut self,
        layout: &Layout,
        index: usize,
        cell: &mut Vec<u8>,
    ) -> Result<(Fit, Option<Vec<u8>>)> {
        let (table, field) = (&layout.table, &layout.fields[index]);
        let (column, mut text) = (&table.columns[field.column], Vec::new());
        let unreadable = |cause| table.unreadable(Some(field.column), None, cause);
        match column.missing_value().map_err(unreadable)? {
            Value::Datum(datum) if field.way == Way::Foreign => {
                let mut batch = ForeignBatch::default();
                batch.push(table, field.column, None, datum).map_err(unreadable)?;
                batch.print(&mut *self.printer, |printed| text = printed.into())?;
            }
            Value::Datum(datum) => {
                column.codec.print(datum, &table.charset, &mut text).map_err(unreadable)?;
            }
            Value::Text(printed) => text = printed.into(),
            // With no nulls allowed either, the table is empty or about to be rewritten.
            Value::Null | Value::Unchanged(_) if field.nullable || !column.nullable => {
                return Ok((Fit::Exact, None));
            }
            Value::Null | Value::Unchanged(_) => {
                return Ok((cell::from_null(&field.kind, cell), None));
            }
        }
        Ok((cell::from_text(&field.kind, field.style, &text, cell), Some(text)))
    }
}
