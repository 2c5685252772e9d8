//! How far one sink is, and what it is waiting for.

use std::sync::{Mutex, MutexGuard};

use serde::{Deserialize, Serialize};

use super::load_progress::LoadProgress;
use super::row_skips::RowSkips;
use super::table_counts::{ColumnCounts, TableCounts};
use super::waits::Waits;
use crate::wal::{Lsn, Xid};

#[derive(Default)]
pub struct SinkProgress {
    /// As `--sink` takes it, without a password.
    pub name: String,
    pub waits: Waits,
    pub load: LoadProgress,
    pub tables: TableCounts,
    /// Values that their column in the sink does not hold exactly.
    pub inexact: ColumnCounts,
    positions: Mutex<SinkPositions>,
}

#[derive(Default)]
pub struct SinkPositions {
    /// Commits before this have been given to the sink, which may not have made them durable.
    pub delivered: Lsn,
    /// Commits before this are durable in the sink.
    pub durable: Lsn,
    /// No record ends after `delivered` and by this, which may lie inside the next one.
    pub examined: Lsn,
    /// The open transaction that needs the oldest WAL.
    pub oldest: Option<(Lsn, Xid)>,
    /// All that committed before this time is delivered. Zero until one is known.
    pub complete_at: i64,
    /// The same for what is durable.
    pub durable_at: i64,
    /// Every database has started, and no load is owed that may yet succeed.
    pub is_settled: bool,
    /// It has fallen behind the other sinks, and reads WAL by itself.
    pub is_catching_up: bool,
    /// Why it cannot do that now.
    pub catch_up_failure: Option<String>,
    pub suspended: Vec<Suspension>,
    pub rows: u64,
    pub skips: RowSkips,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Suspension {
    pub database: String,
    pub table: String,
    pub error: String,
}

impl SinkProgress {
    pub fn named(name: String) -> Self {
        Self { name, ..Self::default() }
    }

    pub fn positions(&self) -> MutexGuard<'_, SinkPositions> {
        self.positions.lock().expect("no holder panics")
    }
}

impl std::fmt::Display for Suspension {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} in database {} is suspended: {}", self.table, self.database, self.error)
    }
}
