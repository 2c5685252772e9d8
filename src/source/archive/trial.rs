//! Tries a restore command before it is needed, on the last segment that the source has archived.

use std::fs;
use std::time::Duration;

use tempfile::TempDir;

use super::command::RestoreCommand;
use super::restorer::Restorer;
use super::segment::Segment;
use crate::error::{Class, Error, Result};
use crate::pgwire::ConnInfo;
use crate::source::session;
use crate::wal::SegmentName;
use crate::wal::page::Cluster;

const PATIENCE: Duration = Duration::from_secs(30);

pub enum Trial {
    Restored(SegmentName),
    /// Why it is not known whether the command works.
    Inconclusive(String),
}

/// A warning, if the source may drop WAL that walpump needs, and has an archive that would have it.
pub fn unused_archive(source: &ConnInfo) -> Result<Option<&'static str>> {
    const SQL: &str = "SELECT current_setting('max_slot_wal_keep_size') <> '-1' \
        AND current_setting('archive_mode') <> 'off'";
    Ok(session::first(&session::open(source)?.simple(SQL)?)?.flag(0)?.then_some(
        "the source has an archive, but walpump would stop for good once it is further behind than \
         max_slot_wal_keep_size. Give the archive's restore_command as --restore-command",
    ))
}

pub fn try_command(source: &ConnInfo, cluster: Cluster, command: &RestoreCommand) -> Result<Trial> {
    let mut sql = session::open(source)?;
    // A backup's history file is named after a segment that may not be archived yet.
    let rows = sql.simple("SELECT last_archived_wal FROM pg_stat_archiver")?;
    let name = SegmentName::parse(&session::shared_name(session::first(&rows)?, 0));
    let Some(name) = name.filter(|name| name.start(cluster.segment_size).is_some()) else {
        return Ok(Trial::Inconclusive("the source has not archived a segment lately".into()));
    };
    let (dir, mut excuse) = (TempDir::new()?, "");
    let control_file = std::path::absolute(dir.path().join("pg_control"))?;
    match sql.simple("SELECT encode(pg_read_binary_file('global/pg_control'), 'hex')") {
        Ok(rows) => {
            let bytes = hex::decode(session::first(&rows)?.bytes(0).unwrap_or_default());
            fs::write(&control_file, bytes.map_err(|_| session::unexpected_answer())?)?;
        }
        Err(_) => {
            excuse = ". pgBackRest fails here in any case, as it needs a pg_control: this role may \
                      not read the source's, and only `walpump run` has the shadow's";
        }
    }
    let restorer = Restorer::new(command, dir.path(), &control_file, cluster.segment_size.bytes())?;
    let watch = |elapsed| match elapsed < PATIENCE {
        true => Ok(()),
        false => Err(Error::retry(format!("it has run for {} s on {name}", PATIENCE.as_secs()))),
    };
    match restorer.restore(&name.to_string(), watch) {
        Ok(Ok(file)) => Segment::new(cluster, name, file).map(|_| Trial::Restored(name)),
        Ok(Err(failure)) if failure.is_bad_command() => Err(Error::permanent(format!(
            "the shell cannot run the restore command ({failure}). Correct --restore-command"
        ))),
        Ok(Err(failure)) => Ok(Trial::Inconclusive(format!(
            "it does not give {name}, which the source has archived ({failure}){excuse}"
        ))),
        Err(error) if error.class() == Class::Retry => Ok(Trial::Inconclusive(error.to_string())),
        Err(error) => Err(error),
    }
}
