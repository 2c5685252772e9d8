//! What can go wrong on a connection, and what the operator can do about it.

use std::fmt::{self, Display};
use std::io;

use crate::error::Error;

const FEATURE_NOT_SUPPORTED: &str = "0A000";
const UNDEFINED_FILE: &str = "58P01";

#[derive(Debug)]
pub enum PgError {
    Io(io::Error),
    Server {
        sqlstate: String,
        message: String,
        detail: Option<String>,
        hint: Option<String>,
    },
    Protocol(String),
    /// This side cannot or will not log in, or does not trust the server.
    Auth(String),
}

impl PgError {
    pub fn silence() -> Self {
        io::Error::new(io::ErrorKind::TimedOut, "the server has stopped answering").into()
    }

    pub fn sqlstate(&self) -> Option<&str> {
        match self {
            Self::Server { sqlstate, .. } => Some(sqlstate),
            Self::Io(_) | Self::Protocol(_) | Self::Auth(_) => None,
        }
    }

    /// A file is not there. From a walsender, that is a segment which the server has removed.
    pub fn is_missing_file(&self) -> bool {
        self.sqlstate() == Some(UNDEFINED_FILE)
    }

    /// Reads the body of an ErrorResponse, which need not be UTF-8 before the login ends.
    pub(super) fn from_response(body: &[u8]) -> Self {
        let field = |code: u8| {
            let mut fields = body.split(|&byte| byte == 0);
            let text = fields.find_map(|field| field.strip_prefix(&[code]))?;
            Some(String::from_utf8_lossy(text).into_owned())
        };
        // This routine refuses a removed WAL segment, with the code of whatever `errno` last held.
        let is_removed_wal = field(b'R').is_some_and(|routine| routine == "CheckXLogRemoved");
        let sqlstate = if is_removed_wal { Some(UNDEFINED_FILE.into()) } else { field(b'C') };
        Self::Server {
            sqlstate: sqlstate.unwrap_or_default(),
            message: field(b'M').unwrap_or_default(),
            detail: field(b'D'),
            hint: field(b'H'),
        }
    }

    pub(super) fn unexpected(tag: u8) -> Self {
        Self::Protocol(format!(
            "unexpected message '{}' from the server; check that it is PostgreSQL and not a pooler",
            tag.escape_ascii()
        ))
    }

    /// A login fails so if the database's encoding is MULE_INTERNAL, which has no way to UTF-8.
    fn remedy_for_unsupported(&self) -> &'static str {
        match self {
            Self::Server { hint: Some(_), .. } => "",
            _ if self.to_string().contains("MULE_INTERNAL") => {
                ". Follow another database, or restore this one with another encoding"
            }
            _ => ". Check that the source is stock PostgreSQL, reached without a pooler",
        }
    }

    fn remedy(&self) -> Option<&'static str> {
        Some(match self.sqlstate()? {
            "28P01" => "Correct the password, or the role's name",
            "08P01" => "Connect to PostgreSQL itself, and not through a pooler",
            "28000" => {
                "Check that the role exists and has LOGIN, and that pg_hba.conf admits it from \
                 this host, both to the database and to `replication`; then run SELECT pg_reload_conf()"
            }
            "3D000" => "Name an existing database in the connection string; `psql -l` lists them",
            "42501" => {
                "Grant the role this privilege (to stream WAL: ALTER ROLE ... REPLICATION), or \
                 connect as a role that has it"
            }
            _ => return None,
        })
    }
}

impl Display for PgError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Io(error) => error.fmt(f),
            Self::Protocol(message) | Self::Auth(message) => f.write_str(message),
            Self::Server { sqlstate, message, detail, hint } => {
                write!(f, "{message} (SQLSTATE {sqlstate})")?;
                [detail, hint]
                    .into_iter()
                    .flatten()
                    .try_for_each(|more| write!(f, ". {}", more.trim_end_matches('.')))
            }
        }
    }
}

impl std::error::Error for PgError {}

impl From<io::Error> for PgError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<PgError> for Error {
    fn from(error: PgError) -> Self {
        match error.remedy() {
            Some(remedy) => Self::retry(format_args!("{error}. {remedy}")),
            None if error.sqlstate() == Some(FEATURE_NOT_SUPPORTED) => {
                Self::permanent(format_args!("{error}{}", error.remedy_for_unsupported()))
            }
            None => Self::retry(error),
        }
    }
}
