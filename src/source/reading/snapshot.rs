//! Which transactions a snapshot of the source sees.

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::pgwire::Row;
use crate::source::session;
use crate::wal::{Lsn, Xid};

/// The positions are read after the snapshot is taken, which the statement's start does.
pub(super) const TAKE: &str = "SELECT pg_snapshot_xmax(s)::xid, \
    array_to_string(ARRAY(SELECT pg_snapshot_xip(s)::xid), ' '), pg_current_wal_flush_lsn(), \
    pg_current_wal_insert_lsn(), pg_export_snapshot() FROM pg_current_snapshot() s";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    xmax: Xid,
    running: Vec<Xid>,
    /// WAL up to here was on disk. Only an asynchronous commit that it sees can lie later.
    pub flushed: Lsn,
    /// Every commit that it sees starts before this.
    pub end: Lsn,
}

impl Snapshot {
    /// Returns the name under which other sessions can share it, too.
    pub(super) fn read(row: &Row) -> Result<(Self, String)> {
        let running: String = row.get(1)?;
        let running = running.split_whitespace().map(str::parse).collect::<Result<_, _>>();
        let running = running.map_err(|_| session::unexpected_answer())?;
        let snapshot = Self { xmax: row.get(0)?, running, flushed: row.get(2)?, end: row.get(3)? };
        Ok((snapshot, row.get(4)?))
    }

    /// Commit order is not the order in which transactions become visible, so this goes by xid.
    /// The position keeps the answer right after xids have wrapped.
    pub fn sees(&self, top: Xid, commit: Lsn) -> bool {
        commit < self.end && top.precedes(self.xmax) && !self.running.contains(&top)
    }
}
