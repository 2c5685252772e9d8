//! The state directory itself: its lock, and how to tell one.

use std::fs::{File, TryLockError};
use std::io::Read;
use std::path::{Path, PathBuf};

use super::checkpoint::CHECKPOINT;
use super::last_error::LAST_ERROR;
use super::origin::ORIGIN;
use crate::catalog::LOG_FILE;
use crate::error::{Context, Error, Result};
use crate::shadow::{self, Owner};

/// No longer than the shadow's socket, for which the directory's path has room.
pub const STATUS_SOCKET: &str = "status.sock";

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
}

fn is_ours(path: &Path) -> bool {
    let mut magic = [0; 8];
    File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && &magic == b"walpump "
}

/// Whether a run has come as far as its slot. One file's damage does not hide that.
pub fn has_begun(dir: &Path) -> bool {
    [ORIGIN.name, CHECKPOINT.name, LOG_FILE].iter().any(|name| is_ours(&dir.join(name)))
        || dir.join(ORIGIN.name).is_file() && dir.join(shadow::LOG_FILE).is_file()
}

pub fn require_state(dir: &Path) -> Result<()> {
    if has_begun(dir) || is_ours(&dir.join(LAST_ERROR.name)) {
        return Ok(());
    }
    Err(Error::usage(format!(
        "{} is not a walpump state directory. Give --state as `walpump run` had it",
        dir.display()
    )))
}
