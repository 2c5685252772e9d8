//! Holds the row records and messages of open transactions until they commit. It never looks inside a tuple.
//!
//! A record stays in the batch that brought it, unless its transaction outlasts that batch.

mod earlier;
mod transaction;

use std::path::PathBuf;
use std::sync::Arc;

use foldhash::HashMap;

pub use earlier::{EarlierTransactions, Partial};
pub use transaction::{Committed, RowRecord, Transaction};

use crate::error::{Error, Result};
use crate::pump::{Batch, Boundary, BoundaryKind, Head, Queued, Record, RecordSink};
use crate::telemetry::{RowSkip, RowSkips};
use crate::wal::cluster_records::RunningXacts;
use crate::wal::frame::Span;
use crate::wal::record::{Fields, Malformed};
use crate::wal::xact::Outcome;
use crate::wal::{Kind, LogicalMessage, Lsn, Major, Oid, OriginId, Xid, heap, level};

/// Open transactions may hold this much between them. Past it the largest goes to disk.
const MEMORY_BYTES: usize = 48 << 20;
/// One that has spilled goes to disk in pieces of this size. If its buffer grew large again and
/// again, the allocator would hold on to several of them.
const SPILL_PIECE_BYTES: usize = 1 << 20;

/// A message that is not transactional, and so counts whatever becomes of its transaction.
pub struct LoneMessage<'a> {
    pub message: LogicalMessage<'a>,
    pub span: Span,
    pub top: Xid,
    pub origin: OriginId,
    /// The end of the last commit that created or dropped an origin.
    pub origins_changed_at: Lsn,
}

/// What takes the transactions.
pub trait Committer {
    /// Whether rows of this database can matter.
    fn follows(&self, database: Oid) -> bool;

    /// False: the transaction cannot be taken now, and must be offered again.
    fn commit(&mut self, committed: Committed<'_>) -> Result<bool>;

    /// False: as for `commit`.
    fn message(&mut self, message: &LoneMessage<'_>) -> Result<bool>;

    /// A boundary that belongs to no transaction. False: as for `commit`.
    fn database_boundary(&mut self, boundary: &Boundary) -> Result<bool>;

    /// An insert or update that carries no tuple, and so is not held.
    fn tupleless(&mut self, head: &Head) -> Result<()>;

    /// A record that states a `wal_level` below `logical`. False: as for `commit`.
    fn low_wal_level(&mut self, span: Span, level: &str) -> Result<bool>;

    /// The start of the next segment whose open transactions are wanted.
    fn next_segment(&self) -> Lsn;

    /// The transactions that were open there.
    fn open_at_segment(&mut self, xids: Vec<Xid>) -> Result<()>;
}

pub struct Reorder {
    major: Major,
    pub spill_dir: PathBuf,
    open: HashMap<Xid, Transaction>,
    /// Ended transactions, kept for their buffers.
    spare: Vec<Transaction>,
    /// The transactions that have records in the current batch.
    touched: Vec<Xid>,
    memory_bytes: usize,
    /// Every record before this has been taken.
    position: Lsn,
    /// So has every record that ends at or before this, which may lie inside the next.
    pub received: Lsn,
    /// When the last transaction that was taken ended, by the source's clock.
    pub time: i64,
    pub skips: RowSkips,
    /// In a drain, until every transaction from before its first segment has ended.
    pub earlier: Option<EarlierTransactions>,
    pub wants_messages: bool,
    /// The ends of the commits so far that created or dropped an origin.
    origin_changes: Vec<Lsn>,
}

impl RecordSink for Reorder {
    fn wants(&self, kind: Kind) -> bool {
        use Kind as K;
        heap::changes_rows(kind)
            || matches!(kind, K::COMMIT | K::COMMIT_PREPARED | K::ABORT | K::ABORT_PREPARED)
            || kind == K::RUNNING_XACTS
            || kind == K::MESSAGE && self.wants_messages
            || level::is_stated_by(self.major, kind)
    }

    /// Copies a row record to its transaction.
    fn record(&mut self, record: &Record<'_>) {
        self.memory_bytes += self.transaction(record.top, record.head.span.start).keep(record);
    }
}

impl Reorder {
    pub fn new(major: Major, spill_dir: PathBuf, position: Lsn) -> Self {
        let (open, spare, touched, memory_bytes, received, time, skips) = Default::default();
        Self {
            major,
            spill_dir,
            open,
            spare,
            touched,
            memory_bytes,
            position,
            received,
            time,
            skips,
            earlier: None,
            wants_messages: false,
            origin_changes: Vec::new(),
        }
    }

    /// Forgets the open transactions, as WAL is to be read again from `position`.
    pub fn restart(&mut self, position: Lsn) {
        self.open.clear();
        self.touched.clear();
        self.origin_changes.retain(|&at| at <= position);
        (self.memory_bytes, self.position, self.received) = (0, position, Lsn::NONE);
    }

    pub fn position(&self) -> Lsn {
        self.position
    }

    /// WAL must be read again from here to get back what is held, and whose it is.
    pub fn oldest(&self) -> Option<(Lsn, Xid)> {
        self.open.iter().map(|(&xid, open)| (open.first, xid)).min_by_key(|&(first, _)| first)
    }

    pub fn open_xids(&self) -> Vec<Xid> {
        self.open.keys().copied().collect()
    }

    /// Hands over the transactions that commit in `batch`, from its entry `first` on. If the committer
    /// refuses one, returns the entry to go on from.
    pub fn take(
        &mut self,
        batch: &Batch,
        first: usize,
        committer: &mut impl Committer,
    ) -> Result<Option<usize>> {
        for (index, queued) in (first..).zip(batch.iter_from(first)) {
            let goes_on = match queued {
                Queued::Record(record) if heap::changes_rows(record.head.kind) => {
                    self.row(&record, index, committer)?;
                    true
                }
                Queued::Record(record) if record.head.kind == Kind::MESSAGE => {
                    !self.wants_messages || self.message(&record, index, committer)?
                }
                Queued::Record(record) => self.outcome(&record, batch, committer)?,
                Queued::Boundary(boundary) => self.boundary(boundary, committer)?,
            };
            if !goes_on {
                return Ok(Some(index));
            }
        }
        while let Some(top) = self.touched.pop() {
            self.copy_waiting(top, batch);
            if let Some(open) = self.open.get_mut(&top).filter(|open| open.is_spilled())
                && open.memory_bytes() >= SPILL_PIECE_BYTES
            {
                self.memory_bytes -= open.spill(&self.spill_dir)?;
            }
        }
        (self.position, self.received) = (batch.walked, batch.received);
        self.cross_segments(self.position, committer)?;
        self.spill().map(|()| None)
    }

    /// Reports the segments that began by `lsn`. It must be called before a transaction ends.
    #[inline]
    fn cross_segments(&self, lsn: Lsn, committer: &mut impl Committer) -> Result<()> {
        while committer.next_segment() <= lsn {
            let start = committer.next_segment();
            let open = self.open.iter().filter(|(_, open)| open.first < start);
            committer.open_at_segment(open.map(|(&xid, _)| xid).collect())?;
        }
        Ok(())
    }

    #[inline]
    fn transaction(&mut self, top: Xid, lsn: Lsn) -> &mut Transaction {
        let begin = || self.spare.pop().unwrap_or_default().begin(lsn);
        self.open.entry(top).or_insert_with(begin)
    }

    #[inline]
    fn row(
        &mut self,
        record: &Record<'_>,
        index: usize,
        committer: &mut impl Committer,
    ) -> Result<()> {
        let head = &record.head;
        let database = match head.kind {
            Kind::TRUNCATE => Fields(record.main).take().unwrap_or_default(),
            _ if head.locator.file < Oid::FIRST_USER => return Ok(()),
            _ => head.locator.database,
        };
        if !committer.follows(database) {
            self.skips.count(RowSkip::UnfollowedDatabase);
        } else if heap::is_logical(head.kind, record.main) {
            self.hold(record, index);
        } else {
            committer.tupleless(head)?;
        }
        Ok(())
    }

    /// Leaves the record in the batch, to wait for its transaction's end.
    #[inline(always)]
    fn hold(&mut self, record: &Record<'_>, index: usize) {
        let origins_changed_at = self.origins_changed_at();
        let transaction = self.transaction(record.top, record.head.span.start);
        if record.origin.is_some() || !transaction.origins.is_empty() {
            transaction.note_origin(record, origins_changed_at);
        }
        transaction.waiting.push(index);
        if transaction.waiting.len() == 1 {
            self.touched.push(record.top);
        }
    }

    #[inline]
    fn origins_changed_at(&self) -> Lsn {
        self.origin_changes.last().copied().unwrap_or_default()
    }

    #[inline(never)]
    fn message(
        &mut self,
        record: &Record<'_>,
        index: usize,
        committer: &mut impl Committer,
    ) -> Result<bool> {
        let &Record { head: Head { span, .. }, top, origin, main, .. } = record;
        let message = LogicalMessage::parse(main).map_err(|why| malformed(span, why))?;
        if !committer.follows(message.database) {
            self.skips.count(RowSkip::UnfollowedDatabase);
        } else if message.is_transactional {
            self.hold(record, index);
        } else {
            self.position = span.start;
            let origins_changed_at = self.origins_changed_at();
            return committer.message(&LoneMessage {
                message,
                span,
                top,
                origin,
                origins_changed_at,
            });
        }
        Ok(true)
    }

    fn boundary(
        &mut self,
        boundary: &Arc<Boundary>,
        committer: &mut impl Committer,
    ) -> Result<bool> {
        if boundary.kind == BoundaryKind::OriginsChanged {
            self.origin_changes.push(boundary.at);
            return Ok(true);
        } else if !committer.follows(boundary.database) {
            return Ok(true);
        } else if boundary.kind.is_about_database() {
            return committer.database_boundary(boundary);
        }
        // Its `first` may be set before a segment's start, though it has nothing there.
        self.cross_segments(boundary.at, committer)?;
        // A commit's boundary is raised again only if the commit record is read again.
        let first = boundary.at.min(self.position);
        self.transaction(boundary.top, first).note(boundary);
        Ok(true)
    }

    fn outcome(
        &mut self,
        record: &Record<'_>,
        batch: &Batch,
        committer: &mut impl Committer,
    ) -> Result<bool> {
        let head = &record.head;
        let malformed = |why| malformed(head.span, why);
        self.position = head.span.start;
        self.cross_segments(self.position, committer)?;
        if head.kind == Kind::RUNNING_XACTS {
            self.expire(&Fields(record.main).take().map_err(malformed)?);
            return Ok(true);
        } else if level::is_stated_by(self.major, head.kind) {
            let level = level::below_logical(record.main).map_err(malformed)?;
            return level.map_or(Ok(true), |level| committer.low_wal_level(head.span, level));
        }
        let outcome =
            Outcome::parse(self.major, head.xid, head.info, record.main).map_err(malformed)?;
        self.time = outcome.time;
        let is_commit = matches!(head.kind, Kind::COMMIT | Kind::COMMIT_PREPARED);
        let partial = match self.earlier.is_some() && is_commit {
            true => self.judge_partial(&outcome, record, batch)?,
            false => None,
        };
        let Some(transaction) = self.open.get(&record.top) else { return Ok(true) };
        if is_commit {
            if !committer.commit(self.committed(outcome, record, transaction, partial, batch))? {
                return Ok(false);
            }
        } else if outcome.xid != record.top {
            self.copy_waiting(record.top, batch);
            let transaction = self.open.get_mut(&record.top).expect("it was there just now");
            self.memory_bytes -= transaction.roll_back(outcome.xid);
            return Ok(true);
        }
        self.position = head.span.end;
        self.end(record.top);
        Ok(true)
    }

    #[inline]
    fn committed<'a>(
        &self,
        outcome: Outcome<'a>,
        &Record { head: Head { span, .. }, origin, .. }: &Record<'_>,
        transaction: &'a Transaction,
        partial: Option<Partial>,
        batch: &'a Batch,
    ) -> Committed<'a> {
        let origins_changed_at = self.origins_changed_at();
        Committed { outcome, span, origin, origins_changed_at, transaction, partial, batch }
    }

    /// Ends the transactions that a crash of the source left with neither commit nor abort.
    fn expire(&mut self, running: &RunningXacts) {
        let lost = self.open.keys().copied().filter(|top| top.precedes(running.oldest));
        Vec::from_iter(lost).into_iter().for_each(|top| self.end(top));
        self.earlier.take_if(|earlier| earlier.end_with(running));
    }

    /// Whether a transaction that commits may have records before the first that was read.
    fn judge_partial(
        &mut self,
        outcome: &Outcome<'_>,
        commit: &Record<'_>,
        batch: &Batch,
    ) -> Result<Option<Partial>> {
        let mut partial = self.earlier.as_ref().and_then(|earlier| earlier.judge(outcome.xid));
        // Only a subtransaction's first record names its top. Without that it was held by itself.
        for subxid in outcome.subxids() {
            let Some(transaction) = self.open.get(&subxid) else { continue };
            partial = Some(Partial::Certain);
            self.committed(*outcome, commit, transaction, partial, batch).for_each(|_| {
                self.skips.count(RowSkip::BeforeFirstSegment);
                Ok(())
            })?;
            self.end(subxid);
            // So that the commit is reported.
            self.transaction(outcome.xid, commit.head.span.start);
        }
        Ok(partial)
    }

    fn copy_waiting(&mut self, top: Xid, batch: &Batch) {
        let Some(transaction) = self.open.get_mut(&top) else { return };
        let mut waiting = std::mem::take(&mut transaction.waiting);
        waiting.drain(..).for_each(|index| self.record(&batch.record(index)));
        self.transaction(top, Lsn::NONE).waiting = waiting;
    }

    fn end(&mut self, top: Xid) {
        if let Some(transaction) = self.open.remove(&top) {
            self.memory_bytes -= transaction.memory_bytes();
            self.spare.push(transaction.recycle());
        }
    }

    fn spill(&mut self) -> Result<()> {
        if self.memory_bytes <= MEMORY_BYTES {
            return Ok(());
        }
        // Very many may be open, and each of them small.
        let mut open: Vec<_> = self.open.values_mut().collect();
        open.sort_unstable_by_key(|open| open.memory_bytes());
        while self.memory_bytes > MEMORY_BYTES
            && let Some(largest) = open.pop()
        {
            self.memory_bytes -= largest.spill(&self.spill_dir)?;
        }
        Ok(())
    }
}

#[cold]
fn malformed(span: Span, why: Malformed) -> Error {
    Error::permanent(format!("malformed record at {}: {why}. Run `walpump resync`", span.start))
}
