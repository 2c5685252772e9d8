//! How far the load is, for `status`, metrics and a progress bar.

use std::fmt::Display;
use std::sync::{Mutex, MutexGuard};

use indicatif::{HumanCount, ProgressBar};
use serde::{Deserialize, Serialize};

use super::{Waits, log};
use crate::wal::page::PAGE_BYTES;

/// Counts are since this process started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Load {
    pub tables_done: usize,
    pub tables_left: usize,
    pub rows: u64,
    /// The table that rows last came from, while a group is being copied.
    pub table: Option<String>,
    /// Of the group that is being copied.
    pub bytes_done: u64,
    pub bytes: u64,
    /// What the load is waiting for, or why it has to start again.
    pub obstacle: Option<String>,
}

impl Load {
    pub fn copied(&mut self, table: impl Display, rows: u64, blocks: u32) {
        self.table = Some(table.to_string());
        self.rows += rows;
        self.bytes_done += u64::from(blocks) * PAGE_BYTES as u64;
    }
}

/// The copies that have begun since one last ended well.
#[derive(Default)]
struct Attempts {
    is_copying: bool,
    cut_short: u32,
    last_cause: String,
}

#[derive(Default)]
pub struct LoadProgress {
    state: Mutex<(Load, Option<ProgressBar>)>,
    attempts: Mutex<Attempts>,
    /// Since a load that has begun last got on.
    pub waits: Waits,
}

impl LoadProgress {
    pub fn get(&self) -> Load {
        self.state.lock().expect("no holder panics").0.clone()
    }

    fn attempts(&self) -> MutexGuard<'_, Attempts> {
        self.attempts.lock().expect("no holder panics")
    }

    /// A group's rows are about to be copied.
    pub fn begin(&self, blocks: u64) {
        self.attempts().is_copying = true;
        self.update(|load| {
            (load.bytes_done, load.bytes, load.obstacle) = (0, blocks * PAGE_BYTES as u64, None)
        });
    }

    pub fn stuck(&self) -> Option<String> {
        // Each attempt may be copying rows at full speed, and yet none ends.
        if let Attempts { cut_short: times @ 2.., last_cause, .. } = &*self.attempts() {
            return Some(format!("a load has been cut short {times} times in a row: {last_cause}"));
        }
        let stuck = self.waits.stuck("a load has made no progress")?;
        Some(self.get().obstacle.map_or(stuck.clone(), |obstacle| format!("{stuck}: {obstacle}")))
    }

    pub fn update(&self, change: impl FnOnce(&mut Load)) {
        let (load, bar) = &mut *self.state.lock().expect("no holder panics");
        change(load);
        if let Some(table) = &load.table {
            let bar = bar
                .get_or_insert_with(|| log::progress_bar("{msg} {wide_bar} {bytes}/{total_bytes}"));
            bar.set_length(load.bytes);
            bar.set_position(load.bytes_done);
            bar.set_message(format!("loading {table} (tables left: {})", load.tables_left));
        }
    }

    /// Counts the attempt as lost, if it had begun to copy.
    pub fn cut_short(&self, cause: &str) {
        let mut attempts = self.attempts();
        if std::mem::take(&mut attempts.is_copying) {
            (attempts.cut_short, attempts.last_cause) = (attempts.cut_short + 1, cause.into());
        }
    }

    /// The log gets each cause once in a row. A load that keeps starting again shows as stuck.
    pub fn start_again(&self, cause: String) {
        self.cut_short(&cause);
        let (load, _) = &mut *self.state.lock().expect("no holder panics");
        if load.obstacle.replace(cause.clone()).is_none_or(|last| last != cause) {
            tracing::warn!("{cause}. The load will start again");
        }
    }

    /// No table is left, and none is being copied.
    pub fn clear(&self) {
        *self.attempts() = Attempts::default();
        let (load, bar) = &mut *self.state.lock().expect("no holder panics");
        (load.tables_left, load.table, load.obstacle) = (0, None, None);
        bar.take().inspect(|bar| bar.finish_and_clear());
    }

    /// Ends a group of `tables`.
    pub fn finish(&self, tables: usize, left: usize) {
        self.clear();
        let (load, _) = &mut *self.state.lock().expect("no holder panics");
        (load.tables_done, load.tables_left) = (load.tables_done + tables, left);
        if left == 0 {
            tracing::info!(
                "load done: tables {}, rows {}",
                load.tables_done,
                HumanCount(load.rows)
            );
        }
    }
}
