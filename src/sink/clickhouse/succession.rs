//! Replaces a partitioned table as a whole, when its rows cannot be copied into the new shape.
//!
//! Its *successor* takes all rows and changes under a hidden name, and its note lists the partitions
//! that have yet to be rewritten or loaded. Readers keep the old table until there is none.

use super::conversion::Origin;
use super::copy::Rows;
use super::ddl::copy_name;
use super::inventory::{Note, Version};
use super::layout::Layout;
use super::replica::ClickHouse;
use super::sql;
use super::staging::Objects;
use super::structure::REBUILD;
use crate::decode::TableId;
use crate::error::Result;

impl ClickHouse {
    /// `is_rewrite`: the stream brings the rows of one partition, and so probably of all.
    pub(super) fn begin_succession(
        &mut self,
        layout: &Layout,
        version: Version,
        is_rewrite: bool,
    ) -> Result<()> {
        let (root, staging) = (layout.owner, copy_name(layout.owner));
        self.mark(root, version)?;
        let load = if is_rewrite {
            self.ddl.inventory.of(root).map_or(0, |(_, note)| note.load)
        } else {
            self.ask_for_owner(layout, REBUILD);
            self.state.loads += 1;
            self.state.loads
        };
        let unfilled = self.with_siblings(layout).into_iter().map(|id| id.oid).collect();
        let note = Note { unfilled, ..self.ddl.note(layout, version, load) };
        let history = self.history(layout).map(|rows| self.ddl.copy(&rows, layout, &note));
        if history.transpose()?.flatten().is_none() {
            self.ddl.create_staging(&staging, layout, &note, Objects::All)?;
        }
        self.successions.insert(root);
        self.ddl.make_successor(&staging, &note)
    }

    /// The rows that the root keeps of dropped partitions. They have no value in a new column.
    fn history(&self, layout: &Layout) -> Option<Rows> {
        let (table, _) = self.ddl.inventory.of(layout.owner)?;
        let origins = Origin::of_fields(table, layout);
        let rows = Rows::new(table, &other_leaves(self.with_siblings(layout)), &origins, layout);
        rows.filter(|_| self.keeps_dropped_partitions(layout.owner))
    }

    /// Comes at each commit, when the transaction's rewrites are in place.
    #[inline]
    pub(super) fn review_successions(&mut self) -> Result<()> {
        if self.successions.is_empty() {
            return Ok(());
        }
        for root in std::mem::take(&mut self.successions) {
            self.empty_lane()?;
            if let Err(error) = self.review_succession(root) {
                self.suspend(&Vec::from_iter(self.state.members.of(root)), error)?;
            }
        }
        Ok(())
    }

    fn review_succession(&mut self, root: TableId) -> Result<()> {
        let Some((_, note)) = self.ddl.inventory.successor(root) else { return Ok(()) };
        if !note.unfilled.is_empty() && self.state.version < note.applied_before {
            // A replay has yet to come to the rewrites, and perhaps to know all the partitions.
            self.successions.insert(root);
            return Ok(());
        }
        let members = Vec::from_iter(self.state.members.of(root));
        let unfilled =
            Vec::from_iter(members.iter().copied().filter(|id| note.unfilled.contains(&id.oid)));
        for &id in &unfilled {
            if !self.awaiting.contains(&id) && !self.copying.contains(&id) {
                self.ask_for_load(id, REBUILD);
            }
        }
        if !unfilled.is_empty() {
            return Ok(());
        }
        self.settle(root)?;
        let has_history =
            self.keeps_dropped_partitions(root) && self.lacks_history(root, members)?;
        self.ddl.publish(root, has_history)?;
        self.ddl.renew_view(root)
    }

    /// Whether readers have rows of a dropped partition, and the successor has none.
    fn lacks_history(&self, root: TableId, members: Vec<TableId>) -> Result<bool> {
        let Some((old, (new, _))) = self.ddl.inventory.shown(root).zip(self.ddl.inventory.of(root))
        else {
            return Ok(false);
        };
        let (old, new) = (self.ddl.qualified(&old.name), self.ddl.qualified(&new.name));
        let dropped = other_leaves(members);
        let condition = format!(
            "{dropped} AND _leaf NOT IN (SELECT DISTINCT _leaf FROM {new} WHERE {dropped})"
        );
        self.ddl.may_have_rows(&old, &condition)
    }
}

/// A condition for the rows of all partitions but these.
fn other_leaves(members: Vec<TableId>) -> String {
    match members.is_empty() {
        true => "true".into(),
        false => {
            format!("_leaf NOT IN ({})", sql::list(members.iter().map(|id| id.oid.to_string())))
        }
    }
}
