//! The state directory: its lock, and the files in it that `run` resumes from.

use std::fs::{File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::deliver::{Pattern, Resume};
use crate::error::{Context, Error, Result};
use crate::pump::Mark;
use crate::shadow::Owner;
use crate::stored::{self, Format, since};
use crate::wal::page::Cluster;
use crate::wal::{Fingerprint, Limits, Lsn, Timeline, Xid};

pub(super) const ORIGIN: Format = Format { name: "origin", version: 1 };
pub(super) const CHECKPOINT: Format = Format { name: "checkpoint", version: 2 };

/// What the state belongs to. It is saved before the slot is made, so no slot is ever nameless.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub cluster: Cluster,
    pub slot: String,
    /// How to reach the source, without the password.
    pub source: String,
    /// The sink, as `--sink` takes it from any directory, and without a password.
    pub sink: String,
}

impl Origin {
    /// Reads it without the lock, so also beside a running walpump.
    pub fn of(state_dir: &Path) -> Result<Self> {
        ORIGIN.load(&state_dir.join(ORIGIN.name))?.ok_or_else(|| {
            Error::usage(format!("{} is not a state directory of walpump", state_dir.display()))
        })
    }

    pub fn new_slot_name() -> String {
        format!("walpump_{:012x}", RandomState::new().hash_one(()) >> 16)
    }
}

/// The one durable position. Restart, the slot and every clean-up follow it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub mark: Mark,
    /// WAL has been handed on at least up to here, on this timeline.
    pub reached: (Timeline, Lsn),
    /// The shadow's catalogs are not whole before it has replayed this far.
    pub whole_from: Lsn,
    pub limits: Limits,
    /// Databases that were named before they existed. They are loaded when they attach.
    pub awaited: Vec<String>,
    /// The tables that the shadow was made to keep.
    pub shadow_rels: Vec<Pattern>,
    pub resume: Resume,
    /// The sink's own record of where it is.
    pub sink: Option<Vec<u8>>,
    /// Of the WAL that has been handed on.
    #[serde(deserialize_with = "since::<2, _, _>")]
    pub fingerprint: Fingerprint,
    #[serde(deserialize_with = "since::<2, _, _>")]
    pub xid_ceiling: Xid,
}

impl Checkpoint {
    /// Reads it without the lock, so also beside a running walpump.
    pub fn of(state_dir: &Path) -> Result<Self> {
        CHECKPOINT.load(&state_dir.join(CHECKPOINT.name))?.ok_or_else(|| {
            let path = state_dir.display();
            Error::usage(format!(
                "{path} is not the state directory of a run that has started. Check --state"
            ))
        })
    }
}

/// Held by one walpump at a time.
pub struct StateDir {
    pub path: PathBuf,
    pub owner: Owner,
    _lock: File,
}

impl StateDir {
    pub fn lock(path: &Path) -> Result<Self> {
        let owner = Owner::prepare_state_dir(path)?;
        let path = std::path::absolute(path)?;
        let lock = File::open(&path).context(|| format!("cannot open {}", path.display()))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path, owner, _lock: lock }),
            Err(TryLockError::WouldBlock) => Err(Error::permanent(format!(
                "another walpump is running on {}. Stop it first, or give this one its own --state",
                path.display()
            ))),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }

    pub fn origin(&self) -> Result<Option<Origin>> {
        ORIGIN.load(&self.path.join(ORIGIN.name))
    }

    pub fn save_origin(&self, origin: &Origin) -> Result<()> {
        // If a power cut took a new state directory, nothing would name the slot that is made next.
        // A directory that cannot be read or synced is none that walpump has made.
        self.path.ancestors().for_each(|dir| _ = stored::sync_parent(dir));
        ORIGIN.save(&self.path.join(ORIGIN.name), origin)
    }

    pub fn checkpoint(&self) -> Result<Option<Checkpoint>> {
        CHECKPOINT.load(&self.path.join(CHECKPOINT.name))
    }

    pub fn save_checkpoint(&self, checkpoint: &Checkpoint) -> Result<()> {
        CHECKPOINT.save(&self.path.join(CHECKPOINT.name), checkpoint)
    }
}
