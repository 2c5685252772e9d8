//! What must be asked differently of a source that is in recovery.
//!
//! A standby has two positions. It streams what it has received, and queries see what it has replayed.

use super::session;
use crate::error::Result;
use crate::pgwire::Connection;
use crate::wal::{Lsn, Xid};

/// The SQLSTATE of a statement that replay has cancelled.
pub(super) const RECOVERY_CONFLICT: &str = "40001";
/// SQL for the end of the WAL that a primary or a standby can stream.
pub(super) const FLUSHED: &str = "CASE WHEN pg_is_in_recovery() \
    THEN greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn()) \
    ELSE pg_current_wal_flush_lsn() END";

/// As of the connection's last answer. A standby can become a primary, but not the other way round.
pub(super) fn is_standby(connection: &Connection) -> bool {
    connection.parameter("in_hot_standby") == Some("on")
}

/// Waits until a standby has replayed WAL up to `position`, or is promoted. `waiting` is told what
/// for, and may end the wait with an error.
pub(super) fn wait_for_replay(
    connection: &mut Connection,
    position: Lsn,
    mut waiting: impl FnMut(&str) -> Result<()>,
) -> Result<()> {
    const REPLAYED: &str = "SELECT pg_last_wal_replay_lsn()";
    while is_standby(connection)
        && session::first(&connection.query(REPLAYED, &[])?)?.get::<Lsn>(0)? < position
    {
        waiting(&format!("the standby to replay WAL up to {position}"))?;
        std::thread::sleep(session::POLL / 5);
    }
    Ok(())
}

/// A standby knows the primary's transactions only by their xids, and not by their databases or locks.
pub(super) struct XidRange {
    /// Replay has passed the end of each transaction before this.
    pub oldest_open: Xid,
    /// Replay has met no xid from this one on.
    pub next: Xid,
}

impl XidRange {
    pub fn read(connection: &mut Connection) -> Result<Self> {
        const SQL: &str = "SELECT oldest::xid, age(oldest::xid) \
            FROM pg_snapshot_xmin(pg_current_snapshot()) oldest";
        let rows = connection.simple(SQL)?;
        let row = session::first(&rows)?;
        let oldest_open: Xid = row.get(0)?;
        Ok(Self { oldest_open, next: Xid(oldest_open.0.wrapping_add_signed(row.get(1)?)) })
    }
}

/// The first `bytes` of a file in the data directory, if the role may read files.
pub(super) fn read_file(
    connection: &mut Connection,
    path: &str,
    bytes: usize,
) -> Result<Option<Vec<u8>>> {
    const MAY_READ: &str = "SELECT has_function_privilege(\
        'pg_read_binary_file(text, bigint, bigint, boolean)', 'EXECUTE')";
    if !session::first(&connection.simple(MAY_READ)?)?.flag(0)? {
        return Ok(None);
    }
    let read = "SELECT pg_read_binary_file($1, 0, $2, false)";
    connection.send_for_binary(read, &[path, &bytes.to_string()])?;
    Ok(session::first(&connection.rows()?)?.bytes(0).map(Vec::from))
}

/// A warning for each of a standby's settings that can stop a load or, later, the run.
pub(super) fn warnings(connection: &mut Connection) -> Result<Vec<&'static str>> {
    const SETTINGS: &str = "
        SELECT current_setting('hot_standby_feedback') = 'off'
                   AND current_setting('max_standby_streaming_delay') <> '-1',
               current_setting('recovery_min_apply_delay') <> '0',
               current_setting('wal_level') <> 'logical'";
    const WARNINGS: [&str; 3] = [
        "hot_standby_feedback is off on this standby, so the primary's vacuum can cancel a load that \
         outlasts max_standby_streaming_delay, again and again. This keeps those rows on the \
         primary while a load reads them:\n    \
         ALTER SYSTEM SET hot_standby_feedback = on; SELECT pg_reload_conf();",
        "this standby has a recovery_min_apply_delay. Changes are delivered without that delay, but \
         the first start and the load of each group of tables wait for it",
        "this standby's own wal_level is not logical. If it is promoted, its WAL will lack row \
         data, and the run will stop:\n    \
         ALTER SYSTEM SET wal_level = logical;  -- then restart the standby",
    ];
    let (rows, mut warnings) = (connection.simple(SETTINGS)?, Vec::new());
    for (column, warning) in WARNINGS.into_iter().enumerate() {
        warnings.extend(session::first(&rows)?.flag(column)?.then_some(warning));
    }
    Ok(warnings)
}
