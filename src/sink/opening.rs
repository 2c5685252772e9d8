//! What a sink is given when it is opened.

use std::path::Path;

use serde::de::DeserializeOwned;

use super::interface::Notices;
use super::pool::Encoders;
use crate::decode::ForeignPrinter;
use crate::error::{Error, Result};
use crate::runtime::Stop;
use crate::stored::Format;
use crate::telemetry::{ColumnCounts, Waits};
use crate::wal::{Oid, SystemId};

pub struct Opening<'a> {
    pub ownership: Ownership,
    /// That of the last barrier that was saved.
    pub state: Option<&'a [u8]>,
    pub printer: Box<dyn ForeignPrinter>,
    pub encoders: &'a Encoders,
    pub notices: Notices,
    pub stop: &'a Stop,
    pub waits: &'a Waits,
    pub inexact_counts: &'a ColumnCounts,
}

/// Whose tables they are.
pub struct Ownership {
    pub system: SystemId,
    /// Tables of this database get no prefix.
    pub home_database: Oid,
    /// Of this state directory.
    pub name: String,
}

pub(super) fn read_state<T: DeserializeOwned>(format: &Format, state: &[u8]) -> Result<T> {
    let mut frames = format.open(Path::new("the sink's state in the checkpoint"), state)?;
    frames.take().map_err(|_| {
        Error::permanent(
            "the sink's state in the checkpoint is damaged. Restore the state directory, or run \
             `walpump remove` and start afresh",
        )
    })
}
