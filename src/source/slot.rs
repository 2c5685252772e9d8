//! The physical slot that makes the source keep WAL for us. Connections are for replication.

use super::session;
use crate::error::{Context, Result};
use crate::failpoint;
use crate::pgwire::{ConnInfo, Connection, quote_ident};
use crate::wal::Lsn;

const UNDEFINED_OBJECT: &str = "42704";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    Missing,
    /// It exists but keeps no WAL: the source gave up on it, or it never reserved any.
    Invalidated,
    Keeps {
        restart_lsn: Lsn,
    },
}

/// Makes sure that the slot keeps WAL from now on, if not from earlier.
pub fn create(connection: &mut Connection, name: &str) -> Result<()> {
    match read(connection, name)? {
        Slot::Keeps { .. } => return Ok(()),
        Slot::Invalidated => _ = drop(connection, name)?,
        Slot::Missing => {}
    }
    let command = format!("CREATE_REPLICATION_SLOT {} PHYSICAL (RESERVE_WAL)", quote_ident(name));
    connection.simple(&command).context(|| format!("cannot create replication slot {name}"))?;
    Ok(())
}

/// Returns whether there was such a slot. One that is in use is an error.
pub fn drop(connection: &mut Connection, name: &str) -> Result<bool> {
    match connection.simple(&format!("DROP_REPLICATION_SLOT {}", quote_ident(name))) {
        Err(error) if error.sqlstate() == Some(UNDEFINED_OBJECT) => Ok(false),
        dropped => dropped.map(|_| true).context(|| format!("cannot drop replication slot {name}")),
    }
}

/// Lets the source drop WAL before `to`. Nobody may be streaming from the slot. Returns how far it
/// could be moved: on a standby, no further than replay has come.
///
/// The session is brief because an idle one would hold up a smart shutdown.
pub fn advance(source: &ConnInfo, name: &str, to: Lsn) -> Result<Lsn> {
    const ADVANCE: &str = "
        SELECT target, (SELECT pg_replication_slot_advance(slot_name, target)
                        FROM pg_replication_slots WHERE slot_name = $1 AND restart_lsn < target)
        FROM least($2, CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() END) target";
    // A session may start in another role, which would not have REPLICATION.
    let moved = session::open(&source.clone().with_setting("role", "none")).and_then(|mut sql| {
        sql.give_up_after(session::GIVE_UP_AFTER);
        sql.query(ADVANCE, &[name, &to.to_string()])
    });
    failpoint::reach("slot advanced");
    let rows = moved.context(|| format!("cannot advance replication slot {name}"))?;
    Ok(session::first(&rows)?.get(0)?)
}

pub fn read(connection: &mut Connection, name: &str) -> Result<Slot> {
    let rows = connection.simple(&format!("READ_REPLICATION_SLOT {}", quote_ident(name)));
    let rows = rows.context(|| format!("cannot read replication slot {name}"))?;
    let row = session::first(&rows)?;
    Ok(match (row.bytes(0), row.opt(1)?) {
        (None, _) => Slot::Missing,
        (Some(_), None) => Slot::Invalidated,
        (Some(_), Some(restart_lsn)) => Slot::Keeps { restart_lsn },
    })
}
