//! Where ClickHouse is, and what the operator wants of single tables.

use std::collections::BTreeMap;
use std::fmt::{self, Debug, Display};
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use serde::Deserialize;

use super::kind::{Kind, unwrap};
use crate::error::{Error, Result};

/// `http(s)://user:password@host:port/database`. It prints without its password.
#[derive(Clone, PartialEq, Eq)]
pub struct Url {
    scheme: &'static str,
    /// With its port.
    host: String,
    pub(super) user: String,
    pub(super) password: String,
    pub database: String,
}

impl Url {
    pub fn is_one(text: &str) -> bool {
        let scheme = text.trim().split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase());
        matches!(scheme.as_deref(), Some("http" | "https"))
    }

    pub(super) fn endpoint(&self) -> String {
        format!("{}://{}/", self.scheme, self.host)
    }

    pub(super) fn is_secure(&self) -> bool {
        self.scheme == "https"
    }
}

impl FromStr for Url {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bad = |why| {
            Error::usage(format!(
                "the sink's URL {why}. Write http://user:password@host:8123/database"
            ))
        };
        let decode = |part| {
            percent_decode_str(part)
                .decode_utf8()
                .map(String::from)
                .map_err(|_| bad("is not UTF-8"))
        };
        let (scheme, rest) = text.trim().split_once("://").ok_or_else(|| bad("has no scheme"))?;
        let (scheme, port) =
            if scheme.eq_ignore_ascii_case("https") { ("https", 8443) } else { ("http", 8123) };
        // The last `@`, so that a password can be pasted as it is.
        let (login, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (user, password) =
            login.split_once(':').map_or((login, None), |(user, it)| (user, Some(it)));
        let (host, database) = rest.split_once('/').unwrap_or((rest, ""));
        if rest.contains(['?', '#']) {
            return Err(bad("has parameters, which walpump does not take"));
        }
        let database = database.trim_end_matches('/');
        if database.contains('/') {
            return Err(bad("has a path, where only the database's name can stand"));
        }
        let has_port = host.rsplit_once(':').is_some_and(|(_, port)| !port.contains(']'));
        let host = if has_port { host.into() } else { format!("{host}:{port}") };
        if host.starts_with(':')
            || !host.parse::<ureq::http::uri::Authority>().is_ok_and(|it| it.port().is_some())
        {
            return Err(bad("has no valid host and port"));
        }
        let or_default = |name: String| if name.is_empty() { "default".into() } else { name };
        Ok(Self {
            scheme,
            host,
            user: or_default(decode(user)?),
            password: match password {
                Some(password) => decode(password)?,
                None => std::env::var("CLICKHOUSE_PASSWORD").unwrap_or_default(),
            },
            database: or_default(decode(database)?),
        })
    }
}

impl Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const RESERVED: &percent_encoding::AsciiSet =
            &percent_encoding::NON_ALPHANUMERIC.remove(b'_').remove(b'-');
        let [user, database] = [&self.user, &self.database]
            .map(|it| percent_encoding::utf8_percent_encode(it, RESERVED));
        write!(f, "{}://{user}@{}/{database}", self.scheme, self.host)
    }
}

impl Debug for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

/// The `[clickhouse]` part of the configuration file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, serde::Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// A database in which to keep a view of each table, without `FINAL` and walpump's columns.
    pub views: Option<String>,
    /// By the `schema.table` that a table has or had, which for partitions is their root's.
    pub tables: BTreeMap<String, TableSettings>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, serde::Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct TableSettings {
    pub name: Option<String>,
    /// Only these, and the key.
    pub columns: Option<Vec<String>>,
    pub types: BTreeMap<String, TypeSetting>,
    /// The source's key is added to it.
    pub order_by: Vec<String>,
    /// A partition's rows stay in its root's table when it is dropped or detached.
    pub keep_dropped_partitions: bool,
}

impl TableSettings {
    pub(super) fn column_names(&self) -> impl Iterator<Item = &String> {
        self.columns.iter().flatten().chain(self.types.keys()).chain(&self.order_by)
    }

    /// Whether a column that is not in the sort key is left out.
    pub(super) fn withholds(&self, column: &String) -> bool {
        self.columns.as_ref().is_some_and(|only| !only.contains(column))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, serde::Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct TypeSetting {
    pub(super) kind: Kind,
    pub(super) is_low_cardinality: bool,
}

impl TryFrom<String> for TypeSetting {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match unwrap(&text, "LowCardinality").map(str::parse) {
            Some(Ok(Kind::String)) => Ok(Self { kind: Kind::String, is_low_cardinality: true }),
            _ => text.parse().map(|kind| Self { kind, is_low_cardinality: false }),
        }
    }
}

impl From<TypeSetting> for String {
    fn from(TypeSetting { kind, is_low_cardinality }: TypeSetting) -> Self {
        if is_low_cardinality { format!("LowCardinality({kind})") } else { kind.to_string() }
    }
}
