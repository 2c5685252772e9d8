//! Counters and histograms. Stages write them; reports and metrics read them.

mod durations;
mod pump_stats;

pub use durations::Durations;
pub use pump_stats::{Counters, PumpStats};
