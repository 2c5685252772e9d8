//! Checks the source's `wal_level`. A physical slot does not keep it from being lowered.

use super::session;
use crate::error::{Error, Result};
use crate::pgwire::Connection;

/// What to do once a state directory's source has run below `logical`.
pub const REMEDY: &str = "The changes made meanwhile are not in WAL. See that the source runs with \
    wal_level = logical, then run `walpump remove` and start afresh, which loads every table again";

/// What is wrong with a level, if anything. `was_followed`: an earlier run found it `logical`.
pub(super) fn problem(level: &str, was_followed: bool) -> Option<String> {
    let remedy = if was_followed { format!("\n  {REMEDY}") } else { String::new() };
    (level != "logical").then(|| {
        format!(
            "wal_level is {level}, which leaves row data out of WAL:\n    \
             ALTER SYSTEM SET wal_level = logical;  -- then restart the server{remedy}"
        )
    })
}

pub(super) fn check(replication: &mut Connection) -> Result<()> {
    let level: String = session::first(&replication.simple("SHOW wal_level")?)?.get(0)?;
    problem(&level, true).map_or(Ok(()), |it| Err(Error::permanent(format!("the source's {it}"))))
}
