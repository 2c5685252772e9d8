//! How long each stage worked, and how long it waited on its rings.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use nix::time::ClockId;
use serde::Serialize;

thread_local! {
    static BLOCKED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

pub fn thread_cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().expect("every thread has a CPU clock").into()
}

/// Counts the time of a wait for a neighbouring stage.
pub fn blocked<T>(wait: impl FnOnce() -> T) -> T {
    let (started, result) = (Instant::now(), wait());
    BLOCKED.set(BLOCKED.get() + started.elapsed());
    result
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct StageTime {
    /// Includes waits for whatever lies outside: the source, the shadow, the sink.
    pub busy_seconds: f64,
    pub blocked_seconds: f64,
    pub cpu_seconds: f64,
}

#[derive(Default)]
pub struct StageTimes(Mutex<BTreeMap<&'static str, StageTime>>);

impl StageTimes {
    /// `work` must be all that its thread does.
    pub fn count<T>(&self, stage: &'static str, work: impl FnOnce() -> T) -> T {
        let (started, result) = (Instant::now(), work());
        let mut stages = self.0.lock().expect("no holder panics");
        let time = stages.entry(stage).or_default();
        time.busy_seconds += started.elapsed().saturating_sub(BLOCKED.get()).as_secs_f64();
        time.blocked_seconds += BLOCKED.get().as_secs_f64();
        time.cpu_seconds += thread_cpu_time().as_secs_f64();
        result
    }

    /// Of the stages that have ended.
    pub fn get(&self) -> BTreeMap<&'static str, StageTime> {
        self.0.lock().expect("no holder panics").clone()
    }
}
