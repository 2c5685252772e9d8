//! The times of something rare enough to time always.

use std::sync::Mutex;
use std::time::Duration;

use hdrhistogram::Histogram;

pub struct Durations(Mutex<Histogram<u64>>);

impl Default for Durations {
    fn default() -> Self {
        Self(Mutex::new(Histogram::new(2).expect("a valid precision")))
    }
}

impl Durations {
    pub fn record(&self, duration: Duration) {
        _ = self.0.lock().expect("no holder panics").record(duration.as_micros() as u64);
    }

    /// In microseconds.
    pub fn histogram(&self) -> Histogram<u64> {
        self.0.lock().expect("no holder panics").clone()
    }
}
