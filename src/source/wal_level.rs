//! Checks the source's `wal_level`. A physical slot does not keep it from being lowered.

use super::{session, standby};
use crate::error::{Error, Result};
use crate::pgwire::Connection;
use crate::wal::Major;
use crate::wal::control::{self, ControlFile};

/// What to do once a state directory's source has run below `logical`.
pub const REMEDY: &str = "The changes made meanwhile are not in WAL. See that the source runs with \
    wal_level = logical, then run `walpump resync`, which loads every table again";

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

/// A standby's own setting says nothing of its WAL, in which the pump sees any change of level.
pub(super) fn check(replication: &mut Connection) -> Result<()> {
    if standby::is_standby(replication) {
        return Ok(());
    }
    let level: String = session::first(&replication.simple("SHOW wal_level")?)?.get(0)?;
    problem(&level, true).map_or(Ok(()), |it| Err(Error::permanent(format!("the source's {it}"))))
}

/// What is wrong with the level of a standby's primary. Only the control file has it, so for a role
/// that may not read files it is left to [`check_backup`].
pub(super) fn problem_of_primary(
    standby: &mut Connection,
    was_followed: bool,
) -> Result<Option<String>> {
    let file = standby::read_file(standby, control::PATH, control::BYTES)?;
    Ok(file.and_then(ControlFile::parse).and_then(|it| problem_in(&it, was_followed)))
}

fn problem_in(control: &ControlFile, was_followed: bool) -> Option<String> {
    let level = control.level_below_logical().ok()??;
    Some(format!("On the standby's primary, {}", problem(level, was_followed)?))
}

/// Refuses a backup of a standby, unless the WAL from its checkpoint on has row data.
pub fn check_backup(control: &ControlFile, major: Major) -> Result<()> {
    if let Some(problem) = problem_in(control, false) {
        return Err(Error::permanent(format!("the source is not ready for walpump:\n- {problem}")));
    }
    match control.checkpoint_level_below_logical(major) {
        Ok(Some(level)) => Err(Error::retry(format!(
            "the standby's last checkpoint is from when the primary's wal_level was {level}. Start \
             again after the next one, or run this on the primary:\n    CHECKPOINT;"
        ))),
        _ => Ok(()),
    }
}
