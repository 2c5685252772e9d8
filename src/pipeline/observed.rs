//! What the stages have done so far, for progress, reports and metrics.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard};

use super::progress::Progress;
use crate::pump::SkipLedger;
use crate::runtime::StageTimes;
use crate::source::stream::StreamPositions;
use crate::telemetry::{Durations, LoadProgress, PumpStats, Waits};

#[derive(Default)]
pub struct Observed {
    pump: Mutex<PumpStats>,
    skips: Mutex<Option<SkipLedger>>,
    progress: Mutex<Progress>,
    pub stream: StreamPositions,
    pub load: Arc<LoadProgress>,
    pub sink: Waits,
    pub stages: StageTimes,
    pub rows: AtomicU64,
    pub holds: Durations,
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

    /// All that keeps the run from being healthy.
    pub fn problems(&self, is_shadow_open: bool) -> Vec<String> {
        let ailment = self.progress().ailment(is_shadow_open);
        let problems = [ailment, self.silent_source(), self.sink_problem(), self.load.stuck()];
        problems.into_iter().flatten().collect()
    }

    pub fn silent_source(&self) -> Option<String> {
        self.stream.silence.stuck("the source has been silent")
    }

    pub fn sink_problem(&self) -> Option<String> {
        let failure = self.sink.failure().map(|cause| format!("the sink is down: {cause}"));
        failure.or_else(|| self.sink.stuck("the sink has not taken what it was given"))
    }

    /// `None` without skip attribution, and while a pump has it.
    pub fn skips(&self) -> MutexGuard<'_, Option<SkipLedger>> {
        self.skips.lock().expect("no stage has panicked")
    }
}
