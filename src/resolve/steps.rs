//! A transaction's catalog changes, by where they take effect among its rows.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::catalog::Change;
use crate::wal::{Locator, Lsn};

/// The catalog changes of one command.
#[derive(Clone)]
pub(super) struct CatalogStep {
    pub at: Lsn,
    pub changes: Vec<Change>,
}

impl CatalogStep {
    /// A command boundary's place is one past the end of the record before its row.
    pub fn is_before(&self, row: Lsn) -> bool {
        self.at <= row + 1
    }
}

#[derive(Default)]
pub(super) struct CatalogSteps {
    pub queue: VecDeque<CatalogStep>,
    /// What takes effect at the commit.
    pub last: Vec<Change>,
    /// Behind the fence: files whose rows before this position are a rewrite's.
    pub rewritten_until: HashMap<Locator, Lsn>,
    /// Behind the fence, which has shown that such files belong to no followed table.
    pub skips_unknown_files: bool,
}

impl CatalogSteps {
    pub fn changes(&self) -> impl Iterator<Item = &Change> + Clone {
        self.queue.iter().flat_map(|step| &step.changes).chain(&self.last)
    }
}
