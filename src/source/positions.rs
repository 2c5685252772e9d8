//! What the intake shares with the other stages.

use std::sync::{Mutex, MutexGuard};

use crate::runtime::Position;
use crate::telemetry::Waits;
use crate::wal::Fingerprint;

#[derive(Default)]
pub struct StreamPositions {
    /// The end of the source's WAL, as it last said.
    pub source: Position,
    pub received: Position,
    /// WAL before this comes from the archive.
    pub restored: Position,
    /// The source may drop WAL before this.
    pub released: Position,
    /// Where the slot is.
    pub slot: Position,
    /// Since the source last spoke, unless the stream is paused.
    pub silence: Waits,
    /// Open, with the cause, while the slot cannot be moved.
    pub slot_waits: Waits,
    /// Open, with the cause, while a segment does not come from the archive.
    pub archive_waits: Waits,
    fingerprint: Mutex<Fingerprint>,
}

impl StreamPositions {
    /// Of the WAL that has been handed on.
    pub fn fingerprint(&self) -> MutexGuard<'_, Fingerprint> {
        self.fingerprint.lock().expect("no holder panics")
    }
}
