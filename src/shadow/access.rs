//! How to get a session in one of the shadow's databases.

use std::path::PathBuf;

use super::{Module, connect};
use crate::pgwire::{Connection, PgError};
use crate::wal::Oid;

const UNDEFINED_DATABASE: &str = "3D000";

pub struct Access {
    pub state_dir: PathBuf,
    pub superuser: String,
    /// Or why there is none.
    pub module: Result<Module, String>,
    /// Every name that a database is known by: the shadow may be on either side of a rename.
    pub names: Vec<(Oid, String)>,
}

impl Access {
    pub fn connect(&self, database: Oid) -> Result<Connection, PgError> {
        const OID: &str = "SELECT oid FROM pg_database WHERE datname = current_database()";
        for (_, name) in self.names.iter().filter(|&&(oid, _)| oid == database) {
            let mut connection = match connect(&self.state_dir, &self.superuser, name) {
                Err(error) if error.sqlstate() == Some(UNDEFINED_DATABASE) => continue,
                connected => connected?,
            };
            if connection.simple(OID)?.iter().any(|row| row.get(0).ok() == Some(database)) {
                return Ok(connection);
            }
        }
        let message =
            format!("the shadow has no database {database} under a name that walpump knows");
        Err(PgError::Server {
            sqlstate: UNDEFINED_DATABASE.into(),
            message,
            detail: None,
            hint: None,
        })
    }
}

/// Whether the session or the shadow went away, so that a new session may succeed.
pub fn is_lost(error: &PgError) -> bool {
    const RECOVERY_CONFLICT: &str = "40001";
    match error {
        PgError::Io(_) => true,
        _ => error
            .sqlstate()
            .is_some_and(|state| state.starts_with("57P") || state == RECOVERY_CONFLICT),
    }
}
