//! A shadow that is restarted, stalled, closed to logins, or short of sessions.

mod login;
mod many;
mod overflow;
mod stalls;

use crate::support::{Follower, Walpump};

const T: &str = "CREATE TABLE t (id int PRIMARY KEY, v text);";
/// More WAL than the pump can read ahead of a sink that waits.
const FLOOD: &str = "SELECT count(pg_logical_emit_message(true, 'flood', repeat('x', 1 << 20)))
    FROM generate_series(1, 55);";

fn until_current(follower: &Follower) -> Walpump {
    follower.command().option("--until-lsn", "current")
}
