//! libpq's connection keywords: the variable behind each, and the values walpump honours.

use std::collections::BTreeMap;

use crate::error::{Error, Result};

pub type Options = BTreeMap<&'static str, String>;

enum Takes {
    Text,
    Integer,
    /// In any letter case.
    OneOf(&'static [&'static str]),
    /// Likewise, or nothing.
    MaybeOneOf(&'static [&'static str]),
    /// A list of [`AUTH_METHODS`], with `!` before each or before none.
    Methods,
    /// Has no bearing on walpump's connections, and none on their security.
    Ignored,
    /// Ignoring it would weaken security.
    Refused,
}

use Takes::{Ignored, Integer, MaybeOneOf, Methods, OneOf, Refused, Text};

const SSL_MODES: &[&str] = &["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];
const SESSION_KINDS: &[&str] =
    &["any", "read-write", "read-only", "primary", "standby", "prefer-standby"];
const AUTH_METHODS: &[&str] = &["password", "md5", "scram-sha-256", "gss", "sspi", "oauth", "none"];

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
    ("sslsni", Some("PGSSLSNI"), MaybeOneOf(&["0", "1"])),
    ("sslnegotiation", Some("PGSSLNEGOTIATION"), OneOf(&["postgres", "direct"])),
    (
        "ssl_min_protocol_version",
        Some("PGSSLMINPROTOCOLVERSION"),
        MaybeOneOf(&["TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"]),
    ),
    (
        "ssl_max_protocol_version",
        Some("PGSSLMAXPROTOCOLVERSION"),
        MaybeOneOf(&["TLSv1.2", "TLSv1.3"]),
    ),
    ("gssencmode", Some("PGGSSENCMODE"), OneOf(&["disable", "prefer"])),
    ("min_protocol_version", Some("PGMINPROTOCOLVERSION"), OneOf(&["3.0"])),
    ("require_auth", Some("PGREQUIREAUTH"), Methods),
    ("requirepeer", Some("PGREQUIREPEER"), Text),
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
    ("oauth_issuer", None, Ignored),
    ("oauth_client_id", None, Ignored),
    ("oauth_client_secret", None, Ignored),
    ("oauth_scope", None, Ignored),
    ("scram_client_key", None, Ignored),
    ("scram_server_key", None, Ignored),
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
            Text | MaybeOneOf(_) | Methods | Refused if value.is_empty() => continue,
            Refused => "is not supported, and ignoring it would be unsafe: remove it".into(),
            Integer if value.trim().parse::<i32>().is_err() => "must be a whole number".into(),
            OneOf(values) | MaybeOneOf(values) => {
                match values.iter().find(|known| known.eq_ignore_ascii_case(value)) {
                    Some(&known) => {
                        options.insert(keyword, known.into());
                        continue;
                    }
                    None => format!("must be one of: {}", values.join(", ")),
                }
            }
            Methods if !is_method_list(value) => format!(
                "must list, with commas, the methods to allow, or each with ! to forbid it: {}",
                AUTH_METHODS.join(", ")
            ),
            Text | Integer | Methods => continue,
        };
        let or_variable = variable.map(|name| format!(" (or {name})")).unwrap_or_default();
        return Err(Error::usage(format_args!(
            "connection option {keyword}{or_variable} {problem}"
        )));
    }
    Ok(())
}

fn is_method_list(list: &str) -> bool {
    let sign = if list.starts_with('!') { "!" } else { "" };
    list.split(',')
        .all(|entry| entry.strip_prefix(sign).is_some_and(|it| AUTH_METHODS.contains(&it)))
}

/// Such as `user= password=x`, `host=h;password=x` or `host=u:x@h`. Errors would show these values.
fn swallowed_password(keyword: &str, value: &str) -> bool {
    match keyword {
        "password" => false,
        "host" if value.split(',').any(|it| !it.starts_with(['/', '@']) && it.contains('@')) => {
            true
        }
        _ => value.contains("://") || value.to_ascii_lowercase().contains("password="),
    }
}
