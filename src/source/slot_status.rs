//! Asks a source that may be down or hung about our slot, and does not wait long.

use std::sync::mpsc;
use std::time::Duration;

use super::{checks, session, slot};
use crate::error::{Error, Result};
use crate::pgwire::{ConnInfo, Connection};
use crate::wal::{Lsn, SystemId, Xid};

const SLOT: &str = "SELECT system_identifier, pg_current_wal_flush_lsn(), restart_lsn \
    FROM pg_control_system() LEFT JOIN pg_replication_slots ON slot_name = $1 AND wal_status <> 'lost'";
const TRANSACTION: &str = "
    SELECT 'prepared as ' || quote_literal(gid) FROM pg_prepared_xacts WHERE transaction = $1::xid
    UNION ALL SELECT 'open in process ' || pid FROM pg_stat_activity WHERE backend_xid = $1::xid";

pub struct SlotStatus {
    pub flush: Lsn,
    /// `None` if the slot is missing, or invalidated.
    pub slot: Option<Lsn>,
    /// Where the transaction that was asked about is, unless it has ended.
    pub transaction: Option<String>,
}

pub fn ask(source: &ConnInfo, ours: SystemId, slot: &str, xid: Xid) -> Result<SlotStatus> {
    let (source, slot) = (source.clone(), slot.to_owned());
    within(Duration::from_secs(2), move || {
        let mut sql = session::open(&source)?;
        let rows = sql.query(SLOT, &[&slot])?;
        let row = session::first(&rows)?;
        checks::same_cluster(ours, SystemId(row.get::<i64>(0)?.cast_unsigned()))?;
        let found = sql.query(TRANSACTION, &[&xid.to_string()])?;
        let transaction = found.first().map(|row| session::shared_name(row, 0));
        Ok(SlotStatus { flush: row.get(1)?, slot: row.opt(2)?, transaction })
    })
}

/// Another cluster would lack the slot, and so seem to have dropped it.
pub fn drop_slot(source: ConnInfo, ours: Option<SystemId>, name: String) -> Result<()> {
    within(Duration::from_secs(15), move || {
        let mut connection = Connection::open_replication(&source)?;
        let (found, ..) = checks::identify(&mut connection)?;
        checks::same_cluster(ours.unwrap_or(found), found)?;
        slot::drop(&mut connection, &name)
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
