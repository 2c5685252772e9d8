//! Gets a table's rows into it, and the table under its name.
//!
//! The two belong together: a staging table may need a name whose holder has rows of its own to settle.

use super::ddl::name_aside;
use super::difference::{Difference, difference};
use super::inventory::Version;
use super::layout::Layout;
use super::replica::{ClickHouse, Leaf, Load, about};
use super::staging::Objects;
use crate::decode::TableId;
use crate::error::{Error, Result};

pub(super) const NAME_CLASH_REMEDY: &str = "Give one of them another `name` in the [clickhouse] settings, or leave it out with --exclude-table";

pub(super) const ALTERED_IN_LOAD: &str = "it was altered during its load";

impl ClickHouse {
    /// Gets all of an owner's rows into its table, apart from those of a load from the source.
    pub(super) fn settle(&mut self, owner: TableId) -> Result<()> {
        let mut ids = Vec::new();
        if self.leaves.contains_key(&owner) {
            ids.push(owner);
        } else if self.ddl.inventory.of(owner).is_some_and(|(_, note)| note.is_partitioned) {
            ids.extend(self.leaf_owners.of(owner));
        }
        for id in ids {
            match self.leaves.get(&id).map(|leaf| leaf.load.as_ref().map(|load| load.is_rewrite)) {
                Some(Some(true)) => self.finish_load(id)?,
                Some(None) => {
                    self.send(id)?;
                    self.leaves.remove(&id);
                }
                Some(Some(false)) => {}
                None => self.leaf_owners.remove(id),
            }
        }
        self.wait_for_sender()
    }

    /// Comes before every change that a replay of earlier ones would not survive.
    pub(super) fn mark(&mut self, owner: TableId, version: Version) -> Result<()> {
        self.settle(owner)?;
        // A replay from here on would not show why another partition needs a load.
        let owes_load = self.owes_load(owner);
        self.state.loads += u64::from(owes_load);
        let load = if owes_load { self.state.loads } else { 0 };
        self.ddl.amend(owner, |note| {
            (note.applied_before, note.load) =
                (note.applied_before.max(version), note.load.max(load))
        })
    }

    /// Whether a table of this owner waits for a load, or is in one.
    fn owes_load(&self, owner: TableId) -> bool {
        let (members, unloaded) = (&self.state.members, self.awaiting.iter().chain(&self.copying));
        // Either list answers by itself and either may be long, so the shorter one ends the search.
        unloaded.zip(members.of(owner)).any(|(&unloaded, member)| {
            members.owner_of(unloaded) == Some(owner)
                || self.awaiting.contains(&member)
                || self.copying.contains(&member)
        })
    }

    /// Installs nothing if the table has failed, or needs another load.
    pub(super) fn finish_load(&mut self, id: TableId) -> Result<()> {
        self.send(id)?;
        self.wait_for_sender()?;
        self.copying.remove(&id);
        let Some(Leaf { layout, into, load: Some(load), .. }) = self.leaves.remove(&id) else {
            return Ok(());
        };
        self.checked.insert(id, 0);
        let installed = about(&layout.table, self.install(&layout, &into, &load));
        self.isolate(id, installed)
    }

    pub(super) fn install(&mut self, layout: &Layout, staging: &str, load: &Load) -> Result<()> {
        let owner = layout.owner;
        if !layout.is_partition() {
            self.free_name(layout)?;
            self.ddl.promote(staging, &load.note, &layout.name)?;
            self.take_name(layout)?;
            return self.ddl.renew_view(owner);
        }
        // Meanwhile the other partitions may have followed a change of the root's columns.
        let root = self.ddl.inventory.of(owner);
        if !root
            .is_some_and(|(root, note)| matches!(difference(root, note, layout), Difference::None))
        {
            self.ask_for_load(layout.table.id, ALTERED_IN_LOAD);
            return self.ddl.drop_staging(staging);
        }
        self.ddl.amend(owner, |note| note.load = note.load.max(load.note.load))?;
        self.ddl.add_owners_objects(owner, staging, Objects::All)?;
        // The TTL may just have taken every row.
        if load.rows == 0 || self.ddl.is_empty(staging)? {
            self.clear_rows(layout.table.id, owner)?;
        } else if let Some((root, _)) = self.ddl.inventory.of(owner) {
            let (root, staging) = (self.ddl.qualified(&root.name), self.ddl.qualified(staging));
            self.ddl.run(&format!(
                "ALTER TABLE {root} REPLACE PARTITION {} FROM {staging}",
                layout.table.id.oid
            ))?;
            self.note_filled(layout.table.id, owner)?;
        }
        self.ddl.drop_staging(staging)
    }

    pub(super) fn clear_rows(&mut self, id: TableId, owner: TableId) -> Result<()> {
        self.checked.insert(id, 0);
        let Some((existing, _)) = self.ddl.inventory.of(owner) else { return Ok(()) };
        let name = self.ddl.qualified(&existing.name);
        self.ddl.run(&match id == owner {
            true => format!("TRUNCATE TABLE {name}"),
            false => format!("ALTER TABLE {name} DROP PARTITION {}", id.oid),
        })?;
        self.note_filled(id, owner)
    }

    /// The root's successor, if it has one, need no longer wait for this partition.
    pub(super) fn note_filled(&mut self, id: TableId, root: TableId) -> Result<()> {
        self.successions.extend(self.ddl.inventory.successor(root).map(|_| root));
        self.ddl.amend(root, |note| _ = note.unfilled.remove(&id.oid))
    }

    /// The owner of a table that still has the name, although its source was renamed or dropped.
    pub(super) fn former_holder(&self, layout: &Layout) -> Result<Option<TableId>> {
        let Some(holder) = self.ddl.holder(layout)? else { return Ok(None) };
        let is_followed = self.state.members.has_any_of(holder.owner);
        let is_taken_over = holder.source == layout.source
            || self.state.bindings.share_entry(holder.owner, layout.owner);
        if is_followed && !(is_taken_over && holder.owner.database == layout.owner.database) {
            return Err(Error::permanent(format!(
                "{} and {} would both be the ClickHouse table {}. {NAME_CLASH_REMEDY}",
                holder.source, layout.source, layout.name
            )));
        }
        Ok(Some(holder.owner))
    }

    pub(super) fn free_name(&mut self, layout: &Layout) -> Result<()> {
        let Some(holder) = self.former_holder(layout)? else { return Ok(()) };
        if self.state.bindings.share_entry(holder, layout.owner) {
            // A replay of the holder's earlier rows would claim the name back.
            self.mark(holder, self.state.version)?;
        }
        self.settle(holder)?;
        self.ddl.rename(holder, &name_aside(&layout.name, &format!("__former_{}", holder.oid)))
    }

    pub(super) fn take_name(&mut self, layout: &Layout) -> Result<()> {
        self.free_name(layout)?;
        self.ddl.rename(layout.owner, &layout.name)?;
        self.ddl.amend(layout.owner, |note| note.source.clone_from(&layout.source))
    }
}
