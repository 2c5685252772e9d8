//! Asks a source that may be down or hung about our slot, and does not wait long.

use std::sync::mpsc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::standby::{FLUSHED, is_standby};
use super::{checks, session, slot};
use crate::error::{Error, Result};
use crate::pgwire::{ConnInfo, Connection};
use crate::wal::{Lsn, SystemId, Xid};

const TRANSACTION: &str = "
    SELECT 'prepared as ' || quote_literal(gid) FROM pg_prepared_xacts WHERE transaction = $1::xid
    UNION ALL SELECT 'open in process ' || pid FROM pg_stat_activity WHERE backend_xid = $1::xid";
/// Replay may have yet to meet the xid, which must then not be looked up.
const TRANSACTION_ON_STANDBY: &str = "
    SELECT 'open or prepared on the primary'
    FROM pg_snapshot_xmax(pg_current_snapshot()) next,
         LATERAL (SELECT age($1::xid)::int8 - age(next::xid)) t (back)
    WHERE CASE WHEN back <= 0 THEN true
          ELSE pg_xact_status((next::text::int8 - back)::text::xid8) = 'in progress' END";
const REPLAY: &str = "
    SELECT pg_last_wal_replay_lsn(), pg_is_wal_replay_paused(), EXISTS (SELECT FROM pg_stat_wal_receiver)
    WHERE pg_is_in_recovery()";

pub struct SlotStatus {
    pub flush: Lsn,
    /// `None` if the slot is missing, or invalidated.
    pub slot: Option<Lsn>,
    /// Where the transaction that was asked about is, unless it has ended.
    pub transaction: Option<String>,
    pub standby: Option<StandbyState>,
}

/// Of a source that is in recovery.
#[derive(Clone, Serialize, Deserialize)]
pub struct StandbyState {
    pub replayed: String,
    pub paused: bool,
    /// It has a WAL receiver, and so is connected to a primary, or is connecting.
    pub receiving: bool,
}

pub fn ask(source: &ConnInfo, ours: SystemId, slot: &str, xid: Xid) -> Result<SlotStatus> {
    let (source, slot) = (source.clone(), slot.to_owned());
    within(Duration::from_secs(2), move || {
        let mut sql = session::open(&source)?;
        let of_slot = format!(
            "SELECT system_identifier, {FLUSHED}, restart_lsn FROM pg_control_system() \
             LEFT JOIN pg_replication_slots ON slot_name = $1 AND wal_status <> 'lost'"
        );
        let rows = sql.query(&of_slot, &[&slot])?;
        let row = session::first(&rows)?;
        checks::same_cluster(ours, SystemId(row.get::<i64>(0)?.cast_unsigned()))?;
        let (transaction, standby) = (find_transaction(&mut sql, xid)?, standby_state(&mut sql)?);
        Ok(SlotStatus { flush: row.get(1)?, slot: row.opt(2)?, transaction, standby })
    })
}

fn find_transaction(sql: &mut Connection, xid: Xid) -> Result<Option<String>> {
    if !xid.is_some() {
        return Ok(None);
    }
    let query = if is_standby(sql) { TRANSACTION_ON_STANDBY } else { TRANSACTION };
    Ok(sql.query(query, &[&xid.to_string()])?.first().map(|row| session::shared_name(row, 0)))
}

fn standby_state(sql: &mut Connection) -> Result<Option<StandbyState>> {
    let rows = if is_standby(sql) { sql.simple(REPLAY)? } else { Vec::new() };
    let Some(row) = rows.first() else { return Ok(None) };
    Ok(Some(StandbyState { replayed: row.get(0)?, paused: row.flag(1)?, receiving: row.flag(2)? }))
}

/// Another cluster would lack the slot, and so seem to have dropped it. So would a standby, unless it
/// is the server that was followed: `is_as_stored` says that `source` is the last run's.
pub fn drop_slot(
    source: ConnInfo,
    is_as_stored: bool,
    ours: Option<SystemId>,
    name: String,
) -> Result<()> {
    within(Duration::from_secs(15), move || {
        let mut connection = Connection::open_replication(&source)?;
        let (found, ..) = checks::identify(&mut connection)?;
        checks::same_cluster(ours.unwrap_or(found), found)?;
        let was_followed = is_as_stored && !source.has_several_hosts();
        if slot::drop(&mut connection, &name)? || was_followed || !is_standby(&connection) {
            return Ok(());
        }
        Err(Error::permanent(
            "this server is a standby and lacks the slot, which its primary or another standby may \
             have. Point --source at the server that walpump followed",
        ))
    })
}

fn within<T: Send + 'static>(
    patience: Duration,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (send, answer) = mpsc::channel();
    std::thread::spawn(move || _ = send.send(work()));
    let late = |_| Error::retry(format!("no answer within {} s", patience.as_secs()));
    answer.recv_timeout(patience).map_err(late)?
}
