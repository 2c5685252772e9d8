//! How far the load is, for `status`, metrics and a progress bar.

use std::fmt::Display;
use std::sync::Mutex;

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
    pub fn begin(&mut self, blocks: u64) {
        (self.bytes_done, self.bytes, self.obstacle) = (0, blocks * PAGE_BYTES as u64, None);
    }

    pub fn copied(&mut self, table: impl Display, rows: u64, blocks: u32) {
        self.table = Some(table.to_string());
        self.rows += rows;
        self.bytes_done += u64::from(blocks) * PAGE_BYTES as u64;
    }
}

#[derive(Default)]
pub struct LoadProgress {
    state: Mutex<(Load, Option<ProgressBar>)>,
    /// Since a load that has begun last got on.
    pub waits: Waits,
}

impl LoadProgress {
    pub fn get(&self) -> Load {
        self.state.lock().expect("no holder panics").0.clone()
    }

    pub fn stuck(&self) -> Option<String> {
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

    /// The log gets each cause once in a row. A load that keeps starting again shows as stuck.
    pub fn start_again(&self, cause: String) {
        let (load, _) = &mut *self.state.lock().expect("no holder panics");
        if load.obstacle.replace(cause.clone()).is_none_or(|last| last != cause) {
            tracing::warn!("{cause}. The load will start again");
        }
    }

    /// No table is left, and none is being copied.
    pub fn clear(&self) {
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
