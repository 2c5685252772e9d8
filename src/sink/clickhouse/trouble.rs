//! Keeps one table's trouble to that table: asks for its load, or reports that it has failed.
//!
//! Either way the table takes no changes until it has been loaded. The rows that are dropped hold up
//! their barriers until the notice is sent, so no checkpoint passes them without owing the load.

use super::ddl::staging_name;
use super::layout::Layout;
use super::replica::{ClickHouse, Trouble};
use super::sender::Refusal;
use crate::decode::TableId;
use crate::error::{Error, Result};
use crate::sink::interface::Notice;

impl ClickHouse {
    pub(super) fn ask_for_load(&mut self, id: TableId, why: &str) {
        self.discard(id);
        self.awaiting.insert(id);
        self.unreported.entry(id).or_insert_with(|| Trouble::NeedsLoad(why.into()));
    }

    /// For the tables that someone has dropped in ClickHouse.
    pub(super) fn ask_for_lost_tables(&mut self) {
        for id in self.state.members.of_any(|owner| self.ddl.inventory.lacks(owner)) {
            // In its first load, a table that is no partition has only its staging table.
            let is_new = self.state.members.owner_of(id) == Some(id)
                && self.leaves.get(&id).is_some_and(|it| it.load.is_some());
            if !is_new && !self.awaiting.contains(&id) {
                self.ask_for_load(id, "its table is gone from ClickHouse");
            }
        }
    }

    /// Suspends the table if `result` is an error of its own. An error of the whole sink is returned.
    #[inline]
    pub(super) fn isolate(&mut self, id: TableId, result: Result<()>) -> Result<()> {
        result.or_else(|error| self.suspend(&[id], error))
    }

    /// Like [`Self::isolate`], for an error that several tables share.
    #[cold]
    pub(super) fn suspend(&mut self, ids: &[TableId], error: Error) -> Result<()> {
        let error = self.ddl.client.confine(error)?;
        // A block that is on its way may have failed first.
        self.wait_for_sender()?;
        ids.iter().for_each(|&id| self.note_failure(id, error.clone()));
        Ok(())
    }

    /// The sender must be idle.
    fn note_failure(&mut self, id: TableId, error: Error) {
        self.discard(id);
        self.awaiting.insert(id);
        self.failed.insert(id);
        if !matches!(self.unreported.get(&id), Some(Trouble::Failed(_))) {
            self.unreported.insert(id, Trouble::Failed(error));
        }
        // If this fails too, the next load or the next start drops it.
        _ = self.ddl.drop_staging(&staging_name(id));
    }

    /// Waits until ClickHouse has answered every block that was sent. That may suspend tables.
    pub(super) fn wait_for_sender(&mut self) -> Result<()> {
        for (id, Refusal { error, tickets }) in self.sender.wait_idle()? {
            self.cancelled.extend(tickets);
            self.note_failure(id, error);
        }
        Ok(())
    }

    /// The table starts clean, as it is being loaded or has been dropped.
    pub(super) fn forget_trouble(&mut self, id: TableId) {
        self.awaiting.remove(&id);
        self.failed.remove(&id);
        self.unreported.remove(&id);
    }

    /// Comes between transactions, because a rewrite later in a transaction ends a table's trouble.
    #[inline]
    pub(super) fn report_trouble(&mut self) -> Result<()> {
        if self.sender.has_refusals() {
            self.wait_for_sender()?;
        }
        self.send_notices();
        Ok(())
    }

    #[inline]
    pub(super) fn send_notices(&mut self) {
        while let Some((id, trouble)) = self.unreported.pop_first() {
            _ = self.notices.send(match trouble {
                Trouble::NeedsLoad(why) => Notice::NeedsLoad(id, why),
                Trouble::Failed(error) => Notice::TableFailed(id, error),
            });
        }
        while let Some(ticket) = self.cancelled.pop() {
            self.sender.cancel(ticket);
        }
    }

    /// Drops the table's leaf, and the rows that have gathered in it.
    pub(super) fn discard(&mut self, id: TableId) {
        self.copying.remove(&id);
        let Some(leaf) = self.leaves.remove(&id) else { return };
        self.buffered_bytes -= leaf.block.bytes;
        if let Some(ticket) = leaf.ticket {
            self.filling.remove(&ticket);
            self.cancelled.push(ticket);
        }
    }

    /// The table, and all others whose rows go to its owner's.
    pub(super) fn with_siblings(&self, layout: &Layout) -> Vec<TableId> {
        let mut ids = Vec::from_iter(self.state.members.of(layout.owner));
        ids.extend((!ids.contains(&layout.table.id)).then_some(layout.table.id));
        ids
    }

    pub(super) fn ask_for_owner(&mut self, layout: &Layout, why: &str) {
        self.with_siblings(layout).into_iter().for_each(|id| self.ask_for_load(id, why));
    }
}
