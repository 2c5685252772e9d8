//! How to get a session in one of the shadow's databases.
//!
//! The shadow has the source's roles and databases as they were where its replay stands.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use super::{Module, Replay, connect};
use crate::catalog::{Database, MoneyDecimals};
use crate::pgwire::{ConnInfo, Connection, PgError};
use crate::source::checks;
use crate::wal::Oid;

const UNDEFINED_DATABASE: &str = "3D000";

pub struct Access {
    pub state_dir: PathBuf,
    pub source: ConnInfo,
    /// The roles to try, the one that last worked first.
    pub superusers: Mutex<Vec<String>>,
    /// Or why there is none.
    pub module: Result<Module, String>,
    /// Every name that a database is known by: the shadow may be on either side of a rename.
    pub names: Vec<(Oid, String)>,
    /// As the source has them. The shadow has none of its configuration.
    pub money_decimals: BTreeMap<Oid, MoneyDecimals>,
    pub replay: Arc<Replay>,
}

/// What a failure on the shadow says about trying again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    /// The session or the shadow went away, so a new session may succeed.
    Lost,
    /// The shadow cannot open before it has replayed more.
    Closed,
    /// Its catalog allows no login there before it has replayed more.
    Refused,
    Other,
}

impl Failure {
    pub fn of(error: &PgError) -> Self {
        const NOT_ACCEPTING_CONNECTIONS: &str = "55000";
        const RECOVERY_CONFLICT: &str = "40001";
        const TOO_MANY_CONNECTIONS: &str = "53300";
        match (error, error.sqlstate()) {
            (PgError::Server { message, .. }, _) if message.contains("not yet accepting") => {
                Self::Closed
            }
            _ if refuses_role(error) => Self::Refused,
            (_, Some(NOT_ACCEPTING_CONNECTIONS | UNDEFINED_DATABASE)) => Self::Refused,
            (PgError::Io(_), _) | (_, Some(RECOVERY_CONFLICT | TOO_MANY_CONNECTIONS)) => Self::Lost,
            (_, Some(state)) if state.starts_with("57P") => Self::Lost,
            _ => Self::Other,
        }
    }
}

/// The role does not exist, may not log in, or is no superuser and so may not have our settings.
fn refuses_role(error: &PgError) -> bool {
    matches!(error.sqlstate(), Some("28000" | "42501"))
}

impl Access {
    /// Adds what only the source knows to what the shadow says of a database.
    pub fn complete(&self, database: Database) -> Database {
        let money_decimals = self.money_decimals.get(&database.oid).copied().unwrap_or_default();
        Database { money_decimals, ..database }
    }

    pub fn name_of(&self, database: Oid) -> String {
        let known = self.names.iter().find(|(oid, _)| *oid == database);
        known.map_or_else(|| database.to_string(), |(_, name)| name.clone())
    }

    pub fn connect(&self, database: Oid) -> Result<Connection, PgError> {
        const NAME: &str =
            "SELECT datname, datname = current_database() FROM pg_database WHERE oid = $1";
        // After a rename, any other database can tell the new name.
        let (own, others): (Vec<_>, Vec<_>) = self.names.iter().partition(|it| it.0 == database);
        for (_, name) in own.into_iter().chain(others) {
            let mut connection = match self.log_in(name) {
                Err(error) if Failure::of(&error) == Failure::Refused && !refuses_role(&error) => {
                    continue;
                }
                connected => connected?,
            };
            let Some(row) = connection.query(NAME, &[&database.to_string()])?.pop() else { break };
            return if row.flag(1)? { Ok(connection) } else { self.log_in(&row.get::<String>(0)?) };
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

    /// Tries each known superuser, and then those that the source has gained since.
    fn log_in(&self, database: &str) -> Result<Connection, PgError> {
        let mut roles = self.superusers.lock().expect("no holder panics");
        let mut tried = 0;
        loop {
            let error = match connect(&self.state_dir, &roles[tried], database) {
                Err(error) if refuses_role(&error) => error,
                connected => {
                    roles.swap(0, tried);
                    return connected;
                }
            };
            tried += 1;
            if tried == roles.len() {
                let mut newer = checks::superusers(&self.source).unwrap_or_default();
                newer.retain(|role| !roles.contains(role));
                if newer.is_empty() {
                    return Err(error);
                }
                roles.extend(newer);
            }
        }
    }
}
