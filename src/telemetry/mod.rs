//! Counters and histograms. Stages write them; reports and metrics read them.

mod pump_stats;

pub use pump_stats::{Counters, PumpStats};
