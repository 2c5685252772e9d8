//! Lines on their way to the target, with gaps where foreign values will go.

use std::sync::Arc;

use crate::decode::escape::push_string;
use crate::decode::{BadValue, ForeignBatch, ForeignPrinter, Stamp, Table, recycle};
use crate::error::Result;

const FULL_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Block {
    pub bytes: Vec<u8>,
    pub marks: Marks,
}

/// Places in a block's bytes.
#[derive(Default)]
pub(super) struct Marks {
    /// The end of the last whole transaction.
    committed: usize,
    /// One for each value in `foreign`.
    gaps: Vec<Gap>,
    foreign: ForeignBatch,
}

struct Gap {
    at: usize,
    /// What was committed when the gap was left, so the start of its transaction.
    committed: usize,
}

impl Marks {
    pub fn leave_gap(
        &mut self,
        at: usize,
        table: &Arc<Table>,
        column: usize,
        stamp: Option<Stamp>,
        datum: &[u8],
    ) -> Result<(), BadValue> {
        self.foreign.push(table, column, stamp, datum)?;
        self.gaps.push(Gap { at, committed: self.committed });
        Ok(())
    }
}

impl Block {
    #[inline]
    pub fn is_full(&self) -> bool {
        self.bytes.len() + self.marks.foreign.size_bytes() >= FULL_BYTES
    }

    #[inline]
    pub fn commit(&mut self) {
        self.marks.committed = self.bytes.len();
    }

    pub fn committed_bytes(&self) -> usize {
        self.marks.committed
    }

    /// Forgets the lines from `length` on.
    pub fn truncate(&mut self, length: usize) {
        self.bytes.truncate(length);
        self.marks.gaps.truncate(self.marks.gaps.partition_point(|gap| gap.at < length));
        self.marks.foreign.truncate(self.marks.gaps.len());
    }

    /// After an error, only the transactions before the one that failed are left.
    pub fn fill_gaps(&mut self, printer: &mut dyn ForeignPrinter) -> Result<()> {
        if self.marks.gaps.is_empty() {
            return Ok(());
        }
        let mut filled = Vec::with_capacity(self.bytes.len() + self.marks.foreign.size_bytes());
        // For each gap that is filled, how many bytes it and the earlier ones have added.
        let mut growth = Vec::with_capacity(self.marks.gaps.len());
        let mut copied = 0;
        let printed = self.marks.foreign.print(printer, |text| {
            let at = self.marks.gaps[growth.len()].at;
            filled.extend_from_slice(&self.bytes[copied..at]);
            push_string(text, &mut filled);
            growth.push(filled.len() - at);
            copied = at;
        });
        filled.extend_from_slice(&self.bytes[copied..]);
        let failed = self.marks.gaps.get(growth.len());
        let committed = failed.map_or(self.marks.committed, |gap| gap.committed);
        let gaps_before = self.marks.gaps.partition_point(|gap| gap.at < committed);
        self.marks.committed = committed + growth[..gaps_before].last().unwrap_or(&0);
        self.bytes = filled;
        self.marks.gaps.clear();
        printed.inspect_err(|_| self.bytes.truncate(self.marks.committed))
    }

    /// Drops the first `length` bytes, which have no gaps and include all that is committed.
    pub fn consume(&mut self, length: usize) {
        self.bytes.drain(..length);
        self.marks.committed = 0;
        if self.bytes.is_empty() {
            recycle(&mut self.bytes);
        }
    }
}
