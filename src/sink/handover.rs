//! What a sink is told when its state is tied to another source.

use std::collections::BTreeSet;

use crate::catalog::Catalogs;
use crate::decode::TableId;
use crate::error::Error;
use crate::selection::{Counterpart, Counterparts};
use crate::wal::{Lsn, SystemId};

/// The sink is not opened for it. It notes in its state what is to be done when it next is.
pub struct Handover<'a> {
    pub counterparts: &'a Counterparts,
    /// The old descriptors at the sink's position.
    pub catalogs: &'a Catalogs,
    pub old_system: SystemId,
    /// The followed tables, by their old ids.
    pub before: &'a BTreeSet<TableId>,
    /// The followed tables, by their new ids.
    pub after: &'a BTreeSet<TableId>,
    /// The new stream has the commits after this, which may be below the old one's positions.
    pub start: Lsn,
    /// No table is loaded, so the new changes apply to the old rows.
    pub keeps_rows: bool,
}

impl Handover<'_> {
    /// `None` if the table is to be treated as dropped.
    pub fn successor(&self, old: TableId) -> Option<&Counterpart> {
        let stays = |it: &&Counterpart| !self.before.contains(&old) || self.after.contains(&it.id);
        self.counterparts.of(old).filter(stays)
    }
}

/// For a command that reads a sink whose state has a handover left to do.
pub(super) fn not_handed_over() -> Error {
    Error::retry("the state has been resynced, and not run since. Run walpump first")
}
