//! Where the stages of a run are, as they last said.

use super::state::Checkpoint;
use crate::pgwire::replication::now;
use crate::reorder::Reorder;
use crate::runtime::Occupancy;
use crate::telemetry::RowSkips;
use crate::wal::{Lsn, Xid};

#[derive(Default)]
pub struct Progress {
    pub replayed: Lsn,
    /// The descriptor log has every schema change before this.
    pub captured: Lsn,
    /// Commits before this have been given to the sink, which may not have made them durable.
    pub delivered: Lsn,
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
    complete_at: i64,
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

    pub(super) fn watched(
        &mut self,
        source: Lsn,
        replayed: Lsn,
        saved: &Checkpoint,
        is_streaming: bool,
    ) {
        (self.replayed, self.checkpoint, self.is_streaming) =
            (replayed, saved.mark.read_from(), is_streaming);
        self.delivered = self.delivered.max(saved.resume.delivered);
        if self.delivered >= source {
            self.complete_at = now();
        }
    }

    /// True once: when no load is owed, and the run is past `backlog`, where an earlier one failed
    /// at the latest.
    pub(super) fn turns_healthy(&mut self, backlog: Lsn) -> bool {
        let is_healthy =
            self.is_streaming && self.is_settled && self.delivered.min(self.replayed) >= backlog;
        is_healthy && !std::mem::replace(&mut self.was_healthy, true)
    }

    /// How old the oldest commit that is not delivered can be.
    pub fn lag_seconds(&self, source: Lsn) -> Option<f64> {
        if self.delivered >= source && self.is_streaming && self.source_lost.is_none() {
            return Some(0.0);
        }
        (self.complete_at != 0).then(|| now().saturating_sub(self.complete_at).max(0) as f64 / 1e6)
    }

    /// What keeps the run from being healthy.
    pub fn ailment(&self, is_shadow_open: bool) -> Option<String> {
        match &self.source_lost {
            Some(error) => Some(format!("the source is lost: {error}")),
            None if is_shadow_open => self.shadow_problem.clone(),
            None if self.is_streaming => Some("the shadow is down".into()),
            None => Some("starting: the shadow is not open yet".into()),
        }
    }
}
