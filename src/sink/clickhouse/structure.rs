//! Follows DDL, truncates and drops, each in its place among the rows.
//!
//! Before such a change the table's earlier rows are sent and its note says so. A replay then
//! starts at that change, which is safe to repeat, and never meets a table of a later shape.

use std::sync::Arc;

use tracing::{info, warn};

use super::block::Block;
use super::cell::{self, Fit, Way};
use super::ddl::{Difference, add_clause, difference, name_aside, staging_name};
use super::exact::Edit;
use super::inventory::Version;
use super::layout::{Layout, owner_of};
use super::replica::{ClickHouse, Leaf, Load, about};
use super::settle::ALTERED_IN_LOAD;
use crate::advice::Problem;
use crate::decode::{ForeignBatch, Stamp, Table, TableId, Value};
use crate::error::{Error, Result};

pub(super) const REBUILD: &str = "ClickHouse cannot alter its table to the new shape";

impl ClickHouse {
    fn try_plan(&self, table: &Arc<Table>) -> Result<Layout, Problem> {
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

    /// No remedy on the source changes a shape that is in WAL already. So one that ClickHouse cannot
    /// take is passed over, and the load that replaces it fails if the fault is still there.
    pub(super) fn plan_or_ask_for_load(&mut self, table: &Arc<Table>) -> Option<Layout> {
        let planned = self.try_plan(table).inspect_err(|Problem { fault, .. }| {
            info!(%table, "{table} will be loaded again, because at this point in WAL {fault}"
            );
            self.ask_for_load(table.id, "it had a shape that ClickHouse cannot take");
        });
        planned.ok()
    }

    /// A table that is being loaded keeps the shape of its load, and is described again after it.
    pub(super) fn describe(&mut self, table: &Arc<Table>, stamp: Option<Stamp>) -> Result<()> {
        if self.copying.contains(&table.id) { Ok(()) } else { self.prepare(table, stamp) }
    }

    /// Makes the table ready for rows under this descriptor, unless they are to be left out.
    pub(super) fn prepare(&mut self, table: &Arc<Table>, stamp: Option<Stamp>) -> Result<()> {
        let version = self.version(stamp);
        // The changes that a load catches up with may be older than what its siblings have had.
        let is_copying = self.copying.contains(&table.id);
        if self.awaiting.contains(&table.id) || !is_copying && self.is_replay(table, stamp) {
            return Ok(());
        }
        let Some(layout) = self.plan_or_ask_for_load(table) else { return Ok(()) };
        if let Some(leaf) =
            self.leaves.get_mut(&table.id).filter(|leaf| leaf.layout.is_like(&layout))
        {
            leaf.layout = Arc::new(layout);
            return Ok(());
        } else if is_copying {
            self.ask_for_load(table.id, ALTERED_IN_LOAD);
            return Ok(());
        } else if self.leaves.contains_key(&table.id) {
            self.settle(layout.owner)?;
        }
        let aligned = match about(table, self.align(table, version)) {
            Ok(aligned) => aligned,
            // It is the owner's table that cannot be made to fit.
            Err(error) => return self.suspend(&self.with_siblings(&layout), error),
        };
        match aligned {
            _ if self.awaiting.contains(&table.id) => {}
            Some(layout) => {
                let skip_before =
                    self.rows_end(&layout)?.max(self.ddl.inventory.applied_before(layout.owner));
                self.add_leaf(layout.name.clone(), layout, skip_before, None);
            }
            None => self.ask_for_owner(&layout, REBUILD),
        }
        Ok(())
    }

    pub(super) fn add_leaf(
        &mut self,
        into: String,
        layout: Layout,
        skip_before: Version,
        load: Option<Load>,
    ) {
        let (id, block) = (layout.table.id, Block::new(&layout));
        self.state.members.insert(id, layout.owner);
        let (layout, last_row) = (Arc::new(layout), (0, 0));
        self.leaves.insert(
            id,
            Leaf { layout, into, skip_before, last_row, block, ticket: None, sent: None, load },
        );
    }

    /// Creates or alters the owner's table to fit. `None`: it has to be built anew.
    pub(super) fn align(&mut self, table: &Arc<Table>, version: Version) -> Result<Option<Layout>> {
        let mut is_changed = false;
        loop {
            let layout = self.plan(table)?;
            let Some((existing, note)) = self.ddl.inventory.of(layout.owner) else {
                self.free_name(&layout)?;
                self.ddl.create(&layout.name, &layout, &self.ddl.note(&layout, version, 0))?;
                is_changed = true;
                continue;
            };
            let is_named = existing.name == layout.name && note.source == layout.source;
            let step = match difference(existing, note, &layout) {
                Difference::None if is_named => {
                    return is_changed
                        .then(|| self.ddl.renew_view(&layout))
                        .transpose()
                        .map(|_| Some(layout));
                }
                Difference::Rebuild if is_named => return Ok(None),
                Difference::None | Difference::Rebuild => None,
                Difference::Alter(clause, edit) => Some((clause, edit)),
                Difference::AddOwn(clause) => Some((clause, None)),
                // Only a partition that had rows knows what they have in the new column.
                Difference::Add(_)
                    if layout.is_partition() && !self.state.members.contains_key(&table.id) =>
                {
                    return Ok(None);
                }
                Difference::Add(field) => Some(self.add_step(&layout, field)?),
            };
            if !is_changed {
                // What would stop the change halfway is found before any of it is applied.
                self.former_holder(&layout)?;
            }
            self.mark(layout.owner, version)?;
            match step {
                Some((clause, edit)) => {
                    edit.map_or(Ok(()), |edit| self.edit_exact(layout.owner, &edit))?;
                    self.ddl.alter(layout.owner, &clause)?;
                }
                None => self.take_name(&layout)?,
            }
            is_changed = true;
        }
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

    /// The version after the last row that an earlier run sent. Blocks land whole and in order.
    fn rows_end(&mut self, layout: &Layout) -> Result<Version> {
        let id = layout.table.id;
        if self.unchecked.contains(&layout.owner) && !self.checked.contains_key(&id) {
            let (table, rows, from) =
                (self.ddl.qualified(&layout.name), layout.own_rows(), self.resumed_from);
            let query = format!(
                "SELECT max(_lsn) FROM {table} WHERE {rows} AND _lsn >= toUInt128('{from}') FORMAT RowBinary"
            );
            let answer = self.ddl.client.read(&table, &query)?;
            let last = answer.try_into().map_err(|_| self.ddl.client.unexpected("no version"))?;
            self.checked.insert(id, Version::from_le_bytes(last) + 1);
        }
        Ok(self.checked.get(&id).copied().unwrap_or(0))
    }

    pub(super) fn empty(&mut self, table: &Arc<Table>, stamp: Option<Stamp>) -> Result<()> {
        if self.copying.contains(&table.id) {
            self.ask_for_load(table.id, ALTERED_IN_LOAD);
        }
        self.prepare(table, stamp)?;
        if self.is_replay(table, stamp) || self.awaiting.contains(&table.id) {
            return Ok(());
        }
        let version = self.version(stamp);
        self.mark(owner_of(table), version)?;
        self.clear_rows(table.id, owner_of(table))
    }

    /// No load can mend a table that has left. So if ClickHouse refuses to drop a partition, the other
    /// partitions are suspended, and their loads try again.
    pub(super) fn leave(
        &mut self,
        table: &Table,
        stamp: Option<Stamp>,
        root_stays: bool,
    ) -> Result<()> {
        let (id, owner, goes_alone) =
            (table.id, owner_of(table), table.root.is_some() && root_stays);
        self.forget_trouble(id);
        if self.copying.contains(&id) {
            self.discard(id);
        }
        let removed = about(table, self.remove(table, stamp, goes_alone));
        self.discard(id);
        self.state.members.remove(&id);
        if let Err(error) = removed {
            self.leave_behind(owner, error)?;
            self.state.leftovers.extend(goes_alone.then_some((id, owner)));
        }
        // Its last rows may have been refused meanwhile.
        self.forget_trouble(id);
        Ok(())
    }

    fn remove(&mut self, table: &Table, stamp: Option<Stamp>, goes_alone: bool) -> Result<()> {
        let (owner, version) = (owner_of(table), self.version(stamp));
        if self.is_replay(table, stamp) {
            return self.ddl.drop_staging(&staging_name(table.id));
        }
        self.mark(owner, version)?;
        self.ddl.drop_staging(&staging_name(table.id))?;
        if goes_alone { self.clear_rows(table.id, owner) } else { self.retire(owner, version) }
    }

    fn leave_behind(&mut self, owner: TableId, error: Error) -> Result<()> {
        self.suspend(&self.state.members_of(|it| it == owner), error.clone())?;
        warn!("ClickHouse keeps the rows of a table that is no longer followed: {error}");
        Ok(())
    }

    /// Usually the root's partitions have taken its table with them.
    pub(super) fn leave_root(&mut self, root: TableId, stamp: Option<Stamp>) -> Result<()> {
        let version = self.version(stamp);
        self.state.leftovers.retain(|_, owner| *owner != root);
        if version < self.ddl.inventory.applied_before(root) {
            return Ok(());
        }
        let retired = self.mark(root, version).and_then(|()| self.retire(root, version));
        retired.or_else(|error| self.leave_behind(root, error))
    }

    /// Sets the owner's table aside, for the operator to drop.
    fn retire(&mut self, owner: TableId, version: Version) -> Result<()> {
        let Some((existing, note)) = self.ddl.inventory.of(owner) else { return Ok(()) };
        let name = name_aside(&existing.name, &format!("__dropped_{}", note.made / 1000));
        self.ddl.rename(owner, &name)?;
        self.ddl.amend(owner, |note| (note.is_retired, note.applied_before) = (true, version + 1))
    }
}
