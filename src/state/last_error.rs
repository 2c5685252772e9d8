//! The error that ended the last run, kept in the state directory until a run is healthy.

use std::io::ErrorKind;
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Result};
use crate::stored::Format;

pub const LAST_ERROR: Format = Format { name: "last-error", version: 1 };

#[derive(Serialize, Deserialize)]
pub struct LastError {
    /// RFC 3339, in UTC.
    pub time: String,
    pub exit_status: u8,
    pub message: String,
}

impl LastError {
    pub fn keep(state_dir: &Path, error: &Error) -> Result<()> {
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let kept = Self { time, exit_status: error.class() as u8, message: error.to_string() };
        LAST_ERROR.save(&state_dir.join(LAST_ERROR.name), &kept)
    }

    pub fn read(state_dir: &Path) -> Result<Option<Self>> {
        LAST_ERROR.load(&state_dir.join(LAST_ERROR.name))
    }

    pub fn clear(state_dir: &Path) -> Result<()> {
        let path = state_dir.join(LAST_ERROR.name);
        match std::fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.context(|| format!("cannot remove {}", path.display())),
        }
    }
}
