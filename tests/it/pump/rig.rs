//! WAL in memory, and a pump to run over it.

use std::fs::{self, File};
use std::iter::repeat;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use proptest::test_runner::{Config, RngSeed, TestRunner};
use walpump::pump::{Boundary, Chunk, Head, Mark, Pump, Record, RecordSink, Tracker};
use walpump::source::segments::WalDir;
use walpump::telemetry::{Counters, PumpStats};
use walpump::wal::frame::{Cursor, Framer, Invalid, Records, Rejected, Span};
use walpump::wal::page::{self, Cluster, PAGE_BYTES};
use walpump::wal::record::RecordHeader;
use walpump::wal::{Kind, Lsn, Major, Rmgr, SegmentName, Timeline, Xid};

use crate::support::{Scratch, fixture_dir};

pub fn seeded(cases: u32) -> TestRunner {
    let rng_seed = RngSeed::Fixed(1);
    TestRunner::new(Config { cases, rng_seed, failure_persistence: None, ..Config::default() })
}

#[derive(Clone)]
pub struct Wal {
    pub cluster: Cluster,
    pub start: Lsn,
    pub bytes: Vec<u8>,
}

pub type Raw = (Span, Vec<u8>);

struct Collect(Vec<Raw>);

impl Records for Collect {
    fn record(&mut self, bytes: &mut [u8], span: Span) -> Result<(), Rejected> {
        self.0.push((span, bytes.to_vec()));
        Ok(())
    }
}

impl Wal {
    pub fn fixture(major: Major) -> Self {
        Self::read(&fixture_dir(major))
    }

    pub fn read(dir: &Path) -> Self {
        let dir = WalDir::open(dir).unwrap();
        Self { cluster: dir.cluster(), start: dir.start(), bytes: dir.read_all().unwrap() }
    }

    pub fn write(&self) -> Scratch {
        let (dir, size) = (Scratch::new(), self.cluster.segment_size.bytes());
        for (index, segment) in self.bytes.chunks(size).enumerate() {
            fs::write(dir.join(self.name_at(self.start + index * size)), segment).unwrap();
        }
        dir
    }

    /// Writes these pages over their places in a directory of segments.
    pub fn overwrite_in(&self, dir: &Path) {
        for (index, bytes) in self.bytes.chunks(PAGE_BYTES).enumerate() {
            let page = self.start + index * PAGE_BYTES;
            let file = File::options().write(true).open(dir.join(self.name_at(page))).unwrap();
            file.write_all_at(bytes, self.cluster.segment_size.offset(page) as u64).unwrap();
        }
    }

    pub fn name_at(&self, lsn: Lsn) -> String {
        SegmentName::holding(lsn, Timeline(1), self.cluster.segment_size).to_string()
    }

    pub fn end(&self) -> Lsn {
        self.start + self.bytes.len()
    }

    pub fn slice(&self, from: Lsn, to: Lsn) -> Self {
        let bytes = self.bytes[from - self.start..to - self.start].to_vec();
        Self { cluster: self.cluster, start: from, bytes }
    }

    pub fn tail(&mut self, from: Lsn) -> &mut [u8] {
        &mut self.bytes[from - self.start..]
    }

    /// The records before the first that is not well framed.
    pub fn records(&self) -> Vec<Raw> {
        let mut records = Collect(Vec::new());
        _ = Framer::new(self.cluster, self.start, None).walk(&mut self.bytes.clone(), &mut records);
        records.0
    }

    /// Writes over the record at `at`, around page headers.
    pub fn patch(&mut self, mut at: Lsn, mut record: &[u8]) {
        while !record.is_empty() {
            let piece;
            (piece, record) = record.split_at(record.len().min(PAGE_BYTES - page::offset(at)));
            self.tail(at)[..piece.len()].copy_from_slice(piece);
            at += piece.len();
            at += self.cluster.header_bytes(at);
        }
    }

    /// The pages of one record, and a mark at that record.
    pub fn around(&self, (span, record): &Raw) -> (Self, Mark) {
        let wal = self.slice(page::floor(span.start), span.end);
        let is_first = span.start == wal.start + self.cluster.header_bytes(wal.start);
        let next = if is_first { wal.start } else { span.start };
        let cursor = Cursor { next, previous: RecordHeader::read(record).unwrap().previous };
        let mark = Mark { cursor: Some(cursor), ..wal.first_mark() };
        (wal, mark)
    }

    pub fn first_mark(&self) -> Mark {
        Mark { cursor: None, first_page: self.start, tracker: Tracker::new([]) }
    }

    pub fn pump<S: RecordSink>(&self, sink: S) -> (Pumped, Pump<S>) {
        self.pump_from(self.first_mark(), sink, repeat(usize::MAX))
    }

    pub fn pump_from<S: RecordSink>(
        &self,
        mark: Mark,
        sink: S,
        mut sizes: impl Iterator<Item = usize>,
    ) -> (Pumped, Pump<S>) {
        let start = mark.read_from();
        let (mut pump, mut chunk) = (Pump::new(self.cluster, mark, sink), Chunk::default());
        let (mut input, mut stats) = (&self.bytes[start - self.start..], PumpStats::default());
        let (mut bytes, mut result) = (Vec::new(), Ok(()));
        while !input.is_empty() && result.is_ok() {
            chunk.clear();
            chunk.push(&input[..input.len().min(sizes.next().unwrap())]);
            input = &input[chunk.input().len()..];
            result = pump.process(&mut chunk, &mut stats);
            for (lsn, run) in chunk.filtered() {
                assert_eq!(lsn, start + bytes.len());
                bytes.extend_from_slice(run);
            }
        }
        let counters = stats.by_rmgr().map(|(rmgr, counters, _)| (rmgr, counters)).collect();
        let (marks, tracker) = (pump.marks().to_vec(), pump.tracker().clone());
        (Pumped { bytes, result, counters, marks, tracker }, pump)
    }
}

/// All that a pump leaves behind. Too large to print.
#[derive(PartialEq)]
pub struct Pumped {
    pub bytes: Vec<u8>,
    pub result: Result<(), Invalid>,
    pub counters: Vec<(Rmgr, Counters)>,
    pub marks: Vec<Mark>,
    pub tracker: Tracker,
}

/// A sink that notes what it is told.
#[derive(PartialEq)]
pub struct Spy {
    pub wanted: Vec<Rmgr>,
    pub accepts_headers: bool,
    pub headers: Vec<Head>,
    pub records: Vec<(Head, Xid, Vec<u8>)>,
    pub boundaries: Vec<Boundary>,
}

impl Spy {
    pub fn wanting(wanted: impl IntoIterator<Item = Rmgr>) -> Self {
        let wanted = wanted.into_iter().collect();
        Self { wanted, accepts_headers: true, headers: vec![], records: vec![], boundaries: vec![] }
    }

    /// Every record takes the full path.
    pub fn full() -> Self {
        Self::wanting(Rmgr::all())
    }

    /// Every record that may take the header-only path does.
    pub fn lean() -> Self {
        Self::wanting([])
    }
}

impl RecordSink for Spy {
    fn wants(&self, kind: Kind) -> bool {
        self.wanted.contains(&kind.rmgr())
    }

    fn header_only(&self) -> bool {
        self.accepts_headers
    }

    fn header(&mut self, head: &Head) {
        self.headers.push(*head);
    }

    fn record(&mut self, record: &Record<'_>) {
        self.records.push((record.head, record.top, [record.block, record.main].concat()));
    }

    fn boundary(&mut self, boundary: &Arc<Boundary>) {
        self.boundaries.push(Boundary::clone(boundary));
    }
}
