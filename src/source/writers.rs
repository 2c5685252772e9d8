//! Asks the source about the transactions that a start has to wait out.

use std::collections::BTreeSet;
use std::thread::sleep;

use super::session::{self, POLL};
use super::standby::{FLUSHED, XidRange, is_standby};
use crate::error::{Error, Result};
use crate::pgwire::{ConnInfo, Connection};
use crate::wal::{Lsn, Oid, Xid};

/// Backends first: a transaction that is being prepared shows as prepared before its backend ends.
const RUNNING: &str = "SELECT backend_xid::text || ' (process ' || pid || ')' FROM pg_stat_activity \
    WHERE datid = $1 AND age(backend_xid) > age($2::xid)";
const PREPARED: &str = "SELECT transaction::text || ' (prepared)' FROM pg_prepared_xacts \
    JOIN pg_database d ON datname = database WHERE d.oid = $1 AND age(transaction) > age($2::xid)";

pub enum Older {
    /// Each described for the operator.
    Open(Vec<String>),
    /// They all ended before this position.
    Ended(Lsn),
}

/// The transactions of `database` that precede `horizon`. On a standby, those of any database.
pub fn older_than(source: &ConnInfo, database: Oid, horizon: Xid) -> Result<Older> {
    let mut connection = session::open(source)?;
    if is_standby(&connection) {
        return older_on_standby(&mut connection, horizon);
    }
    let parameters: &[&str] = &[&database.to_string(), &horizon.to_string()];
    let queries = [
        (RUNNING, parameters),
        (PREPARED, parameters),
        ("SELECT pg_current_wal_insert_lsn()", &[]),
    ];
    let mut results = connection.pipeline(&queries)?;
    let position = session::first(&results.pop().unwrap_or_default())?.get(0)?;
    let open: Vec<_> = results.iter().flatten().map(|row| row.get(0)).collect::<Result<_, _>>()?;
    Ok(if open.is_empty() { Older::Ended(position) } else { Older::Open(open) })
}

fn older_on_standby(connection: &mut Connection, horizon: Xid) -> Result<Older> {
    let XidRange { oldest_open, .. } = XidRange::read(connection)?;
    if oldest_open.precedes(horizon) {
        let oldest =
            format!("{oldest_open} (open on the primary, as far as the standby has replayed)");
        return Ok(Older::Open(vec![oldest]));
    }
    // A commit is visible a moment before the position of replay has passed it. And once promoted,
    // the server may not have flushed one that is visible.
    let end = format!(
        "SELECT CASE WHEN pg_is_in_recovery() THEN {FLUSHED} ELSE pg_current_wal_insert_lsn() END"
    );
    Ok(Older::Ended(session::first(&connection.simple(&end)?)?.get(0)?))
}

/// Waits for the transactions that `sql` lists now, by virtual id and description. `who` says in the
/// log what they are doing. A standby cannot tell, so there it waits for all that are open.
pub(super) fn wait_for_transactions(
    connection: &mut Connection,
    sql: &str,
    who: &str,
    keep_going: &dyn Fn() -> bool,
) -> Result<()> {
    if is_standby(connection) {
        return wait_on_standby(connection, keep_going);
    }
    let mut writers = || -> Result<BTreeSet<(String, String)>> {
        let rows = session::ask(connection, sql, keep_going)?;
        rows.iter().map(|row| Ok((row.get(0)?, row.get(1)?))).collect()
    };
    let awaited = writers()?;
    if awaited.is_empty() {
        return Ok(());
    }
    let names: Vec<_> = awaited.iter().map(|(_, name)| name.as_str()).collect();
    tracing::info!(
        "waiting for transactions that {who} on the source to end: {}",
        names.join(", ")
    );
    while writers()?.iter().any(|(id, _)| awaited.iter().any(|(awaited, _)| awaited == id)) {
        sleep(POLL);
    }
    Ok(())
}

fn wait_on_standby(connection: &mut Connection, keep_going: &dyn Fn() -> bool) -> Result<()> {
    let (horizon, mut earlier, mut told) = (XidRange::read(connection)?.next, None, None);
    while let Older::Open(open) = older_on_standby(connection, horizon)? {
        if !keep_going() {
            return Err(Error::stopped());
        }
        // Most end before the next look, and are not worth a message.
        if earlier.replace(open.clone()).as_ref() == Some(&open) && told != earlier {
            tracing::info!("waiting for transactions to end: {}", open.join(", "));
            told = Some(open);
        }
        sleep(POLL);
    }
    Ok(())
}
