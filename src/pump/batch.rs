//! The records of one chunk that decoders want, copied into an arena.

use std::sync::Arc;

use super::{Boundary, Head, Mark, Record};
use crate::runtime::prefetch;
use crate::wal::heap::Pages;
use crate::wal::{Lsn, OriginId, Xid};

const PREFETCH_BYTES: usize = 1024;
const KEPT_ARENA_BYTES: usize = 1 << 20;

/// It owns nothing, so a batch is cleared without being read back from another core.
#[derive(Clone, Copy)]
enum Entry {
    Record {
        head: Head,
        top: Xid,
        origin: OriginId,
        pages: Pages,
        /// The arena has one chunk's records, of which the first may have 1 GiB.
        offset: u32,
        /// WAL has 16 bits for it.
        block_bytes: u16,
        main_bytes: u32,
    },
    Boundary {
        index: usize,
    },
}

const _: () = assert!(size_of::<Entry>() == 64, "an entry fills one cache line");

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
    /// Counts the pumps that its broadcast has had.
    pub pump_number: u64,
    /// In a pump's first batch: where its records start. It follows no earlier batch.
    pub pump_start: Option<Lsn>,
    pub marks: Vec<Mark>,
}

impl Batch {
    #[inline]
    fn resolve<'a>(&'a self, entry: &'a Entry) -> Queued<'a> {
        match *entry {
            Entry::Record { head, top, origin, pages, offset, block_bytes, main_bytes } => {
                let (block, rest) = self.arena[offset as usize..].split_at(block_bytes as usize);
                Queued::Record(Record {
                    head,
                    top,
                    origin,
                    pages,
                    block,
                    main: &rest[..main_bytes as usize],
                })
            }
            Entry::Boundary { index } => Queued::Boundary(&self.boundaries[index]),
        }
    }

    /// The entries from this place on.
    pub fn iter_from(&self, first: usize) -> impl Iterator<Item = Queued<'_>> {
        self.entries[first..].iter().map(|entry| {
            prefetch::for_read::<2, _>(entry, PREFETCH_BYTES);
            if let Entry::Record { offset, .. } = *entry {
                prefetch::for_read::<4, _>(self.arena.as_ptr(), offset as usize + PREFETCH_BYTES);
            }
            self.resolve(entry)
        })
    }

    /// The record at this place.
    #[inline(always)]
    pub fn record(&self, index: usize) -> Record<'_> {
        match self.resolve(&self.entries[index]) {
            Queued::Record(record) => record,
            Queued::Boundary(_) => panic!("entry {index} is a boundary"),
        }
    }

    #[inline(always)]
    pub(super) fn push_record(&mut self, record: &Record<'_>) {
        let Record { head, top, origin, pages, block, main } = *record;
        let offset = self.arena.len();
        prefetch::for_write::<4, _>(self.arena.as_ptr(), offset + PREFETCH_BYTES);
        prefetch::for_write::<2, _>(self.entries.as_ptr_range().end, PREFETCH_BYTES);
        self.arena.extend_from_slice(block);
        self.arena.extend_from_slice(main);
        let (offset, block_bytes, main_bytes) =
            (offset as u32, block.len() as u16, main.len() as u32);
        self.entries.push(Entry::Record {
            head,
            top,
            origin,
            pages,
            offset,
            block_bytes,
            main_bytes,
        });
    }

    pub(super) fn push_boundary(&mut self, boundary: &Arc<Boundary>) {
        self.entries.push(Entry::Boundary { index: self.boundaries.len() });
        self.boundaries.push(Arc::clone(boundary));
    }

    pub(super) fn clear(&mut self) {
        self.pump_start = None;
        self.marks.clear();
        self.entries.clear();
        self.boundaries.clear();
        self.arena.clear();
        self.arena.shrink_to(KEPT_ARENA_BYTES);
    }
}
