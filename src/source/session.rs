//! Opens our own sessions on the source, and waits for their answers without ignoring a stop.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use crate::error::{Error, Result};
use crate::pgwire::{ConnInfo, Connection, PgError, Reply, Row};

pub(super) const POLL: Duration = Duration::from_millis(50);
/// A source that is silent for this long, where it owes an answer, is lost.
pub(super) const GIVE_UP_AFTER: Duration = Duration::from_secs(60);

/// What the text of a value depends on.
pub const PRINT_SETTINGS: &[(&str, &str)] = &[
    ("TimeZone", "UTC"),
    ("DateStyle", "ISO, MDY"),
    ("IntervalStyle", "postgres"),
    ("bytea_output", "hex"),
    ("extra_float_digits", "1"),
    ("lc_monetary", "C"),
];

/// A SQL session that no `ALTER ROLE` or `ALTER DATABASE ... SET` can mislead or cut short.
pub(super) fn open(source: &ConnInfo) -> Result<Connection, PgError> {
    open_any_version(&source.clone().with_setting("idle_session_timeout", "0"))
}

/// Leaves out the setting for which a server before version 14 would refuse the login.
pub(super) fn open_any_version(source: &ConnInfo) -> Result<Connection, PgError> {
    let info = (source.clone().with_setting("search_path", "pg_catalog"))
        .with_setting("default_transaction_isolation", "read committed")
        .with_setting("statement_timeout", "0")
        .with_setting("lock_timeout", "0");
    Connection::open(&info)
}

/// For sessions whose values must print as walpump prints them.
pub(super) fn printing(source: &ConnInfo) -> ConnInfo {
    PRINT_SETTINGS.iter().fold(source.clone(), |info, (name, value)| info.with_setting(name, value))
}

pub(super) fn next_reply<'a>(
    connection: &'a mut Connection,
    keep_going: &dyn Fn() -> bool,
) -> Result<Reply<'a>> {
    wait_for_reply(connection, keep_going)?;
    Ok(connection.next_reply()?)
}

pub(super) fn wait_for_reply(
    connection: &mut Connection,
    keep_going: &dyn Fn() -> bool,
) -> Result<()> {
    while keep_going() {
        if connection.wait_readable(POLL)? {
            return Ok(());
        }
    }
    Err(Error::stopped())
}

/// The rows that come before the end of the request, or the start of its COPY.
pub(super) fn rows(connection: &mut Connection, keep_going: &dyn Fn() -> bool) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    loop {
        match next_reply(connection, keep_going)? {
            Reply::Row(row) => rows.push(row),
            Reply::Complete => {}
            Reply::Ready | Reply::CopyStarted => return Ok(rows),
            Reply::CopyData(_) | Reply::CopyDone => return Err(unexpected_answer()),
        }
    }
}

pub(super) fn first(rows: &[Row]) -> Result<&Row> {
    rows.first().ok_or_else(unexpected_answer)
}

/// A list with spaces between its items. NULL is an empty one.
pub(super) fn words<T: FromStr>(row: &Row, column: usize) -> Result<Vec<T>> {
    let text = row.opt::<String>(column)?.unwrap_or_default();
    let items = text.split_whitespace().map(str::parse).collect::<Result<_, _>>();
    items.map_err(|_| unexpected_answer())
}

/// The text of an array of numbers.
pub(super) fn array<T: Display>(items: impl Iterator<Item = T>) -> String {
    format!("{{{}}}", items.map(|item| item.to_string()).collect::<Vec<_>>().join(","))
}

/// A name from a shared catalog, which keeps each in the encoding of whoever created it.
pub(super) fn shared_name(row: &Row, column: usize) -> String {
    String::from_utf8_lossy(row.bytes(column).unwrap_or_default()).into_owned()
}

pub(super) fn unexpected_answer() -> Error {
    Error::retry("unexpected answer from the source; check that it is PostgreSQL and not a pooler")
}

pub(super) fn ask(
    connection: &mut Connection,
    sql: &str,
    keep_going: &dyn Fn() -> bool,
) -> Result<Vec<Row>> {
    connection.send(sql)?;
    rows(connection, keep_going)
}
