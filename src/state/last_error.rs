//! The error that ended the last run, kept in the state directory until a run is healthy.

use std::io::ErrorKind;
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::error::{Class, Context, Error, Result};
use crate::stored::Format;

pub const LAST_ERROR: Format = Format { name: "last-error", version: 1 };
/// The last error which says that the stream has a hole. Later ones, such as that the source is another
/// cluster now, must not hide it from a resync.
pub const LAST_LOSS: Format = Format { name: "last-loss", version: 1 };
/// The end of every such error, also in version 0.1.0.
const LOSS_REMEDY: &str = "which loads every table again";

#[derive(Serialize, Deserialize)]
pub struct LastError {
    /// RFC 3339, in UTC.
    pub time: String,
    pub exit_status: u8,
    pub message: String,
}

impl LastError {
    pub fn keep(state_dir: &Path, error: &Error) -> Result<()> {
        if let Ok(Some(loss)) = Self::loss(state_dir) {
            LAST_LOSS.save(&state_dir.join(LAST_LOSS.name), &loss)?;
        }
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let kept = Self { time, exit_status: error.class() as u8, message: error.to_string() };
        LAST_ERROR.save(&state_dir.join(LAST_ERROR.name), &kept)
    }

    pub fn read(state_dir: &Path) -> Result<Option<Self>> {
        LAST_ERROR.load(&state_dir.join(LAST_ERROR.name))
    }

    /// The last one since a healthy run that only a load of every table gets past.
    pub fn loss(state_dir: &Path) -> Result<Option<Self>> {
        let is_loss = |it: &Self| {
            it.exit_status == Class::Permanent as u8 && it.message.contains(LOSS_REMEDY)
        };
        match Self::read(state_dir)?.filter(is_loss) {
            None => LAST_LOSS.load(&state_dir.join(LAST_LOSS.name)),
            last => Ok(last),
        }
    }

    pub fn clear(state_dir: &Path) -> Result<()> {
        [LAST_ERROR, LAST_LOSS].iter().try_for_each(|format| {
            let path = state_dir.join(format.name);
            match std::fs::remove_file(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
                removed => removed.context(|| format!("cannot remove {}", path.display())),
            }
        })
    }
}
