//! One transaction's row records, in order: on disk, then in memory, then still in the batch.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::Partial;
use crate::error::{Context, Result};
use crate::pump::{Batch, Boundary, BoundaryKind, Record};
use crate::savepoint;
use crate::wal::frame::Span;
use crate::wal::heap::Pages;
use crate::wal::xact::Outcome;
use crate::wal::{Kind, Locator, Lsn, Oid, OriginId, Xid};

/// A recycled transaction keeps no more buffer than this.
const KEPT_BYTES: usize = 32 << 10;
const READ_BYTES: usize = 256 << 10;

/// It changes rows, or is a transactional message.
#[derive(Clone, Copy)]
pub struct RowRecord<'a> {
    pub lsn: Lsn,
    pub end: Lsn,
    pub kind: Kind,
    pub locator: Locator,
    pub pages: Pages,
    pub block: &'a [u8],
    pub main: &'a [u8],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, packed)]
struct Stored {
    lsn: Lsn,
    wal_bytes: u32,
    locator: Locator,
    pages: Pages,
    block_bytes: u32,
    main_bytes: u32,
    kind: Kind,
}

impl Stored {
    fn payload_bytes(&self) -> usize {
        self.block_bytes as usize + self.main_bytes as usize
    }

    fn with<'a>(&self, payload: &'a [u8]) -> RowRecord<'a> {
        let (block, main) = payload.split_at(self.block_bytes as usize);
        let (lsn, end) = (self.lsn, self.lsn + self.wal_bytes as usize);
        RowRecord {
            lsn,
            end,
            kind: self.kind,
            locator: self.locator,
            pages: self.pages,
            block,
            main,
        }
    }
}

#[derive(Default)]
pub struct Transaction {
    pub(super) first: Lsn,
    /// Unnamed, so that it goes with the process however that ends.
    file: Option<File>,
    file_bytes: usize,
    memory: Vec<u8>,
    /// Places in the current batch.
    pub(super) waiting: Vec<usize>,
    /// Where each subtransaction's records begin, in bytes.
    savepoints: Vec<(Xid, usize)>,
    /// Its command boundaries outside aborted subtransactions, then its commit boundary.
    pub boundaries: Vec<Arc<Boundary>>,
    /// New files that were filled with page images.
    pub copied_files: BTreeSet<Oid>,
    /// Each origin that its records have, with the first of them. Empty if all are local.
    pub origins: Vec<(Lsn, OriginId)>,
}

impl Transaction {
    pub(super) fn begin(self, first: Lsn) -> Self {
        Self { first, ..self }
    }

    pub(super) fn recycle(self) -> Self {
        let Self { mut memory, mut waiting, mut origins, .. } = self;
        memory.clear();
        memory.shrink_to(KEPT_BYTES);
        waiting.clear();
        origins.clear();
        Self { memory, waiting, origins, ..Self::default() }
    }

    pub fn is_spilled(&self) -> bool {
        self.file.is_some()
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.memory.len()
    }

    /// Returns the memory that it took.
    #[inline]
    pub(super) fn keep(&mut self, record: &Record<'_>) -> usize {
        let (head, before) = (&record.head, self.memory.len());
        let newest = self.savepoints.last().map_or(record.top, |&(xid, _)| xid);
        if newest.precedes(head.xid) {
            self.savepoints.push((head.xid, self.file_bytes + before));
        }
        let stored = Stored {
            lsn: head.span.start,
            wal_bytes: (head.span.end - head.span.start) as u32,
            locator: head.locator,
            pages: record.pages,
            block_bytes: record.block.len() as u32,
            main_bytes: record.main.len() as u32,
            kind: head.kind,
        };
        for part in [stored.as_bytes(), record.block, record.main] {
            self.memory.extend_from_slice(part);
        }
        self.memory.len() - before
    }

    /// An id that was noted before `origins_changed_at` may be another origin's by now.
    pub(super) fn note_origin(&mut self, record: &Record<'_>, origins_changed_at: Lsn) {
        let is_same = |&(from, id): &(Lsn, _)| id == record.origin && from >= origins_changed_at;
        if !self.origins.last().is_some_and(is_same) {
            self.origins.push((record.head.span.start, record.origin));
        }
    }

    pub(super) fn note(&mut self, boundary: &Arc<Boundary>) {
        self.copied_files.extend(&boundary.copied_files);
        let aborted = match boundary.kind {
            BoundaryKind::Abort { xid } => xid,
            // Only a hold needs the writers, and each boundary lists those of all before it.
            BoundaryKind::Command { xid, rewrote_catalog, .. } => {
                let kind = BoundaryKind::Command { xid, writers: Vec::new(), rewrote_catalog };
                let changes = boundary.changes.clone();
                let copied_files = Default::default();
                let kept = Boundary { kind, changes, copied_files, ..**boundary };
                return self.boundaries.push(Arc::new(kept));
            }
            _ => return self.boundaries.push(Arc::clone(boundary)),
        };
        savepoint::roll_back(&mut self.boundaries, aborted, |boundary| match boundary.kind {
            BoundaryKind::Command { xid, .. } => xid,
            _ => boundary.top,
        });
    }

    /// Drops the records of `xid` and its subtransactions. Returns the memory that they took.
    pub(super) fn roll_back(&mut self, xid: Xid) -> usize {
        let before = self.memory.len();
        if let Some((_, offset)) = savepoint::roll_back(&mut self.savepoints, xid, |it| it.0).next()
        {
            self.memory.truncate(offset.saturating_sub(self.file_bytes));
            self.file_bytes = self.file_bytes.min(offset);
        }
        // The budget counts only what is held, so the rest must not stay allocated.
        if self.memory.capacity() > KEPT_BYTES.max(4 * self.memory.len()) {
            self.memory.shrink_to(KEPT_BYTES);
        }
        before - self.memory.len()
    }

    /// Returns the memory that it freed.
    pub(super) fn spill(&mut self, dir: &Path) -> Result<usize> {
        let doing = || format!("cannot spill a large transaction to {}", dir.display());
        let file =
            self.file.take().map_or_else(|| tempfile::tempfile_in(dir), Ok).context(doing)?;
        self.file.insert(file).write_all_at(&self.memory, self.file_bytes as u64).context(doing)?;
        self.file_bytes += self.memory.len();
        Ok(std::mem::take(&mut self.memory).len())
    }
}

#[derive(Clone, Copy)]
pub struct Committed<'a> {
    pub outcome: Outcome<'a>,
    /// The commit record.
    pub span: Span,
    pub origin: OriginId,
    /// The end of the last commit, up to this one, that created or dropped an origin.
    pub origins_changed_at: Lsn,
    pub transaction: &'a Transaction,
    /// It may have records before the first that was read.
    pub partial: Option<Partial>,
    pub(super) batch: &'a Batch,
}

impl Committed<'_> {
    /// Visits the row records in WAL order.
    #[inline]
    pub fn for_each(&self, mut visit: impl FnMut(RowRecord<'_>) -> Result<()>) -> Result<()> {
        let Transaction { file, file_bytes, memory, waiting, .. } = self.transaction;
        if let Some(file) = file {
            read_back(file, *file_bytes, &mut visit)?;
        }
        let mut rest = memory.as_slice();
        while let Ok((stored, after)) = Stored::ref_from_prefix(rest) {
            let payload;
            (payload, rest) = after.split_at(stored.payload_bytes());
            visit(stored.with(payload))?;
        }
        waiting.iter().try_for_each(|&index| {
            let Record { head, pages, block, main, .. } = self.batch.record(index);
            visit(RowRecord {
                lsn: head.span.start,
                end: head.span.end,
                kind: head.kind,
                locator: head.locator,
                pages,
                block,
                main,
            })
        })
    }
}

fn read_back(
    mut file: &File,
    mut left: usize,
    visit: &mut dyn FnMut(RowRecord<'_>) -> Result<()>,
) -> Result<()> {
    let doing = || "cannot read a spilled transaction back";
    file.rewind().context(doing)?;
    let mut reader = BufReader::with_capacity(READ_BYTES, file);
    let (mut stored, mut payload) = (Stored::new_zeroed(), Vec::new());
    while left > 0 {
        reader.read_exact(stored.as_mut_bytes()).context(doing)?;
        payload.resize(stored.payload_bytes(), 0);
        reader.read_exact(&mut payload).context(doing)?;
        left -= size_of::<Stored>() + payload.len();
        visit(stored.with(&payload))?;
    }
    Ok(())
}
