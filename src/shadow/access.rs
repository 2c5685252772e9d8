//! How to get a session in one of the shadow's databases.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::{Module, connect};
use crate::catalog::{Database, MoneyDecimals};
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
    /// As the source has them. The shadow has none of its configuration.
    pub money_decimals: BTreeMap<Oid, MoneyDecimals>,
}

impl Access {
    /// Adds what only the source knows to what the shadow says of a database.
    pub fn complete(&self, database: Database) -> Database {
        let money_decimals = self.money_decimals.get(&database.oid).copied().unwrap_or_default();
        Database { money_decimals, ..database }
    }

    pub fn connect(&self, database: Oid) -> Result<Connection, PgError> {
        const NAME: &str =
            "SELECT datname, datname = current_database() FROM pg_database WHERE oid = $1";
        // After a rename, any other database can tell the new name.
        let (own, others): (Vec<_>, Vec<_>) = self.names.iter().partition(|it| it.0 == database);
        for (oid, name) in own.into_iter().chain(others) {
            let mut connection = match connect(&self.state_dir, &self.superuser, name) {
                Err(error) if error.sqlstate() == Some(UNDEFINED_DATABASE) => continue,
                Err(error) if *oid != database && !is_lost(&error) => continue,
                connected => connected?,
            };
            let Some(row) = connection.query(NAME, &[&database.to_string()])?.pop() else { break };
            return match row.flag(1)? {
                true => Ok(connection),
                false => connect(&self.state_dir, &self.superuser, &row.get::<String>(0)?),
            };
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
