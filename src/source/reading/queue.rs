//! Notices when the source's application, or a standby's replay, waits for a reading's locks.

use super::backends::Backends;
use crate::error::Result;
use crate::pgwire::Connection;

/// Only this mode conflicts with a reader's, and all later queries on the table wait behind it.
const QUEUED: &str = "
    SELECT CASE WHEN pg_is_in_recovery() THEN 'the standby''s replay' ELSE 'process ' || pid END,
           relation::regclass
    FROM pg_locks
    WHERE NOT granted AND mode = 'AccessExclusiveLock' AND relation = ANY ($1::oid[])
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";

/// It asks in a session of its own, since the reading's are busy.
pub struct LockQueue {
    backends: Backends,
    oids: String,
    session: Option<Connection>,
}

impl LockQueue {
    /// `oids` is an array of the tables.
    pub(super) fn new(backends: Backends, oids: String) -> Self {
        Self { backends, oids, session: None }
    }

    /// Who waits, and for which table.
    pub fn first(&mut self) -> Result<Option<(String, String)>> {
        let mut session = self.session.take().map_or_else(|| self.backends.open_watcher(), Ok)?;
        let rows = session.query(QUEUED, &[&self.oids])?;
        self.session = Some(session);
        rows.first().map(|row| Ok((row.get(0)?, row.get(1)?))).transpose()
    }
}
