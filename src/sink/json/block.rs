//! Lines on their way to the target, with gaps where foreign values will go.

use std::sync::Arc;

use super::value;
use crate::decode::{BadValue, ForeignBatch, ForeignPrinter, Stamp, Table, recycle};
use crate::error::Result;

const FULL_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Block {
    pub bytes: Vec<u8>,
    /// The end of the last whole transaction in `bytes`.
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

impl Block {
    #[inline]
    pub fn is_full(&self) -> bool {
        self.bytes.len() + self.foreign.size_bytes() >= FULL_BYTES
    }

    #[inline]
    pub fn commit(&mut self) {
        self.committed = self.bytes.len();
    }

    pub fn committed_bytes(&self) -> usize {
        self.committed
    }

    pub fn leave_gap(
        &mut self,
        table: &Arc<Table>,
        column: usize,
        stamp: Option<Stamp>,
        datum: &[u8],
    ) -> Result<(), BadValue> {
        self.foreign.push(table, column, stamp, datum)?;
        self.gaps.push(Gap { at: self.bytes.len(), committed: self.committed });
        Ok(())
    }

    /// Forgets the lines from `length` on.
    pub fn truncate(&mut self, length: usize) {
        self.bytes.truncate(length);
        self.gaps.truncate(self.gaps.partition_point(|gap| gap.at < length));
        self.foreign.truncate(self.gaps.len());
    }

    /// After an error, only the transactions before the one that failed are left.
    pub fn fill_gaps(&mut self, printer: &mut dyn ForeignPrinter) -> Result<()> {
        if self.gaps.is_empty() {
            return Ok(());
        }
        let mut filled = Vec::with_capacity(self.bytes.len() + self.foreign.size_bytes());
        // For each gap that is filled, how many bytes it and the earlier ones have added.
        let mut growth = Vec::with_capacity(self.gaps.len());
        let mut copied = 0;
        let printed = self.foreign.print(printer, |text| {
            let at = self.gaps[growth.len()].at;
            filled.extend_from_slice(&self.bytes[copied..at]);
            value::string(text, &mut filled);
            growth.push(filled.len() - at);
            copied = at;
        });
        filled.extend_from_slice(&self.bytes[copied..]);
        let failed = self.gaps.get(growth.len());
        let committed = failed.map_or(self.committed, |gap| gap.committed);
        let gaps_before = self.gaps.partition_point(|gap| gap.at < committed);
        self.committed = committed + growth[..gaps_before].last().unwrap_or(&0);
        self.bytes = filled;
        self.gaps.clear();
        printed.inspect_err(|_| self.bytes.truncate(self.committed))
    }

    /// Drops the first `length` bytes, which have no gaps and include all that is committed.
    pub fn consume(&mut self, length: usize) {
        self.bytes.drain(..length);
        self.committed = 0;
        if self.bytes.is_empty() {
            recycle(&mut self.bytes);
        }
    }
}
