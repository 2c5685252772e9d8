//! What a state directory belongs to.

use std::hash::{BuildHasher, RandomState};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::stored::{self, Format};
use crate::wal::page::Cluster;

pub const ORIGIN: Format = Format { name: "origin", version: 1 };

/// It is saved before the slot is made, so no slot is ever nameless.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub cluster: Cluster,
    pub slot: String,
    /// How to reach the source, without the password.
    pub source: String,
    /// The sink of a checkpoint from before version 3, which does not name it.
    pub former_sink: String,
}

impl Origin {
    /// Reads it without the lock, so also beside a running walpump.
    pub fn load(state_dir: &Path) -> Result<Option<Self>> {
        ORIGIN.load(&state_dir.join(ORIGIN.name))
    }

    pub fn of(state_dir: &Path) -> Result<Self> {
        Self::load(state_dir)?.ok_or_else(|| {
            Error::usage(format!("{} is not a state directory of walpump", state_dir.display()))
        })
    }

    pub fn save(&self, state_dir: &Path) -> Result<()> {
        // If a power cut took a new state directory, nothing would name the slot that is made next.
        // A directory that cannot be read or synced is none that walpump has made.
        state_dir.ancestors().for_each(|dir| _ = stored::sync_parent(dir));
        ORIGIN.save(&state_dir.join(ORIGIN.name), self)
    }

    pub fn new_slot_name() -> String {
        format!("walpump_{:012x}", RandomState::new().hash_one(()) >> 16)
    }
}
