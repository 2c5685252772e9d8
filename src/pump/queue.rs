//! The queueing sink: copies what an inner sink wants into an arena, for another thread.

use std::sync::Arc;

use super::{Boundary, Head, Record, RecordSink, Walked};
use crate::error::{Error, Result};
use crate::runtime::{Consumer, Producer, prefetch, ring};
use crate::wal::{Kind, Lsn, Xid};

const BATCHES: usize = 32;
const PREFETCH_BYTES: usize = 1024;
const KEPT_ARENA_BYTES: usize = 1 << 20;

/// It owns nothing, so a batch is cleared without being read back from another core.
#[derive(Clone, Copy)]
enum Entry {
    Record { head: Head, top: Xid, offset: usize, block_bytes: u32, main_bytes: u32 },
    Boundary { index: usize },
}

pub enum Queued<'a> {
    Record(Record<'a>),
    Boundary(&'a Arc<Boundary>),
}

/// What one chunk held for the inner sink.
#[derive(Default)]
pub struct Batch {
    entries: Vec<Entry>,
    arena: Vec<u8>,
    boundaries: Vec<Arc<Boundary>>,
    /// Every record before this is in this batch or an earlier one.
    pub walked: Lsn,
    /// Past `walked` if WAL so far ends inside a record.
    pub received: Lsn,
}

impl Batch {
    #[inline]
    fn resolve<'a>(&'a self, entry: &'a Entry) -> Queued<'a> {
        match *entry {
            Entry::Record { head, top, offset, block_bytes, main_bytes } => {
                let (block, rest) = self.arena[offset..].split_at(block_bytes as usize);
                Queued::Record(Record { head, top, block, main: &rest[..main_bytes as usize] })
            }
            Entry::Boundary { index } => Queued::Boundary(&self.boundaries[index]),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Queued<'_>> {
        self.entries.iter().map(|entry| {
            prefetch::for_read::<2, _>(entry, PREFETCH_BYTES);
            if let Entry::Record { offset, .. } = entry {
                prefetch::for_read::<4, _>(self.arena.as_ptr(), offset + PREFETCH_BYTES);
            }
            self.resolve(entry)
        })
    }

    /// The record that [`Batch::iter`] gave at this place.
    #[inline(always)]
    pub fn record(&self, index: usize) -> Record<'_> {
        match self.resolve(&self.entries[index]) {
            Queued::Record(record) => record,
            Queued::Boundary(_) => panic!("entry {index} is a boundary"),
        }
    }

    fn clear(&mut self) {
        self.entries.clear();
        self.boundaries.clear();
        self.arena.clear();
        self.arena.shrink_to(KEPT_ARENA_BYTES);
    }
}

pub struct Queue {
    ring: Producer<Batch>,
    /// It grows to hold a whole chunk's records, so that the pump waits only between chunks.
    batch: Batch,
    wanted: Box<[bool; Kind::COUNT]>,
    header_only: bool,
}

impl Queue {
    pub fn new(inner: &impl RecordSink) -> (Self, Consumer<Batch>) {
        let mut wanted = Box::new([false; Kind::COUNT]);
        Kind::all().for_each(|kind| wanted[kind.index()] = inner.wants(kind));
        let (ring, batches) = ring((0..BATCHES).map(|_| Batch::default()));
        (Self { ring, batch: Batch::default(), wanted, header_only: inner.header_only() }, batches)
    }
}

impl RecordSink for Queue {
    #[inline(always)]
    fn wants(&self, kind: Kind) -> bool {
        self.wanted[kind.index()]
    }

    fn header_only(&self) -> bool {
        self.header_only
    }

    #[inline(always)]
    fn record(&mut self, record: &Record<'_>) {
        let Record { head, top, block, main } = *record;
        let offset = self.batch.arena.len();
        prefetch::for_write::<4, _>(self.batch.arena.as_ptr(), offset + PREFETCH_BYTES);
        prefetch::for_write::<2, _>(self.batch.entries.as_ptr_range().end, PREFETCH_BYTES);
        self.batch.arena.extend_from_slice(block);
        self.batch.arena.extend_from_slice(main);
        let (block_bytes, main_bytes) = (block.len() as u32, main.len() as u32);
        self.batch.entries.push(Entry::Record { head, top, offset, block_bytes, main_bytes });
    }

    fn boundary(&mut self, boundary: &Arc<Boundary>) {
        self.batch.entries.push(Entry::Boundary { index: self.batch.boundaries.len() });
        self.batch.boundaries.push(Arc::clone(boundary));
    }

    fn flush(&mut self, walked: &Walked<'_>) -> Result<()> {
        let gone = || Error::retry("the decoder has stopped");
        (self.batch.walked, self.batch.received) = (walked.end, walked.received);
        let full = std::mem::replace(&mut self.batch, self.ring.take().ok_or_else(gone)?);
        self.batch.clear();
        self.ring.send(full).then_some(()).ok_or_else(gone)
    }
}
