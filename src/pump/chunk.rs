//! An arena of WAL bytes: the intake fills it, and the pump filters it in place.

use std::ops::Range;

use crate::runtime::{Consumer, Producer, ring};
use crate::wal::Lsn;
use crate::wal::page::PAGE_BYTES;

/// Small enough to stay in a core's second-level cache while it is walked.
const ARENA_BYTES: usize = 256 << 10;

pub struct Chunk {
    arena: Box<[u8]>,
    filled: usize,
    /// Where the filtered bytes start in WAL.
    pub(super) start: Lsn,
    /// Filtered bytes that come before the arena's: a record that began in earlier chunks.
    pub(super) lead: Vec<u8>,
    pub(super) body: Range<usize>,
}

impl Default for Chunk {
    fn default() -> Self {
        let arena = vec![0; ARENA_BYTES].into();
        Self { arena, filled: 0, start: Lsn::NONE, lead: Vec::new(), body: 0..0 }
    }
}

impl Chunk {
    /// The most WAL that a walsender puts in one message.
    pub const MESSAGE_BYTES: usize = 16 * PAGE_BYTES;

    /// Enough for a ring between threads.
    pub const PER_RING: usize = 32;

    pub fn ring(chunks: usize) -> (Producer<Self>, Consumer<Self>) {
        ring((0..chunks).map(|_| Self::default()))
    }

    /// Empties the chunk, and frees the room that a huge record took.
    pub fn clear(&mut self) {
        (self.filled, self.body) = (0, 0..0);
        self.lead.clear();
        if self.lead.capacity() > ARENA_BYTES {
            self.lead = Vec::new();
        }
    }

    /// The room left for input. Follow a write to it with [`Chunk::advance`].
    pub fn spare(&mut self) -> &mut [u8] {
        &mut self.arena[self.filled..]
    }

    pub fn advance(&mut self, bytes: usize) {
        self.filled += bytes;
    }

    /// Keeps no more than the first `bytes` of the input.
    pub fn truncate(&mut self, bytes: usize) {
        self.filled = self.filled.min(bytes);
    }

    /// Copies in as much from the front of `bytes` as fits, and returns the rest.
    pub fn push<'a>(&mut self, bytes: &'a [u8]) -> &'a [u8] {
        let (taken, rest) = bytes.split_at(bytes.len().min(self.spare().len()));
        self.spare()[..taken.len()].copy_from_slice(taken);
        self.advance(taken.len());
        rest
    }

    pub fn input(&self) -> &[u8] {
        &self.arena[..self.filled]
    }

    pub(super) fn input_mut(&mut self) -> &mut [u8] {
        &mut self.arena[..self.filled]
    }

    /// The filtered WAL, as two consecutive runs that each end between records.
    pub fn filtered(&self) -> [(Lsn, &[u8]); 2] {
        [(self.start, &self.lead), (self.start + self.lead.len(), &self.arena[self.body.clone()])]
    }

    pub fn filtered_end(&self) -> Lsn {
        self.start + self.lead.len() + self.body.len()
    }
}
