//! Fills a staging table beside a table, and puts it in that table's place once it is whole.
//!
//! After its loaded rows, a load from the source takes the changes that were made meanwhile.

use std::sync::Arc;

use super::ddl::staging_name;
use super::difference::{Difference, difference};
use super::field::Field;
use super::inventory::Version;
use super::kind::Kind;
use super::layout::{Layout, owner_of};
use super::replica::{ClickHouse, Load};
use super::staging::Objects;
use crate::decode::{Stamp, Table};
use crate::error::Result;

impl ClickHouse {
    /// Starts a staging table, which readers do not see until it is whole. Only a load that the
    /// operator has requested `starts_afresh`, and may change the types that readers rely on.
    pub(super) fn stage(
        &mut self,
        table: &Arc<Table>,
        stamp: Option<Stamp>,
        starts_afresh: bool,
    ) -> Result<()> {
        let (id, version) = (table.id, self.version(stamp));
        // A table can come back at the very version at which it left, whose note is one further.
        if stamp.is_some() && version + 1 < self.ddl.inventory.applied_before(owner_of(table)) {
            return Ok(());
        } else if self.leaves.get(&id).is_some_and(|leaf| leaf.load.is_some()) {
            self.discard(id);
        }
        self.settle(owner_of(table))?;
        let has_failed = self.failed.contains(&id);
        if has_failed {
            // Someone has caused or mended the failure, perhaps by changing tables in ClickHouse.
            self.ddl.survey()?;
            self.ask_for_lost_tables();
        }
        // A load from the source has no place in the stream, so a replay must not pass over it.
        let applied_before = if stamp.is_some() { version } else { 0 };
        if stamp.is_some() && self.plan_or_ask_for_load(table).is_none() {
            return Ok(());
        }
        let existing = self.ddl.inventory.of(owner_of(table)).map(|(existing, _)| existing);
        let mut layout = self.planner.plan(table, &self.state.bindings, existing, starts_afresh)?;
        if stamp.is_none() {
            layout.require_identity_for_order_by()?;
        }
        if layout.is_partition() && starts_afresh && layout.fields != self.plan(table)?.fields {
            self.begin_succession(&layout, applied_before, false)?;
        } else if layout.is_partition() {
            layout = self.align_root(table, applied_before, stamp.is_some())?;
        } else if has_failed {
            // A name that is still taken is not worth a load. On a first try it may be free by the end.
            self.former_holder(&layout)?;
        } else {
            self.ddl.holder(&layout)?;
        }
        // A replay over rows from a later snapshot could count some twice.
        self.state.loads += u64::from(stamp.is_none());
        let load = if stamp.is_none() { self.state.loads } else { 0 };
        let (staging, note) = (staging_name(id), self.ddl.note(&layout, applied_before, load));
        let objects = if stamp.is_none() { Objects::BeforeLoad } else { Objects::All };
        self.ddl.create_staging(&staging, &layout, &note, objects)?;
        self.discard(id);
        self.forget_trouble(id);
        self.copying.extend(stamp.is_none().then_some(id));
        self.rewriting.extend(stamp.map(|_| id));
        self.add_leaf(
            staging,
            layout,
            0,
            Some(Load { note, is_rewrite: stamp.is_some(), rows: 0 }),
        );
        Ok(())
    }

    /// A root that cannot be altered or copied gets a successor, which its partitions then fill.
    fn align_root(
        &mut self,
        table: &Arc<Table>,
        version: Version,
        is_rewrite: bool,
    ) -> Result<Layout> {
        let root = owner_of(table);
        for id in Vec::from_iter(self.state.leftovers.of(root)) {
            self.clear_rows(id, root)?;
            self.state.leftovers.remove(id);
        }
        let layout = self.plan(table)?;
        // Rows that are rewritten for a new type may get any values, so a copy of them is of no use.
        let is_retyped = self.ddl.inventory.of(root).is_some_and(|(existing, note)| {
            let has_other_kind = |field: &Field| {
                existing
                    .column(field.attnum)
                    .is_some_and(|it| Kind::of_column(&it.type_name).as_ref() != Some(&field.kind))
            };
            matches!(difference(existing, note, &layout), Difference::Rebuild)
                && layout.fields.iter().any(has_other_kind)
        });
        if !is_retyped && let Some(layout) = self.align(table, version)? {
            return self.mark(root, version).map(|()| layout);
        }
        self.begin_succession(&layout, version, is_rewrite).map(|()| layout)
    }

    #[inline]
    pub(super) fn finish_rewrites(&mut self) -> Result<()> {
        while let Some(id) = self.rewriting.pop() {
            self.empty_lane()?;
            if self
                .leaves
                .get(&id)
                .and_then(|leaf| leaf.load.as_ref())
                .is_some_and(|it| it.is_rewrite)
            {
                self.finish_load(id)?;
            }
        }
        Ok(())
    }
}
