//! Asks what the source has now, and what it has done since a position.

use std::time::Duration;

use super::{checks, session};
use crate::error::{Error, Result};
use crate::pgwire::replication::FromSender;
use crate::pgwire::{ConnInfo, Connection, Reply, Row};
use crate::wal::frame::{Framer, Records, Rejected, Span};
use crate::wal::page::{self, Cluster};
use crate::wal::record::RecordHeader;
use crate::wal::{Kind, Lsn, Oid};

/// An asynchronous commit is on disk by then, at the default `wal_writer_delay`.
const FLUSH_DELAY: Duration = Duration::from_millis(600);

/// The OID, schema and name of each table whose rows are in WAL.
pub fn tables(source: &ConnInfo) -> Result<Vec<(Oid, String, String)>> {
    const TABLES: &str = "SELECT c.oid, nspname, relname \
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace \
        WHERE relkind IN ('r', 'm') AND relpersistence = 'p' AND c.oid >= 16384 ORDER BY c.oid";
    let table = |row: &Row| Ok((row.get(0)?, row.get(1)?, row.get(2)?));
    session::open(source)?.simple(TABLES)?.iter().map(table).collect()
}

/// The end of the WAL that queries can see, and how much of that is on disk.
fn end_of_wal(connection: &mut Connection) -> Result<(Lsn, Lsn)> {
    const SQL: &str = "
        SELECT coalesce(replayed, pg_current_wal_insert_lsn()), coalesce(replayed, pg_current_wal_flush_lsn())
        FROM (SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() END) t (replayed)";
    let rows = connection.simple(SQL)?;
    let row = session::first(&rows)?;
    Ok((row.get(0)?, row.get(1)?))
}

/// An empty transaction's commit has the WAL writer flush, and waits for no standby.
fn ask_for_flush(connection: &mut Connection) -> Result<()> {
    Ok(connection.simple("SELECT pg_current_xact_id()").map(drop)?)
}

/// A position past every commit so far, which the stream is sure to reach soon.
pub fn flush_all(source: &ConnInfo) -> Result<Lsn> {
    let mut connection = session::open(source)?;
    let (end, flushed) = end_of_wal(&mut connection)?;
    if flushed < end {
        ask_for_flush(&mut connection)?;
    }
    Ok(end)
}

/// Waits until the source has WAL up to `position` on disk.
pub(super) fn wait_for_flush(
    connection: &mut Connection,
    position: Lsn,
    keep_going: &dyn Fn() -> bool,
) -> Result<()> {
    let mut has_asked = false;
    while end_of_wal(connection)?.1 < position {
        if !keep_going() {
            return Err(Error::stopped());
        } else if !std::mem::replace(&mut has_asked, true) {
            ask_for_flush(connection)?;
        }
        std::thread::sleep(session::POLL / 5);
    }
    Ok(())
}

struct FindsCommit {
    after: Lsn,
    has_found: bool,
}

impl Records for FindsCommit {
    fn record(&mut self, bytes: &mut [u8], span: Span) -> Result<(), Rejected> {
        let kind = RecordHeader::read(bytes)?.kind();
        self.has_found |=
            span.end > self.after && matches!(kind, Kind::COMMIT | Kind::COMMIT_PREPARED);
        Ok(())
    }
}

/// Reads the source's WAL up to the first commit after `position`. An idle source writes WAL too.
pub fn has_commit_after(source: &ConnInfo, cluster: Cluster, position: Lsn) -> Result<bool> {
    let (end, flushed) = end_of_wal(&mut session::open(source)?)?;
    if flushed < end {
        std::thread::sleep(FLUSH_DELAY);
    }
    let mut connection = Connection::open_replication(source)?;
    let (_, _, flushed) = checks::identify(&mut connection)?;
    // A standby may be behind what it sent before a restart.
    if flushed <= position {
        return Ok(false);
    }
    let from = page::floor(position);
    connection.send(&format!("START_REPLICATION PHYSICAL {from}"))?;
    session::rows(&mut connection, &|| true)?;
    let (mut framer, mut bytes) = (Framer::new(cluster, from, None), Vec::new());
    let mut search = FindsCommit { after: position, has_found: false };
    while !search.has_found && framer.done() + bytes.len() < flushed {
        let Reply::CopyData(message) = connection.next_reply()? else {
            return Err(session::unexpected_answer());
        };
        let message = FromSender::parse(message).ok_or_else(session::unexpected_answer)?;
        bytes.extend_from_slice(message.wal.map_or(&[], |(_, wal)| wal));
        let before = framer.done();
        framer.walk(&mut bytes, &mut search).map_err(|_| session::unexpected_answer())?;
        bytes.drain(..framer.done() - before);
    }
    Ok(search.has_found)
}
