//! A WAL position that one stage advances and others read.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::wal::Lsn;

#[derive(Default)]
pub struct Position(AtomicU64);

impl Position {
    pub fn get(&self) -> Lsn {
        Lsn(self.0.load(Ordering::Acquire))
    }

    /// Never moves back.
    pub fn advance(&self, to: Lsn) {
        self.0.fetch_max(to.0, Ordering::Release);
    }
}
