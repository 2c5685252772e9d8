//! Holds the row records of open transactions until they commit. It never looks inside a tuple.
//!
//! A record stays in the batch that brought it, unless its transaction outlasts that batch.

mod transaction;

use std::path::PathBuf;
use std::sync::Arc;

use foldhash::HashMap;

pub use transaction::{Committed, RowRecord, Transaction};

use crate::error::{Context, Error, Result};
use crate::pump::{Batch, Boundary, Queued, Record, RecordSink};
use crate::telemetry::{RowSkip, RowSkips};
use crate::wal::cluster_records::RunningXacts;
use crate::wal::record::{Fields, Malformed};
use crate::wal::xact::Outcome;
use crate::wal::{Kind, Lsn, Major, Oid, Xid, heap};

/// Open transactions may hold this much between them. Past it the largest goes to disk.
const MEMORY_BYTES: usize = 48 << 20;

/// What takes the transactions.
pub trait Committer {
    /// Whether rows of this database can matter.
    fn follows(&self, database: Oid) -> bool;

    /// False: the transaction was not taken, and nothing more will be.
    fn commit(&mut self, committed: Committed<'_>) -> Result<bool>;

    /// A boundary that belongs to no transaction. False: as for `commit`.
    fn pass(&mut self, boundary: &Boundary) -> Result<bool>;
}

pub struct Reorder {
    major: Major,
    spill_dir: PathBuf,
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
}

impl RecordSink for Reorder {
    fn wants(&self, kind: Kind) -> bool {
        use Kind as K;
        heap::changes_rows(kind)
            || matches!(kind, K::COMMIT | K::COMMIT_PREPARED | K::ABORT | K::ABORT_PREPARED)
            || kind == K::RUNNING_XACTS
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
        }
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

    /// Hands over the transactions that commit in `batch`. False: the committer has had enough.
    pub fn take(&mut self, batch: &Batch, committer: &mut impl Committer) -> Result<bool> {
        for (index, queued) in batch.iter().enumerate() {
            let goes_on = match queued {
                Queued::Record(record) if heap::changes_rows(record.head.kind) => {
                    self.row(&record, index, committer);
                    true
                }
                Queued::Record(record) => self.outcome(&record, batch, committer)?,
                Queued::Boundary(boundary) => self.boundary(boundary, committer)?,
            };
            if !goes_on {
                return Ok(false);
            }
        }
        while let Some(top) = self.touched.pop() {
            self.copy_waiting(top, batch);
        }
        (self.position, self.received) = (batch.walked, batch.received);
        self.spill().map(|()| true)
    }

    #[inline]
    fn transaction(&mut self, top: Xid, lsn: Lsn) -> &mut Transaction {
        let begin = || self.spare.pop().unwrap_or_default().begin(lsn);
        self.open.entry(top).or_insert_with(begin)
    }

    #[inline]
    fn row(&mut self, record: &Record<'_>, index: usize, committer: &impl Committer) {
        let head = &record.head;
        let database = match head.kind {
            Kind::TRUNCATE => Fields(record.main).take().unwrap_or_default(),
            _ if head.locator.file < Oid::FIRST_USER => return,
            _ => head.locator.database,
        };
        if !committer.follows(database) {
            self.skips.count(RowSkip::UnfollowedDatabase);
        } else if heap::is_logical(head.kind, record.main) {
            let waiting = &mut self.transaction(record.top, head.span.start).waiting;
            waiting.push(index);
            if waiting.len() == 1 {
                self.touched.push(record.top);
            }
        }
    }

    fn boundary(
        &mut self,
        boundary: &Arc<Boundary>,
        committer: &mut impl Committer,
    ) -> Result<bool> {
        if !committer.follows(boundary.database) {
            return Ok(true);
        } else if boundary.kind.is_about_database() {
            return committer.pass(boundary);
        }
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
        let malformed = |why: Malformed| {
            Error::permanent(format!("malformed record at {}: {why}", head.span.start))
        };
        self.position = head.span.start;
        if head.kind == Kind::RUNNING_XACTS {
            // A crash of the source leaves transactions with neither commit nor abort.
            let oldest = Fields(record.main).take::<RunningXacts>().map_err(malformed)?.oldest;
            let lost: Vec<_> =
                self.open.keys().copied().filter(|top| top.precedes(oldest)).collect();
            lost.into_iter().for_each(|top| self.end(top));
            return Ok(true);
        }
        self.time = Fields(record.main).take().map_err(malformed)?;
        let Some(transaction) = self.open.get_mut(&record.top) else { return Ok(true) };
        let outcome =
            Outcome::parse(self.major, head.xid, head.info, record.main).map_err(malformed)?;
        if matches!(head.kind, Kind::COMMIT | Kind::COMMIT_PREPARED) {
            if !committer.commit(Committed { outcome, span: head.span, transaction, batch })? {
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
            let spilled = largest.spill(&self.spill_dir);
            self.memory_bytes -= spilled.context(|| {
                format!("cannot spill a large transaction to {}", self.spill_dir.display())
            })?;
        }
        Ok(())
    }
}
