//! The pump allocates nothing per record. A binary of its own, as it replaces the allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::path::Path;

use std::sync::Arc;
use walpump::pump::{Broadcast, Chunk, Mark, Pump, Queue, Queued, Record, RecordSink, Tracker};
use walpump::runtime::Stop;
use walpump::source::segments::WalDir;
use walpump::telemetry::PumpStats;
use walpump::wal::crc::{Crc, Portable};
use walpump::wal::frame::{Framer, Records, Rejected, Span};
use walpump::wal::page::{CONTINUES, Cluster, LONG, PAGE_BYTES};
use walpump::wal::record::{self, RecordHeader};
use walpump::wal::{Kind, Lsn, Oid, Rmgr};

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call goes unchanged to the system allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` got this pointer from the system allocator.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The records of work on user tables with no DDL: rows, index entries and plain commits.
struct Steady(Vec<Vec<u8>>);

impl Records for Steady {
    fn record(&mut self, bytes: &mut [u8], _span: Span) -> Result<(), Rejected> {
        let parsed = record::parse(bytes)?;
        let is_user = parsed.blocks.iter().any(|(block, ..)| block.locator.file >= Oid::FIRST_USER);
        if is_user || parsed.header.kind() == Kind::COMMIT && bytes.len() < 64 {
            self.0.push(bytes.to_vec());
        }
        Ok(())
    }
}

/// Lays `records` out in pages from `start`, over and over, until there are `length` bytes.
fn repeated(
    cluster: Cluster,
    start: Lsn,
    head: &[u8],
    records: &[Vec<u8>],
    length: usize,
) -> Vec<u8> {
    let (mut wal, mut previous) = (Vec::new(), Lsn::NONE);
    let open_page = |wal: &mut Vec<u8>, remaining: usize| {
        let page = start + wal.len();
        if wal.len().is_multiple_of(PAGE_BYTES) {
            let mut header = head[..cluster.header_bytes(page)].to_vec();
            let long = if cluster.segment_size.offset(page) == 0 { LONG } else { 0 };
            header[2] = (long | if remaining > 0 { CONTINUES } else { 0 }) as u8;
            header[8..16].copy_from_slice(&page.0.to_le_bytes());
            header[16..20].copy_from_slice(&(remaining as u32).to_le_bytes());
            wal.extend(header);
        }
    };
    for mut record in records.iter().cycle().cloned() {
        open_page(&mut wal, 0);
        record[8..16].copy_from_slice(&previous.0.to_le_bytes());
        Portable.seal(Portable.body(&record), &mut record);
        previous = start + wal.len();
        let mut rest = &record[..];
        while !rest.is_empty() {
            open_page(&mut wal, rest.len());
            let room = PAGE_BYTES - wal.len() % PAGE_BYTES;
            wal.extend(rest.split_off(..room.min(rest.len())).unwrap());
        }
        wal.resize(wal.len().next_multiple_of(8), 0);
        if wal.len() >= length {
            break;
        }
    }
    wal
}

struct Rows(u64);

impl RecordSink for Rows {
    fn wants(&self, kind: Kind) -> bool {
        matches!(kind.rmgr(), Rmgr::HEAP | Rmgr::HEAP2 | Rmgr::TRANSACTION)
    }

    fn record(&mut self, _record: &Record<'_>) {
        self.0 += 1;
    }
}

#[test]
fn pump_and_queue_allocate_nothing_per_record() {
    let dir = WalDir::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/pg16")).unwrap();
    let (cluster, start) = (dir.cluster(), dir.start());
    let (mut bytes, mut steady) = (dir.read(start, 2 << 20).unwrap(), Steady(vec![]));
    Framer::new(cluster, start, None).walk(&mut bytes, &mut steady).unwrap();
    assert!(steady.0.iter().any(|bytes| RecordHeader::read(bytes).unwrap().kind() == Kind::COMMIT));
    let wal = repeated(cluster, start, &bytes, &steady.0, 96 << 20);

    let (mut rows, mut chunk, mut stats) = (Rows(0), Chunk::default(), PumpStats::default());
    let broadcast = Arc::<Broadcast>::default();
    let ((batches, _), queue) =
        (broadcast.join(), Queue::new(&rows, start, broadcast, Stop::default()));
    let mark = Mark { cursor: None, first_page: start, tracker: Tracker::new([]) };
    let mut pump = Pump::new(cluster, mark, queue);
    let [_, (allocations, records)] = [&wal[..80 << 20], &wal[80 << 20..]].map(|mut input| {
        let before = (ALLOCATIONS.get(), stats.total().records);
        while !input.is_empty() {
            chunk.clear();
            input = chunk.push(input);
            pump.process(&mut chunk, &mut stats).unwrap();
            pump.flush().unwrap();
            let batch = batches.recv().unwrap();
            for queued in batch.iter_from(0) {
                if let Queued::Record(record) = queued {
                    rows.record(&record);
                }
            }
        }
        (ALLOCATIONS.get() - before.0, stats.total().records - before.1)
    });
    assert!(records > 50_000 && rows.0 > 10_000, "{records} records, {} rows", rows.0);
    // A mark per segment, and an arena that meets its fullest chunk yet.
    assert!(allocations < 32, "{allocations} allocations for {records} records");
}
