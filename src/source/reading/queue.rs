//! Notices when the source's application waits for a reading's locks.

use super::{Reading, session};
use crate::error::Result;
use crate::pgwire::{ConnInfo, Connection};

/// Only this mode conflicts with a reader's, and all later queries on the table wait behind it.
const QUEUED: &str = "
    SELECT pid, relation::regclass FROM pg_locks
    WHERE NOT granted AND mode = 'AccessExclusiveLock' AND relation = ANY ($1::oid[])
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";

/// It asks in a session of its own, since the reading's are busy.
pub struct LockQueue {
    source: ConnInfo,
    oids: String,
    session: Option<Connection>,
}

impl Reading {
    pub fn lock_queue(&self) -> LockQueue {
        LockQueue { source: self.source.clone(), oids: self.oids(), session: None }
    }
}

impl LockQueue {
    /// A process that waits, and its table.
    pub fn first(&mut self) -> Result<Option<(u32, String)>> {
        let mut session = self.session.take().map_or_else(|| session::open(&self.source), Ok)?;
        session.give_up_after(session::GIVE_UP_AFTER);
        let rows = session.query(QUEUED, &[&self.oids])?;
        self.session = Some(session);
        rows.first().map(|row| Ok((row.get(0)?, row.get(1)?))).transpose()
    }
}
