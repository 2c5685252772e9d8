//! libpq's connection keywords: the variable behind each, and the values walpump honours.

use std::collections::BTreeMap;

use crate::error::{Error, Result};

pub type Options = BTreeMap<&'static str, String>;

enum Takes {
    Text,
    Integer,
    OneOf(&'static [&'static str]),
    /// Has no bearing on walpump's connections, and none on their security.
    Ignored,
    /// Ignoring it would weaken security.
    Refused,
}

use Takes::{Ignored, Integer, OneOf, Refused, Text};

const SSL_MODES: &[&str] = &["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];
const SESSION_KINDS: &[&str] =
    &["any", "read-write", "read-only", "primary", "standby", "prefer-standby"];

const KEYWORDS: &[(&str, Option<&str>, Takes)] = &[
    ("host", Some("PGHOST"), Text),
    ("hostaddr", Some("PGHOSTADDR"), Text),
    ("port", Some("PGPORT"), Text),
    ("dbname", Some("PGDATABASE"), Text),
    ("user", Some("PGUSER"), Text),
    ("password", Some("PGPASSWORD"), Text),
    ("passfile", Some("PGPASSFILE"), Text),
    ("service", Some("PGSERVICE"), Text),
    ("options", Some("PGOPTIONS"), Text),
    ("application_name", Some("PGAPPNAME"), Text),
    ("fallback_application_name", None, Text),
    ("target_session_attrs", Some("PGTARGETSESSIONATTRS"), OneOf(SESSION_KINDS)),
    ("connect_timeout", Some("PGCONNECT_TIMEOUT"), Integer),
    ("keepalives", None, Integer),
    ("keepalives_idle", None, Integer),
    ("keepalives_interval", None, Integer),
    ("keepalives_count", None, Integer),
    ("tcp_user_timeout", None, Integer),
    ("channel_binding", Some("PGCHANNELBINDING"), OneOf(&["disable", "prefer", "require"])),
    ("sslmode", Some("PGSSLMODE"), OneOf(SSL_MODES)),
    ("sslrootcert", Some("PGSSLROOTCERT"), Text),
    ("sslcert", Some("PGSSLCERT"), Text),
    ("sslkey", Some("PGSSLKEY"), Text),
    ("sslcertmode", Some("PGSSLCERTMODE"), OneOf(&["disable", "allow"])),
    ("sslsni", Some("PGSSLSNI"), OneOf(&["0", "1"])),
    ("sslnegotiation", Some("PGSSLNEGOTIATION"), OneOf(&["postgres"])),
    (
        "ssl_min_protocol_version",
        Some("PGSSLMINPROTOCOLVERSION"),
        OneOf(&["TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"]),
    ),
    ("ssl_max_protocol_version", Some("PGSSLMAXPROTOCOLVERSION"), OneOf(&["TLSv1.2", "TLSv1.3"])),
    ("gssencmode", Some("PGGSSENCMODE"), OneOf(&["disable", "prefer"])),
    ("min_protocol_version", Some("PGMINPROTOCOLVERSION"), OneOf(&["3.0"])),
    ("require_auth", Some("PGREQUIREAUTH"), Refused),
    ("requirepeer", Some("PGREQUIREPEER"), Refused),
    ("requiressl", Some("PGREQUIRESSL"), Refused),
    ("sslcrl", Some("PGSSLCRL"), Refused),
    ("sslcrldir", Some("PGSSLCRLDIR"), Refused),
    ("client_encoding", None, Ignored),
    ("replication", None, Ignored),
    ("load_balance_hosts", None, Ignored),
    ("max_protocol_version", None, Ignored),
    ("sslcompression", None, Ignored),
    ("sslkeylogfile", None, Ignored),
    ("sslpassword", None, Ignored),
    ("krbsrvname", None, Ignored),
    ("gsslib", None, Ignored),
    ("gssdelegation", None, Ignored),
];

pub fn lookup(name: &str) -> Option<&'static str> {
    KEYWORDS.iter().map(|&(keyword, ..)| keyword).find(|&keyword| keyword == name)
}

/// Each keyword that has an environment variable, with that variable.
pub fn variables() -> impl Iterator<Item = (&'static str, &'static str)> {
    KEYWORDS.iter().filter_map(|&(keyword, variable, _)| Some((keyword, variable?)))
}

/// Drops what has no effect and checks the rest. No error quotes a value, which in a mistyped
/// string may be the password.
pub fn check(options: &mut Options) -> Result<()> {
    for (keyword, variable, takes) in KEYWORDS {
        let Some(value) = options.get(keyword) else {
            continue;
        };
        let problem = match takes {
            _ if value.contains('\0') => "must not contain a zero byte".into(),
            Ignored => {
                options.remove(keyword);
                continue;
            }
            _ if swallowed_password(keyword, value) => {
                "seems to hold a URL or a password; give each option its own value, with spaces between options".into()
            }
            Text | Refused if value.is_empty() => continue,
            Refused => "is not supported, and ignoring it would be unsafe: remove it".into(),
            Integer if value.trim().parse::<i32>().is_err() => "must be a whole number".into(),
            OneOf(values) if !values.contains(&value.as_str()) => {
                format!("must be one of: {}", values.join(", "))
            }
            Text | Integer | OneOf(_) => continue,
        };
        let or_variable = variable.map(|name| format!(" (or {name})")).unwrap_or_default();
        return Err(Error::usage(format_args!(
            "connection option {keyword}{or_variable} {problem}"
        )));
    }
    Ok(())
}

/// Such as `user= password=x`, `host=h;password=x` or `host=u:x@h`. Errors would show these values.
fn swallowed_password(keyword: &str, value: &str) -> bool {
    match keyword {
        "password" => false,
        "host" if !value.starts_with('/') && value.contains('@') => true,
        _ => value.contains("://") || value.to_ascii_lowercase().contains("password="),
    }
}
