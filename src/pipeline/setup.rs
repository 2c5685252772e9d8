//! What a run does before it streams: check the source and, the first time, make slot and shadow.

use std::path::Path;

use super::state::{Checkpoint, Origin, StateDir};
use crate::error::{Error, Result};
use crate::pgwire::{ConnInfo, Connection};
use crate::pump::{Keep, Mark, Tracker};
use crate::runtime::Stop;
use crate::shadow::{Binaries, DATA_DIR, datadir};
use crate::source::checks;
use crate::source::slot;
use crate::wal::Lsn;
use crate::wal::frame::Cursor;

pub struct Setup {
    pub binaries: Binaries,
    pub origin: Origin,
    pub checkpoint: Checkpoint,
}

pub fn set_up(
    source: &ConnInfo,
    state: &StateDir,
    pg_bin: Option<&Path>,
    stop: &Stop,
) -> Result<Setup> {
    let (known, checkpoint) = (state.origin()?, state.checkpoint()?);
    if known.is_none() && state.path.join(DATA_DIR).exists() {
        return Err(Error::usage(format!(
            "{} has a `{DATA_DIR}` that walpump did not make. Give --state an empty directory",
            state.path.display()
        )));
    }
    let facts = checks::inspect(source, known.is_none())?;
    if let Some(known) = known.as_ref().filter(|_| checkpoint.is_some()) {
        checks::same_cluster(known.cluster.system, facts.cluster.system)?;
    }
    let binaries = Binaries::find(facts.cluster.major, pg_bin)?;
    let slot = known.as_ref().map_or_else(Origin::new_slot_name, |known| known.slot.clone());
    let origin = Origin { cluster: facts.cluster, slot, source: source.without_password() };
    if known.as_ref() != Some(&origin) {
        state.save_origin(&origin)?;
    }
    let mut checkpoint = match checkpoint {
        Some(checkpoint) => checkpoint,
        None => first_start(source, state, &origin, stop)?,
    };
    checkpoint.limits = checkpoint.limits.max(facts.limits);
    Ok(Setup { binaries, origin, checkpoint })
}

fn first_start(
    source: &ConnInfo,
    state: &StateDir,
    origin: &Origin,
    stop: &Stop,
) -> Result<Checkpoint> {
    eprintln!("walpump: first start: making slot {} and copying the catalogs", origin.slot);
    slot::create(&mut Connection::open_replication(source)?, &origin.slot)?;
    let made = copy_catalogs(source, state, origin, stop);
    if made.is_err()
        && let Ok(mut connection) = Connection::open_replication(source)
    {
        // If nobody tries again, the slot would fill the source's disk.
        _ = slot::drop(&mut connection, &origin.slot);
    }
    made
}

fn copy_catalogs(
    source: &ConnInfo,
    state: &StateDir,
    origin: &Origin,
    stop: &Stop,
) -> Result<Checkpoint> {
    let keep_going = || !stop.requested();
    let backup = datadir::create(&state.path.join(DATA_DIR), &state.owner, source, &keep_going)?;
    let checkpoint = Checkpoint {
        mark: Mark {
            cursor: Some(Cursor { next: backup.start, previous: Lsn::NONE }),
            serves_from: origin.cluster.segment_size.floor(backup.start),
            tracker: Tracker::new(backup.seed.files.iter().map(|&file| (file, Keep::Catalog))),
        },
        reached: (backup.timeline, backup.start),
        whole_from: backup.end.max(backup.seed.as_of),
        limits: Default::default(),
    };
    state.save_checkpoint(&checkpoint)?;
    Ok(checkpoint)
}
