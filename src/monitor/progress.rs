//! Where the stages that all sinks share are, as the supervisor last saw them.

use crate::runtime::Occupancy;
use crate::wal::Lsn;

#[derive(Default)]
pub struct Progress {
    pub replayed: Lsn,
    /// The descriptor log has every schema change before this.
    pub captured: Lsn,
    /// A restart would read no WAL from before this.
    pub checkpoint: Lsn,
    pub pending: Vec<String>,
    pub source_lost: Option<String>,
    /// The shadow has stalled, or a change to a table could not be read from it.
    pub shadow_problem: Option<String>,
    /// Start-up is over.
    pub is_streaming: bool,
    pub rings: Vec<(&'static str, Occupancy)>,
}
