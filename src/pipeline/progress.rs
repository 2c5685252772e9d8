//! Where the stages of a run are, as they last said.

use std::time::Duration;

use super::state::Checkpoint;
use crate::pgwire::replication::now;
use crate::reorder::Reorder;
use crate::runtime::Occupancy;
use crate::source::stream::StreamPositions;
use crate::telemetry::RowSkips;
use crate::wal::{Lsn, Xid};

/// The source is asked for its position once a second.
const USUAL_SILENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Progress {
    pub replayed: Lsn,
    /// The descriptor log has every schema change before this.
    pub captured: Lsn,
    /// Commits before this have been given to the sink, which may not have made them durable.
    pub delivered: Lsn,
    /// Commits before this are durable in the sink.
    pub durable: Lsn,
    /// No record ends after `delivered` and by this, which may lie inside the next one.
    pub examined: Lsn,
    /// Where a restart would read from.
    pub checkpoint: Lsn,
    /// The open transaction that needs the oldest WAL.
    pub oldest: Option<(Lsn, Xid)>,
    pub pending: Vec<String>,
    pub source_lost: Option<String>,
    /// The shadow has stalled, or a change to a table could not be read from it.
    pub shadow_problem: Option<String>,
    /// Start-up is over.
    pub is_streaming: bool,
    pub rings: Vec<(&'static str, Occupancy)>,
    pub skips: RowSkips,
    /// All that committed before this time is delivered. Zero until one is known.
    pub(super) complete_at: i64,
    /// The same for what is durable.
    durable_at: i64,
    /// The source has answered of late, so its position is known.
    is_source_known: bool,
    /// Every database has started, and no load is owed.
    pub is_settled: bool,
    was_healthy: bool,
}

impl Progress {
    pub(super) fn begin_pass(&mut self, rings: [Occupancy; 3]) {
        self.rings = ["pump", "publisher", "decoder"].into_iter().zip(rings).collect();
        self.source_lost = None;
    }

    pub(super) fn decoded(&mut self, reorder: &mut Reorder, skips: &mut RowSkips) {
        self.delivered = self.delivered.max(reorder.position());
        self.examined = reorder.received;
        self.complete_at = self.complete_at.max(reorder.time);
        self.skips.absorb(&mut reorder.skips);
        self.skips.absorb(skips);
    }

    pub(super) fn handed_over(&mut self, oldest: Option<(Lsn, Xid)>, is_settled: bool) {
        (self.oldest, self.is_settled) = (oldest, is_settled);
    }

    /// `durable_at` is the `complete_at` of the saved checkpoint.
    pub(super) fn saved(&mut self, saved: &Checkpoint, durable_at: i64) {
        (self.checkpoint, self.durable) = (saved.mark.read_from(), saved.resume.delivered);
        self.delivered = self.delivered.max(self.durable);
        self.durable_at = self.durable_at.max(durable_at);
    }

    pub(super) fn watched(&mut self, stream: &StreamPositions, replayed: Lsn, is_streaming: bool) {
        let (silence, source) = (stream.silence.longest(), stream.source.get());
        (self.replayed, self.is_streaming) = (replayed, is_streaming);
        self.is_source_known = silence < USUAL_SILENCE;
        let heard_at = now() - silence.as_micros() as i64;
        if self.delivered >= source {
            self.complete_at = self.complete_at.max(heard_at);
        }
        if self.durable >= source {
            self.durable_at = heard_at;
        }
    }

    /// True once: when no load is owed, and the run is past `backlog`, where an earlier one failed
    /// at the latest.
    pub(super) fn turns_healthy(&mut self, backlog: Lsn) -> bool {
        let is_healthy =
            self.is_streaming && self.is_settled && self.delivered.min(self.replayed) >= backlog;
        is_healthy && !std::mem::replace(&mut self.was_healthy, true)
    }

    /// How old the oldest commit that is not durable in the sink can be.
    pub fn lag_seconds(&self, source: Lsn) -> Option<f64> {
        let is_heard = self.is_streaming && self.is_source_known && self.source_lost.is_none();
        if self.durable >= source && is_heard {
            return Some(0.0);
        }
        (self.durable_at != 0).then(|| now().saturating_sub(self.durable_at).max(0) as f64 / 1e6)
    }

    /// What is wrong with the connection to the source, or with the shadow.
    pub(super) fn ailment(&self, is_shadow_open: bool) -> Option<String> {
        match &self.source_lost {
            Some(error) => Some(format!("the source is lost: {error}")),
            None if is_shadow_open => self.shadow_problem.clone(),
            None if self.is_streaming => Some("the shadow is down".into()),
            None => Some("starting: the shadow is not open yet".into()),
        }
    }
}
