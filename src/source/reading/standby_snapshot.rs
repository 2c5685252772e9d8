//! Takes a snapshot on a standby, and finds out which transactions it does not see.
//!
//! `pg_current_snapshot()` gives only its bounds there, and an exported file lists no xid once the
//! snapshot has overflowed. But `pg_xact_status()` says whether an xid is open now, and replay never
//! opens one again. So the snapshot sees those that had ended just before it, and none that is open
//! just after it. If any has ended in between, another snapshot is taken.

use super::snapshot::{BEGIN, Snapshot};
use crate::error::{Error, Result};
use crate::pgwire::{Connection, Row};
use crate::source::{session, standby};
use crate::wal::{Lsn, Xid};

/// Looks at the xids in `$1`, and at those from `$2` on, a million at most. It is planned beforehand,
/// so that little replay can come between two looks.
const PREPARE: &str = "
    SET plan_cache_mode = force_generic_plan;
    PREPARE look (int8[], int8) AS
    SELECT oldest, upto, next,
           array_to_string(ARRAY(
               SELECT x FROM (SELECT unnest($1) UNION ALL SELECT generate_series(start, upto - 1)) t (x)
               WHERE pg_xact_status(x::text::xid8) = 'in progress'), ' '),
           pg_last_wal_replay_lsn(), pg_is_in_recovery()
    FROM (SELECT pg_snapshot_xmin(s)::text::int8, pg_snapshot_xmax(s)::text::int8
          FROM pg_current_snapshot() s) bounds (oldest, next),
         greatest($2, oldest) start, least(next, greatest($2, oldest) + 1000000) upto";
/// A start of xids that no server reaches.
const NO_RANGE: u64 = 1 << 62;
/// So many open xids are looked at right next to the snapshot. Older ones seldom end just then.
const NEWEST: usize = 256;

/// Xids are 64 bits wide here.
struct Look {
    xmin: u64,
    /// The range was looked at up to here.
    upto: u64,
    xmax: u64,
    /// In order.
    open: Vec<u64>,
    replayed: Lsn,
}

impl Look {
    fn sql(listed: &[u64], from: u64) -> String {
        format!("EXECUTE look ('{}', {from})", session::array(listed.iter()))
    }

    fn read(row: &Row) -> Result<Self> {
        if !row.flag(5)? {
            return Err(Error::retry("the standby was promoted just before a snapshot"));
        }
        let (xmin, upto, xmax) = (row.get(0)?, row.get(1)?, row.get(2)?);
        let mut open = session::words(row, 3)?;
        open.sort_unstable();
        Ok(Self { xmin, upto, xmax, open, replayed: row.get(4)? })
    }

    /// Adds what a look at older xids has found.
    fn with_older(mut self, row: &Row) -> Result<Self> {
        self.open.splice(..0, Self::read(row)?.open);
        Ok(self)
    }

    /// Whether each xid that was not known to have ended `before` this snapshot is either older than
    /// all that it takes for open, or is still open.
    fn is_exact(&self, before: &Self) -> bool {
        let unseen_before = before.upto.max(self.xmin)..self.xmax;
        let mut doubtful = before.open.iter().copied().chain(unseen_before);
        doubtful.all(|xid| xid < self.xmin || self.open.binary_search(&xid).is_ok())
    }
}

/// Leaves `leader` in a transaction that has the snapshot. `waiting` may end the search with an error.
pub(super) fn take(
    leader: &mut Connection,
    mut waiting: impl FnMut(&str) -> Result<()>,
) -> Result<Snapshot> {
    leader.simple(PREPARE)?;
    let (mut open, mut upto) = (Vec::new(), 0);
    loop {
        let (older, newest) = open.split_at(open.len().saturating_sub(NEWEST));
        let (older, newest) = (Look::sql(older, NO_RANGE), Look::sql(newest, upto));
        let sql = format!("BEGIN; {older}; {newest}; COMMIT; {BEGIN}; {newest}; {older}");
        let [older_before, before, after, older_after] = &leader.simple(&sql)?[..] else {
            return Err(session::unexpected_answer());
        };
        let before = Look::read(before)?.with_older(older_before)?;
        let after = Look::read(after)?.with_older(older_after)?;
        if after.is_exact(&before) {
            let running = after.open.iter().map(|&xid| Xid(xid as u32)).collect();
            return Ok(Snapshot::of_standby(Xid(after.xmax as u32), running, after.replayed));
        }
        leader.simple("ROLLBACK")?;
        waiting("the standby's replay to leave a gap between two commits, for a snapshot")?;
        (open, upto) = (after.open, after.upto);
    }
}

/// The name under which other sessions can share the snapshot, if that is safe.
///
/// The file of an overflowed snapshot lacks the open transactions. A session that imported it would
/// see their commits, or take them for aborted and set hint bits that hide their rows for good.
pub(super) fn export(leader: &mut Connection, snapshot: &Snapshot) -> Result<Option<String>> {
    /// The flag comes before the list of xids.
    const HEAD_BYTES: usize = 512;
    let name: String = session::first(&leader.simple("SELECT pg_export_snapshot()")?)?.get(0)?;
    let is_whole = !snapshot.has_running()
        || standby::read_file(leader, &format!("pg_snapshots/{name}"), HEAD_BYTES)?
            .is_some_and(|head| String::from_utf8_lossy(&head).contains("\nsof:0\n"));
    Ok(is_whole.then_some(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn look(xmin: u64, xmax: u64, open: &[u64]) -> Look {
        Look { xmin, upto: xmax, xmax, open: open.into(), replayed: Lsn::NONE }
    }

    #[test]
    fn a_snapshot_is_exact_unless_an_xid_within_its_bounds_may_have_ended_on_either_side_of_it() {
        let before = look(10, 15, &[10, 12]);
        assert!(look(10, 15, &[10, 12]).is_exact(&before));
        assert!(look(12, 15, &[12]).is_exact(&before));
        assert!(look(20, 20, &[]).is_exact(&before));
        assert!(!look(10, 15, &[12]).is_exact(&before));
        assert!(!look(10, 15, &[10]).is_exact(&before));
        assert!(!look(10, 17, &[10, 12, 15]).is_exact(&before));
        assert!(!look(10, 15, &[10, 12]).is_exact(&Look { upto: 14, ..before }));
    }
}
