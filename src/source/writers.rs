//! Asks the source about the transactions that were open at a first capture.

use super::session;
use crate::error::Result;
use crate::pgwire::ConnInfo;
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

/// The transactions of `database` that precede `horizon`.
pub fn older_than(source: &ConnInfo, database: Oid, horizon: Xid) -> Result<Older> {
    let parameters: &[&str] = &[&database.to_string(), &horizon.to_string()];
    let queries = [
        (RUNNING, parameters),
        (PREPARED, parameters),
        ("SELECT pg_current_wal_insert_lsn()", &[]),
    ];
    let mut results = session::open(source)?.pipeline(&queries)?;
    let position = session::first(&results.pop().unwrap_or_default())?.get(0)?;
    let open: Vec<_> = results.iter().flatten().map(|row| row.get(0)).collect::<Result<_, _>>()?;
    Ok(if open.is_empty() { Older::Ended(position) } else { Older::Open(open) })
}
