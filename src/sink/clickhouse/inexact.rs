//! Makes room for the values that their columns do not hold exactly, and reports them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tracing::warn;

use super::cell::Fit;
use super::conversion::Origin;
use super::exact::{Edit, Inexact};
use super::layout::Layout;
use super::names::EXACT_COLUMN;
use super::replica::ClickHouse;
use super::sql;
use crate::decode::{TableId, Value};
use crate::error::{Error, Result};
use crate::failpoint;

impl ClickHouse {
    /// Makes `Nullable` each column in which the table's block has a value such as NaN.
    pub(super) fn admit_nulls(&mut self, id: TableId) -> Result<()> {
        while let Some(leaf) = self.leaves.get_mut(&id)
            && let Some(Inexact { place: (_, index), text, .. }) =
                leaf.block.flag_nulls(&leaf.layout)
        {
            let layout = Arc::clone(&leaf.layout);
            let field = &layout.fields[index];
            if field.is_chosen && layout.key.contains(&index) {
                return Err(Error::permanent(format!(
                    "{} does not fit {}, and the column is in the sort key. Give it a wider type, \
                     such as String, in the [clickhouse] settings",
                    describe(&layout, index, text),
                    field.type_name()
                )));
            }
            self.make_nullable(&layout.with_nullable(field.attnum), index)?;
        }
        Ok(())
    }

    /// `layout` has the field nullable already. Each leaf of its owner follows, or else is discarded.
    #[cold]
    fn make_nullable(&mut self, layout: &Layout, index: usize) -> Result<()> {
        // Blocks that are on their way have the old type.
        self.wait_for_sender()?;
        if layout.key.contains(&index) || !self.alter_to_nullable(layout, index)? {
            self.copy_to_nullable(layout, index)?;
        }
        for leaf in self.leaves.values_mut().filter(|leaf| leaf.layout.owner == layout.owner) {
            leaf.layout = Arc::new(leaf.layout.with_nullable(layout.fields[index].attnum));
            leaf.block.flag_nulls(&leaf.layout);
        }
        failpoint::reach("made nullable");
        self.ddl.renew_view(layout.owner)
    }

    /// In each table that the owner's rows go to, and the root that staged partitions will join.
    /// False: ClickHouse refuses, as it does for a column that an index or a projection names.
    fn alter_to_nullable(&mut self, layout: &Layout, index: usize) -> Result<bool> {
        let (field, root) = (&layout.fields[index], self.ddl.inventory.of(layout.owner));
        let root = root.filter(|_| layout.is_partition()).map(|(table, _)| table.name.clone());
        let leaves = self.leaves.values().filter(|leaf| leaf.layout.owner == layout.owner);
        let clause = format!("MODIFY COLUMN {} {}", sql::name(&field.name), field.type_name());
        for table in BTreeSet::from_iter(leaves.map(|leaf| leaf.into.clone()).chain(root)) {
            if let Err(error) = self.ddl.alter_again(&table, &clause) {
                return self.ddl.client.confine(error).map(|_| false);
            }
        }
        Ok(true)
    }

    /// Loads that are under way start again. The copy has no deletions, so after a crash the replay
    /// may start a little earlier, and brings them again.
    fn copy_to_nullable(&mut self, layout: &Layout, index: usize) -> Result<()> {
        let field = &layout.fields[index];
        let why = format!("column {} must become Nullable", field.name);
        self.planner.needing_nulls.insert((layout.owner, field.attnum));
        let leaves = self.leaves.iter().filter(|(_, leaf)| leaf.layout.owner == layout.owner);
        let (loading, streaming): (Vec<_>, Vec<_>) =
            leaves.map(|(&id, leaf)| (id, leaf.load.is_some())).partition(|it| it.1);
        loading.into_iter().for_each(|(id, _)| self.ask_for_load(id, &why));
        let origins = Vec::from_iter(layout.fields.iter().map(|it| Origin::Column(it.attnum)));
        if !streaming.is_empty() && !self.ddl.replace_by_copy(layout, &origins, 0)? {
            self.ask_for_owner(layout, &why);
        }
        Ok(())
    }

    /// Counts those in the table's block, and logs each column's first.
    pub(super) fn report_inexact(&mut self, id: TableId) {
        let Some(leaf) = self.leaves.get(&id) else { return };
        let (layout, mut found) = (&leaf.layout, BTreeMap::new());
        for Inexact { place: (row, index), fit, text } in leaf.block.exact.iter() {
            if fit > Fit::Respelled && !leaf.block.is_deleted(row) {
                found.entry(index).or_insert((text, 0)).1 += 1;
            }
        }
        for (index, (text, count)) in found {
            let (table, field) = (&layout.table, &layout.fields[index]);
            let column = &table.columns[field.column].name;
            self.inexact_counts.add([&table.database, &layout.source, column], count);
            if self.logged_inexact.insert((layout.owner, field.attnum)) {
                warn!(
                    %table,
                    "{} does not fit {}. The column has the nearest value or NULL, and {}[{}] has \
                     PostgreSQL's text. Further such values are only counted",
                    describe(layout, index, text),
                    field.kind,
                    EXACT_COLUMN.0,
                    sql::text(&field.name)
                );
            }
        }
    }

    /// The qualified name of the owner's table, if a row there meets this condition on `_exact`.
    pub(super) fn table_with_entry(
        &self,
        owner: TableId,
        condition: &str,
    ) -> Result<Option<String>> {
        let table = self.ddl.inventory.of(owner).filter(|(it, _)| it.has_own(EXACT_COLUMN.0));
        let Some((table, _)) = table else { return Ok(None) };
        let table = self.ddl.qualified(&table.name);
        Ok(self.ddl.client.has_row(&table, condition)?.then_some(table))
    }

    /// ClickHouse rewrites only `_exact`, and only in the parts that have a row to change.
    pub(super) fn edit_exact(&mut self, owner: TableId, edit: &Edit) -> Result<()> {
        let rows = edit.rows();
        let Some(table) = self.table_with_entry(owner, &rows)? else { return Ok(()) };
        let (exact, result) = (EXACT_COLUMN.0, edit.result());
        self.ddl.run(&format!("ALTER TABLE {table} UPDATE {exact} = {result} WHERE {rows}"))?;
        failpoint::reach("exact edited");
        Ok(())
    }
}

/// Rules have been applied to `text`, so it shows nothing that they withhold.
fn describe(layout: &Layout, index: usize, text: Option<&[u8]>) -> String {
    let (table, column) = (&layout.table, layout.fields[index].column);
    let text = text.map_or(Value::Null, Value::Text).excerpt(table, column);
    format!("{text} in column {} of {table}", table.columns[column].name)
}
