//! The log, counters, histograms and open waits. Stages write them; reports and metrics read them.

mod durations;
mod load_progress;
pub mod log;
mod pump_stats;
mod row_skips;
mod sink_progress;
mod table_counts;
mod waits;

pub use durations::Durations;
pub use load_progress::{Load, LoadProgress};
pub use pump_stats::{Counters, PumpStats};
pub use row_skips::{RowSkip, RowSkips};
pub use sink_progress::{SinkPositions, SinkProgress, Suspension};
pub use table_counts::{ColumnCounts, MOST_NAMED_TABLES, RowCounts, TableCounts};
pub use waits::{STUCK_AFTER, Wait, Waits};
