//! What the stages have done so far, for progress, reports and metrics.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use super::progress::Progress;
use crate::pgwire::replication::now;
use crate::pump::SkipLedger;
use crate::runtime::StageTimes;
use crate::source::stream::StreamPositions;
use crate::telemetry::{Durations, PumpStats, RowSkips, SinkProgress};
use crate::wal::Lsn;

/// The source is asked for its position once a second.
const USUAL_SILENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Observed {
    pump: Mutex<PumpStats>,
    skips: Mutex<Option<SkipLedger>>,
    progress: Mutex<Progress>,
    /// Each with whether it is still in use. The others count in totals, which must never fall.
    sinks: Mutex<Vec<(Arc<SinkProgress>, bool)>>,
    pub stream: StreamPositions,
    pub stages: StageTimes,
    pub holds: Durations,
}

/// Of all sinks together.
#[derive(Default)]
pub struct Totals {
    pub rows: u64,
    pub skips: RowSkips,
    pub loaded_rows: u64,
    pub loaded_tables: usize,
}

impl Observed {
    pub fn new(skip_attribution: bool) -> Self {
        Self { skips: Mutex::new(skip_attribution.then(SkipLedger::default)), ..Self::default() }
    }

    /// The pump takes this lock once per chunk, so hold it briefly.
    pub fn pump(&self) -> MutexGuard<'_, PumpStats> {
        self.pump.lock().expect("no stage has panicked")
    }

    pub fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().expect("no stage has panicked")
    }

    /// `None` without skip attribution, and while a pump has it.
    pub fn skips(&self) -> MutexGuard<'_, Option<SkipLedger>> {
        self.skips.lock().expect("no stage has panicked")
    }

    fn all_sinks(&self) -> MutexGuard<'_, Vec<(Arc<SinkProgress>, bool)>> {
        self.sinks.lock().expect("no stage has panicked")
    }

    /// Those that are in use.
    pub fn sinks(&self) -> Vec<Arc<SinkProgress>> {
        self.all_sinks().iter().filter(|(_, is_used)| *is_used).map(|(it, _)| it.clone()).collect()
    }

    /// The sink in use that has this name. It is added if there is none.
    pub fn sink(&self, name: &str) -> Arc<SinkProgress> {
        self.sinks().into_iter().find(|sink| sink.name == name).unwrap_or_else(|| {
            let sink = Arc::new(SinkProgress::named(name.into()));
            self.all_sinks().push((Arc::clone(&sink), true));
            sink
        })
    }

    pub fn retire_sinks_except(&self, names: &[String]) {
        self.all_sinks()
            .iter_mut()
            .for_each(|(sink, is_used)| *is_used &= names.contains(&sink.name));
    }

    pub fn totals(&self) -> Totals {
        let mut totals = Totals::default();
        for (sink, _) in self.all_sinks().iter() {
            let (load, positions) = (sink.load.get(), sink.positions());
            totals.rows += positions.rows;
            totals.skips.absorb(&mut positions.skips.clone());
            totals.loaded_rows += load.rows;
            totals.loaded_tables += load.tables_done;
        }
        totals
    }

    /// How old the oldest commit that is not durable in the sink can be.
    pub fn lag_seconds(&self, sink: &SinkProgress, source: Lsn) -> Option<f64> {
        let is_connected =
            matches!(*self.progress(), Progress { is_streaming: true, source_lost: None, .. });
        let (is_heard, sink) =
            (is_connected && self.stream.silence.longest() < USUAL_SILENCE, sink.positions());
        if sink.durable >= source && is_heard {
            return Some(0.0);
        }
        (sink.durable_at != 0).then(|| now().saturating_sub(sink.durable_at).max(0) as f64 / 1e6)
    }

    /// That of the slowest sink. It is unknown if any sink's is.
    pub fn longest_lag_seconds(&self, source: Lsn) -> Option<f64> {
        let lags = self.sinks().into_iter().map(|sink| self.lag_seconds(&sink, source));
        lags.reduce(|longest, lag| Some(longest?.max(lag?))).flatten()
    }

    /// A sink that has all the WAL which the source last spoke of was complete at that time.
    pub fn note_source_time(&self) {
        let (silence, source) = (self.stream.silence.longest(), self.stream.source.get());
        if self.progress().source_lost.is_some() {
            return;
        }
        let heard_at = now() - silence.as_micros() as i64;
        for sink in self.sinks() {
            let mut positions = sink.positions();
            if positions.delivered >= source {
                positions.complete_at = positions.complete_at.max(heard_at);
            }
            if positions.durable >= source {
                positions.durable_at = heard_at;
            }
        }
    }
}
