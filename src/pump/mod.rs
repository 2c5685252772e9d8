//! The hot loop: checks each record, decides where it goes, and rewrites it in place.
//!
//! It decides from WAL and its own saved state alone, so a restart gives the same verdicts.

mod batch;
mod boundary;
mod broadcast;
mod chunk;
mod feed;
mod files;
mod filter;
mod ledger;
mod mark;
mod queue;
mod rebuilds;
mod record;
mod shadow_relations;
mod sink;
mod subxids;
mod tracker;
mod trees;

pub use batch::{Batch, Queued};
pub use boundary::{Boundary, BoundaryKind, Changes};
pub use broadcast::{Batches, Broadcast};
pub use chunk::Chunk;
pub use feed::{CatalogWatch, Feed, KeptBatch};
pub use files::Keep;
pub use ledger::{Skip, SkipLedger};
pub use mark::Mark;
pub use queue::Queue;
pub use record::{Head, Reason, Record, Verdict};
pub use sink::{RecordSink, Walked};
pub use tracker::Tracker;

use crate::error::Result;
use crate::runtime::thread_cpu_time;
use crate::telemetry::PumpStats;
use crate::wal::crc::{self, Crc, WithCrc};
use crate::wal::frame::{Cursor, Framer, Invalid};
use crate::wal::noop::Rewriter;
use crate::wal::page::{Cluster, LONG_HEADER_BYTES, PAGE_BYTES};
use crate::wal::{Fingerprint, Landmark, Lsn};
use filter::{PumpState, RecordFilter, Routes};

pub struct Pump<S> {
    framer: Framer,
    state: PumpState<S>,
    /// The raw bytes of a record that the last chunk cut off.
    carry: Vec<u8>,
    wanted: Lsn,
}

impl<S: RecordSink> Pump<S> {
    pub fn new(cluster: Cluster, start: Mark, sink: S) -> Self {
        Self {
            framer: Framer::new(cluster, start.read_from(), start.cursor),
            state: PumpState {
                cluster,
                last_mark: start.position(),
                started_at: start.position(),
                last_crc: 0,
                dated: None,
                tracker: start.tracker,
                rewriter: Rewriter::default(),
                routes: Routes::new(&sink),
                sink,
                marks: Vec::new(),
            },
            carry: Vec::new(),
            wanted: Lsn::NONE,
        }
    }

    pub fn sink(&mut self) -> &mut S {
        &mut self.state.sink
    }

    pub fn tracker(&self) -> &Tracker {
        &self.state.tracker
    }

    /// The end of the filtered bytes so far.
    pub fn walked(&self) -> Lsn {
        self.framer.done()
    }

    /// Tells the sink how far the chunks so far have gone.
    pub fn flush(&mut self) -> Result<()> {
        let (end, fingerprint) = (self.walked(), self.fingerprint());
        let (received, tracker) = (end + self.carry.len(), &self.state.tracker);
        let marks = &std::mem::take(&mut self.state.marks);
        self.state.sink.flush(&Walked { end, received, fingerprint, tracker, marks })
    }

    /// Of the records so far.
    pub fn fingerprint(&self) -> Fingerprint {
        let Cursor { next: end, previous: start } = self.framer.cursor();
        let last = Landmark { start, end, crc: self.state.last_crc };
        Fingerprint {
            dated: self.state.dated,
            last: (start >= self.state.started_at).then_some(last),
        }
    }

    /// The marks made since the last flush, about one per segment.
    pub fn marks(&self) -> &[Mark] {
        &self.state.marks
    }

    /// Filters the next bytes of WAL in place. Afterwards [`Chunk::filtered`] is what became
    /// final, after an error too.
    pub fn process(&mut self, chunk: &mut Chunk, stats: &mut PumpStats) -> Result<(), Invalid> {
        let started = thread_cpu_time();
        self.state.routes.refresh(&self.state.sink);
        chunk.start = self.walked();
        let mut consumed = 0;
        let result = self.finish_carry(chunk, &mut consumed, stats).and_then(|()| {
            if !self.carry.is_empty() {
                return Ok(());
            }
            let (walked, result) = self.walk(&mut chunk.input_mut()[consumed..], stats);
            chunk.body = consumed..consumed + walked;
            self.carry.extend_from_slice(&chunk.input()[consumed + walked..]);
            result
        });
        stats.xid_ceiling = self.state.tracker.xid_ceiling();
        stats.cpu += thread_cpu_time() - started;
        result
    }

    /// Moves input to the carry until that holds whole records, which then lead the chunk.
    fn finish_carry(
        &mut self,
        chunk: &mut Chunk,
        consumed: &mut usize,
        stats: &mut PumpStats,
    ) -> Result<(), Invalid> {
        while !self.carry.is_empty() && *consumed < chunk.input().len() {
            let mut carry = std::mem::take(&mut self.carry);
            let missing = (self.wanted - self.walked()).saturating_sub(carry.len()).max(1);
            // Headers alone can claim a gigabyte, so a share of it must have come first.
            if carry.capacity() < carry.len() + missing && missing / 16 <= carry.len() {
                // Room for the page headers too, so that a huge record is not moved as it grows.
                carry
                    .reserve_exact(missing + missing / PAGE_BYTES * LONG_HEADER_BYTES + PAGE_BYTES);
            }
            let input = &chunk.input()[*consumed..];
            let taken = missing.min(input.len());
            carry.extend_from_slice(&input[..taken]);
            *consumed += taken;
            let (walked, result) = self.walk(&mut carry, stats);
            if walked > 0 && chunk.lead.is_empty() {
                // What became final may be huge, so it is the rest that is copied.
                std::mem::swap(&mut chunk.lead, &mut carry);
                carry.extend(chunk.lead.drain(walked..));
            } else {
                chunk.lead.extend(carry.drain(..walked));
            }
            self.carry = carry;
            result?;
        }
        Ok(())
    }

    /// Returns how many bytes became final.
    fn walk(&mut self, bytes: &mut [u8], stats: &mut PumpStats) -> (usize, Result<(), Invalid>) {
        let before = self.walked();
        let walk = Walk { framer: &mut self.framer, state: &mut self.state, stats, bytes };
        let result = crc::with_fastest(walk).map(|wanted| self.wanted = wanted);
        (self.walked() - before, result)
    }
}

struct Walk<'a, S> {
    framer: &'a mut Framer,
    state: &'a mut PumpState<S>,
    stats: &'a mut PumpStats,
    bytes: &'a mut [u8],
}

impl<S: RecordSink> WithCrc for Walk<'_, S> {
    type Output = Result<Lsn, Invalid>;

    #[inline(always)]
    fn run(self, crc: impl Crc) -> Self::Output {
        self.framer
            .walk(self.bytes, &mut RecordFilter { crc, state: self.state, stats: self.stats })
    }
}
