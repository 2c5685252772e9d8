//! Opens a reading's sessions, and can end them from the source's side.
//!
//! Closing a connection frees its locks only once the source notices. Behind a proxy or a firewall that
//! has gone silent, it may never.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::error::Result;
use crate::pgwire::{ConnInfo, Connection, PgError};
use crate::source::session;

/// The watcher's questions take no time, and the application may be waiting for their answers.
const WATCHER_PATIENCE: Duration = Duration::from_secs(3);
/// With row security off, a policy that would hide rows is an error. The planner must read a range of
/// blocks as one, whatever its statistics say.
const SETTINGS: &str = "SELECT set_config(name, value, false) FROM pg_settings JOIN (VALUES \
    ('row_security', 'off'), ('lock_timeout', '500'), ('transaction_timeout', '0'), \
    ('idle_in_transaction_session_timeout', '0'), ('enable_seqscan', 'off'), ('jit', 'off'), \
    ('enable_tidscan', 'on'), ('max_parallel_workers_per_gather', '0')) v (name, value) USING (name)";
/// A process id alone may be another session's by the time it is used.
const IDENTITY: &str = "pid || '@' || extract(epoch FROM backend_start)";

#[derive(Clone)]
pub struct Backends {
    source: ConnInfo,
    identities: Arc<Mutex<Vec<String>>>,
}

impl Backends {
    pub(super) fn new(source: &ConnInfo) -> Self {
        Self { source: session::printing(source), identities: Arc::default() }
    }

    pub(super) fn open_reader(&self) -> Result<Connection, PgError> {
        let mut connection = session::open(&self.source)?;
        connection.give_up_after(session::GIVE_UP_AFTER);
        let own =
            format!("{SETTINGS}; SELECT {IDENTITY} FROM pg_stat_get_activity(pg_backend_pid())");
        let rows = connection.simple(&own)?;
        let identity = rows.last().and_then(|row| row.get(0).ok());
        self.identities.lock().expect("no holder panics").extend(identity);
        Ok(connection)
    }

    pub(super) fn open_watcher(&self) -> Result<Connection, PgError> {
        let mut connection = session::open(&self.source)?;
        connection.give_up_after(WATCHER_PATIENCE);
        Ok(connection)
    }

    /// Ends those of the readers that the source still has. A role may do that to its own sessions.
    pub fn terminate(&self) -> Result<()> {
        let identities = self.identities.lock().expect("no holder panics").join(" ");
        let sql = format!(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_get_activity(NULL) \
             WHERE {IDENTITY} = ANY (string_to_array($1, ' '))"
        );
        Ok(self.open_watcher()?.query(&sql, &[&identities]).map(drop)?)
    }
}
