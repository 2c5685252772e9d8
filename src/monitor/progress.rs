//! Where the stages that all sinks share are, as the supervisor last saw them.

use crate::pgwire::replication::now;
use crate::runtime::Occupancy;
use crate::telemetry::SinkPositions;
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
    /// The source has answered of late, so its position is known.
    pub is_source_known: bool,
    /// The shadow has stalled, or a change to a table could not be read from it.
    pub shadow_problem: Option<String>,
    /// Start-up is over.
    pub is_streaming: bool,
    pub rings: Vec<(&'static str, Occupancy)>,
}

impl Progress {
    /// How old the oldest commit that is not durable in the sink can be.
    pub fn lag_seconds(&self, sink: &SinkPositions, source: Lsn) -> Option<f64> {
        let is_heard = self.is_streaming && self.is_source_known && self.source_lost.is_none();
        if sink.durable >= source && is_heard {
            return Some(0.0);
        }
        (sink.durable_at != 0).then(|| now().saturating_sub(sink.durable_at).max(0) as f64 / 1e6)
    }
}

/// The longest of several lags. It is unknown if any is.
pub fn longest_lag(lags: impl Iterator<Item = Option<f64>>) -> Option<f64> {
    lags.reduce(|longest, lag| Some(longest?.max(lag?))).flatten()
}
