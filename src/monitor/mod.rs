//! What a run says of itself: status, health, metrics, and the log of outages.

pub mod metrics;
mod observed;
mod outages;
mod progress;
pub mod status;
mod troubles;

pub use observed::Observed;
pub use outages::OutageLog;
pub use troubles::sink_trouble;
