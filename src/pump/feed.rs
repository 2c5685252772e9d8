//! The shadow's side of the pump: copies the kept records into an arena, for the publisher.
//!
//! It adds the few records that only the tracker can supply, and passes on the boundaries.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Boundary, Keep, Record, RecordSink, Tracker, Walked};
use crate::error::{Error, Result};
use crate::runtime::{Consumer, Producer, ring};
use crate::wal::cluster_records::Running;
use crate::wal::frame::Span;
use crate::wal::{Fingerprint, Kind, Locator, Lsn, image, xact};

const BATCHES: usize = 32;
const KEPT_ARENA_BYTES: usize = 1 << 20;

/// What the run and the pump tell each other while a followed database has yet to be created.
#[derive(Default)]
pub struct CatalogWatch {
    database_pending: AtomicBool,
    catalog_changed: AtomicBool,
}

impl CatalogWatch {
    pub fn set_database_pending(&self, pending: bool) {
        self.database_pending.store(pending, Ordering::Relaxed);
    }

    /// Whether a commit has changed a catalog since the last call, as creating a database does.
    pub fn take_catalog_changed(&self) -> bool {
        self.catalog_changed.swap(false, Ordering::Relaxed)
    }
}

/// What one chunk held for the shadow.
#[derive(Default)]
pub struct KeptBatch {
    arena: Vec<u8>,
    /// An added record has the span of the source's record that it comes with.
    records: Vec<(Span, Range<usize>)>,
    /// In WAL order.
    pub boundaries: Vec<Arc<Boundary>>,
    /// All files that the shadow keeps empty, if they were asked for.
    pub empty_files: Option<Vec<(Locator, Keep)>>,
    pub walked: Lsn,
    pub received: Lsn,
    pub fingerprint: Fingerprint,
}

impl KeptBatch {
    pub fn records(&self) -> impl Iterator<Item = (Span, &[u8])> {
        self.records.iter().map(|(span, range)| (*span, &self.arena[range.clone()]))
    }

    #[inline]
    pub fn push(&mut self, span: Span, record: &[u8]) {
        self.records.push((span, self.arena.len()..self.arena.len() + record.len()));
        self.arena.extend_from_slice(record);
    }

    fn clear(&mut self) {
        self.records.clear();
        self.boundaries.clear();
        self.empty_files = None;
        self.arena.clear();
        self.arena.shrink_to(KEPT_ARENA_BYTES);
    }
}

pub struct Feed {
    ring: Producer<KeptBatch>,
    batch: KeptBatch,
    watch: Arc<CatalogWatch>,
    /// Before this, records keep their positions on the shadow, and so none can be added.
    adds_from: Lsn,
    /// The first batch that reaches this lists the empty files.
    lists_empty_files_at: Option<Lsn>,
}

impl Feed {
    pub fn new(
        watch: Arc<CatalogWatch>,
        adds_from: Lsn,
        lists_empty_files_at: Option<Lsn>,
    ) -> (Self, Consumer<KeptBatch>) {
        let (ring, batches) = ring((0..BATCHES).map(|_| KeptBatch::default()));
        (
            Self { ring, batch: KeptBatch::default(), watch, adds_from, lists_empty_files_at },
            batches,
        )
    }

    /// Lets a standby open from a list that had overflowed, by telling it of every subtransaction.
    #[cold]
    fn running_transactions(&mut self, record: &Record<'_>, bytes: &[u8], tracker: &Tracker) {
        let (span, subxids) = (record.head.span, &tracker.subxids);
        let Some(running) = Running::parse(record.main).ok().filter(|it| subxids.can_complete(it))
        else {
            return self.batch.push(span, bytes);
        };
        self.batch.push(span, &running.completed(&subxids.unlinked));
        for (top, subxids) in tracker.trees.open_subxids() {
            self.batch.push(span, &xact::assignment(top, &subxids));
        }
    }
}

impl RecordSink for Feed {
    #[inline(always)]
    fn wants(&self, _kind: Kind) -> bool {
        false
    }

    fn header_only(&self) -> bool {
        !self.watch.database_pending.load(Ordering::Relaxed)
    }

    fn record(&mut self, _record: &Record<'_>) {}

    #[inline(always)]
    fn kept(&mut self, record: &Record<'_>, bytes: &[u8], tracker: &Tracker) {
        let (head, may_add) = (&record.head, record.head.span.start >= self.adds_from);
        if head.kind == Kind::RUNNING_XACTS && may_add {
            return self.running_transactions(record, bytes, tracker);
        }
        let writes_as_subtransaction = head.xid != record.top && head.locator.file.is_some();
        if writes_as_subtransaction && may_add && tracker.subxids.may_be_unlisted(head.xid) {
            self.batch.push(head.span, &xact::assignment(record.top, &[head.xid]));
        }
        self.batch.push(head.span, bytes);
        for &index in tracker.new_empty_indexes.iter().filter(|_| may_add) {
            self.batch.push(head.span, &image::empty_btree(index));
        }
    }

    fn boundary(&mut self, boundary: &Arc<Boundary>) {
        self.watch.catalog_changed.store(true, Ordering::Relaxed);
        self.batch.boundaries.push(Arc::clone(boundary));
    }

    fn flush(&mut self, walked: &Walked<'_>) -> Result<()> {
        let gone = || Error::retry("the publisher has stopped");
        let batch = &mut self.batch;
        (batch.walked, batch.received) = (walked.end, walked.received);
        batch.fingerprint = walked.fingerprint;
        if self.lists_empty_files_at.take_if(|at| *at <= walked.end).is_some() {
            batch.empty_files = Some(walked.tracker.files.empty_files());
        }
        let full = std::mem::replace(batch, self.ring.take().ok_or_else(gone)?);
        batch.clear();
        self.ring.send(full).then_some(()).ok_or_else(gone)
    }
}
