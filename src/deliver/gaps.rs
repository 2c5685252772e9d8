//! WAL that lacks rows: it was written below `wal_level = logical`, or starts inside a transaction.

use std::fmt::Display;

use super::Deliverer;
use crate::catalog::FileRole;
use crate::decode::TableId;
use crate::error::{Error, Result};
use crate::pump::Head;
use crate::reorder::{Committed, Partial};
use crate::source::wal_level;
use crate::telemetry::RowSkip;

const DRAIN_REMEDY: &str = "The changes made meanwhile are not in WAL. To decode later ones, take \
    the descriptor log of a run that was started afresh once wal_level was logical again";

impl Deliverer {
    /// The error for a record that shows a `wal_level` below `logical`.
    pub(super) fn rows_unlogged(&self, evidence: impl Display) -> Error {
        let remedy = if self.loads.is_some() { wal_level::REMEDY } else { DRAIN_REMEDY };
        Error::permanent(format!(
            "{evidence}. Everything that committed before that is delivered. {remedy}"
        ))
    }

    /// Under `logical`, only catalogs and the new files of VACUUM FULL get rows with no tuple.
    #[cold]
    pub(super) fn explain_tupleless(&mut self, head: &Head) -> Result<()> {
        let (lsn, database) = (head.span.start, head.locator.database);
        let followed = self.tables.catalogs.databases.get(&database);
        // When WAL is read again, a file that was new then may be a table's by now.
        if lsn >= self.delivered
            && let Some(FileRole::Rows(oid) | FileRole::Toast(oid)) =
                followed.and_then(|it| it.catalog.file(head.locator))
            && self.tables.follows(TableId { database, oid })
        {
            let table = self.tables.table(TableId { database, oid })?;
            return Err(self.rows_unlogged(format_args!(
                "the record at {lsn} changes {table} but has no row, as under a wal_level below logical"
            )));
        }
        self.output.skips.count(RowSkip::NoRow);
        Ok(())
    }

    /// Leaves out the rows of a transaction that a drain may have seen only the end of.
    pub(super) fn leave_out(&mut self, committed: Committed<'_>, partial: Partial) -> Result<()> {
        let (xid, commit) = (committed.outcome.xid, committed.span.start);
        match partial {
            Partial::Certain => eprintln!(
                "walpump: transaction {xid}, which commits at {commit}, began before the first \
                 segment and is left out. Add earlier segments to get it"
            ),
            Partial::Possible if std::mem::replace(&mut self.warned_of_partial, true) => {}
            Partial::Possible => eprintln!(
                "walpump: the descriptor log does not say which transactions began before the first \
                 segment. Those that may have are left out, starting with {xid}, which commits at \
                 {commit}. Add earlier segments to get them"
            ),
        }
        self.skip(committed, RowSkip::BeforeFirstSegment)
    }
}
