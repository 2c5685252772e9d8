//! WAL pages and records, through the pump and on to JSON lines.
//!
//! The first piece is a [`Setup`]. Each other is a record, which gets its length, back-link, CRC
//! and page headers here.
#![no_main]

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use libfuzzer_sys::fuzz_target;
use walpump::catalog::{DescriptorLog, Entry, Event, LogHeader, ObjectId};
use walpump::pump::{Chunk, Feed, Keep, Mark, Pump, RecordSink, SkipLedger, Tracker};
use walpump::telemetry::PumpStats;
use walpump::wal::frame::Invalid;
use walpump::wal::page::{Cluster, OVERWRITES, PAGE_BYTES};
use walpump::wal::record::{self, Fields, HEADER_BYTES};
use walpump::wal::{Kind, Locator, Lsn, Major, Oid, Rmgr, Xid};
use walpump_fuzz::fixture::{self, VARIETY, Wal};
use walpump_fuzz::wal_writer::{WalWriter, record_body};
use walpump_fuzz::{decode, join, queue, scratch, split, start, take, worker};

/// Two pages before a segment ends.
const START: Lsn = Lsn((16 << 20) - 2 * PAGE_BYTES as u64);
const MAX_WAL_BYTES: usize = 8 * PAGE_BYTES;

// How the rest of a record's piece is read. Only a raw one has to get its own lengths right.
const RAW: u8 = 0;
const MAIN_ONLY: u8 = 1;
const ONE_BLOCK: u8 = 2;
/// A record that a crash cut short.
const TORN: u8 = 3;

struct World {
    cluster: Cluster,
    /// It knows two tables, and covers all of WAL.
    log: PathBuf,
    /// One of them, which may be a shadow relation.
    table: (Oid, Locator),
}

static WORLD: LazyLock<World> = LazyLock::new(|| {
    let (contents, log) = (fixture::log(), scratch("descriptors.log"));
    let (cluster, catalog) = (contents.header.cluster, fixture::catalog(&contents.entries));
    let tables = ["changes", "large"]
        .map(|name| catalog.relations().find(|(_, relation)| relation.name == name).unwrap());
    let roots = tables.iter().map(|&(oid, _)| ObjectId::Relation(oid));
    let mut entries = fixture::opening(&catalog, START, roots);
    entries.push(Entry { at: Lsn::MAX, database: Oid::NONE, event: Event::Covered });
    DescriptorLog::create(&log, LogHeader { cluster, from: START }).unwrap();
    let opened = DescriptorLog::open(&log).unwrap();
    entries.into_iter().for_each(|entry| opened.head().append(entry).unwrap());
    World { cluster, log, table: (tables[0].0, tables[0].1.file.unwrap()) }
});

struct Setup {
    major: Major,
    /// The bytes of a first record, which decide where pages cut the others.
    filler: usize,
    chunk_bytes: usize,
    /// A place in the pages, and the bits to flip there.
    damage: (usize, u8),
    starts_on_second_page: bool,
    has_shadow_relation: bool,
}

impl Setup {
    fn read(mut bytes: &[u8]) -> Self {
        let mut number = || usize::from(u16::from_le_bytes(take(&mut bytes)));
        let [flags, filler, chunk_bytes, place, bits] = [(); 5].map(|()| number());
        Self {
            major: Major::ALL[flags % 4],
            starts_on_second_page: flags & 4 != 0,
            has_shadow_relation: flags & 8 != 0,
            filler: filler % (3 * PAGE_BYTES),
            chunk_bytes: 61 + chunk_bytes,
            damage: (place, bits as u8),
        }
    }
}

fn write(wal: &mut WalWriter, mut piece: &[u8]) {
    let ([form, info, rmgr], xid) = (take(&mut piece), Xid(u32::from_le_bytes(take(&mut piece))));
    let padding = vec![0; usize::from(form >> 2).saturating_sub(32) * 600];
    let body = match form & 3 {
        RAW => piece.to_vec(),
        MAIN_ONLY => record_body(Xid::NONE, None, &[piece, &padding].concat()),
        ONE_BLOCK => {
            let locator = Fields(&take::<12>(&mut piece)).take().unwrap();
            let [main_bytes] = take(&mut piece).map(usize::from);
            let (main, data) = piece.split_at(main_bytes.min(piece.len()));
            record_body(Xid::NONE, Some((locator, data)), main)
        }
        TORN.. => {
            wal.unfinished((xid.0 as usize).max(3 * PAGE_BYTES), 1 + usize::from(info % 2));
            return wal.page_header(OVERWRITES, 0);
        }
    };
    wal.record(Rmgr(rmgr), info, xid, &body);
    if Kind::new(Rmgr(rmgr), info) == Kind::SWITCH {
        wal.pad_to(wal.cluster.segment_size.ceil(wal.end()).min(wal.end() + MAX_WAL_BYTES));
    }
}

#[derive(PartialEq)]
struct Pumped {
    bytes: Vec<u8>,
    result: Result<(), Invalid>,
    tracker: Tracker,
}

fn pump<S: RecordSink>(
    mut pump: Pump<S>,
    input: &[u8],
    chunk_bytes: usize,
    mut after_chunk: impl FnMut(),
) -> Pumped {
    thread_local!(static REUSED: RefCell<(Chunk, PumpStats)> = RefCell::default());
    let (start, mut bytes) = (pump.walked(), Vec::new());
    let result = REUSED.with_borrow_mut(|(chunk, stats)| {
        input.chunks(chunk_bytes).try_for_each(|piece| {
            chunk.clear();
            assert!(chunk.push(piece).is_empty());
            let result = pump.process(chunk, stats);
            for (lsn, run) in chunk.filtered() {
                assert_eq!(lsn, start + bytes.len());
                bytes.extend_from_slice(run);
            }
            pump.flush().unwrap();
            after_chunk();
            result
        })
    });
    Pumped { bytes, result, tracker: pump.tracker().clone() }
}

fn run(input: &[u8]) {
    let (setup, records) = split(input);
    let setup = Setup::read(setup);
    let cluster = Cluster { major: setup.major, ..WORLD.cluster };
    let mut wal = WalWriter::new(cluster, START);
    wal.record(Rmgr::MESSAGE, 0, Xid::NONE, &record_body(Xid::NONE, None, &vec![1; setup.filler]));
    for record in records {
        if wal.bytes.len() < MAX_WAL_BYTES {
            write(&mut wal, record);
        }
    }
    if let Some(byte) = wal.bytes.get_mut(setup.damage.0) {
        *byte ^= setup.damage.1;
    }

    let skipped = if setup.starts_on_second_page { PAGE_BYTES } else { 0 };
    let (from, bytes) = (START + skipped, wal.bytes.get(skipped..).unwrap_or_default());
    let chosen = setup.has_shadow_relation.then_some(WORLD.table);
    let tracker = Tracker::new(chosen.map(|(_, file)| (file, Keep::ShadowRelation)))
        .with_shadow_relations(BTreeSet::from_iter(chosen.map(|(oid, file)| (file.database, oid))));
    let mark = || Mark { cursor: None, first_page: from, tracker: tracker.clone() };
    let lean = |bytes| {
        let (feed, _batches) = Feed::new(Arc::default(), from, Some(from));
        pump(Pump::new(cluster, mark(), feed), bytes, 1 << 18, || ())
    };

    let mut worker = worker(DescriptorLog::read_only(&WORLD.log).unwrap(), from).unwrap();
    let ((queue, batches), mut is_taking) = (queue(cluster, from), true);
    let full = Pump::new(cluster, mark(), (queue, SkipLedger::default()));
    let full = pump(full, bytes, setup.chunk_bytes, || {
        let batch = batches.recv().unwrap();
        is_taking = is_taking && decode(&mut worker, batch);
    });

    assert!(lean(bytes) == full, "neither the path nor the cuts between chunks may matter");
    if let Err(invalid) = lean(&full.bytes).result {
        assert!(!invalid.intact && !invalid.reason.contains("CRC"), "it wrote {invalid:?}");
    }
}

fn piece(bytes: &[u8]) -> Vec<u8> {
    let record::Parsed { header, layout, blocks, main } = record::parse(bytes).unwrap();
    let (form, rest) = match blocks[..] {
        _ if layout.top_xid.is_some() => (RAW, bytes[HEADER_BYTES..].to_vec()),
        [] => (MAIN_ONLY, main.to_vec()),
        [(block, [], data)] if main.len() < 256 => {
            let Locator { tablespace, database, file } = block.locator;
            let locator = [tablespace, database, file].map(|oid| oid.0.to_le_bytes());
            (ONE_BLOCK, [locator.as_flattened(), &[main.len() as u8], main, data].concat())
        }
        _ => (RAW, bytes[HEADER_BYTES..].to_vec()),
    };
    [&[form, header.info, header.rmgr.0], &header.xid.0.to_le_bytes()[..], &rest].concat()
}

/// Each transaction of the fixtures, with a few of its records of each kind.
fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for name in ["pg15", "pg17", "pg18", VARIETY] {
        let wal = Wal::read(name);
        let major = Major::ALL.iter().position(|&major| major == wal.cluster.major).unwrap();
        let (mut pieces, mut counts) = (Vec::new(), HashMap::new());
        for bytes in wal.records().iter().filter(|bytes| bytes.len() < 2500) {
            let record::Parsed { header, blocks, .. } = record::parse(bytes).unwrap();
            let is_user = blocks.first().is_some_and(|(it, ..)| it.locator.file >= Oid::FIRST_USER);
            let count = counts.entry((header.kind().index(), is_user)).or_insert(0);
            *count += 1;
            if *count <= if is_user && name == VARIETY { 6 } else { 2 } {
                pieces.push(piece(bytes));
            }
            if matches!(header.kind(), Kind::COMMIT | Kind::COMMIT_PREPARED) {
                let flags = (major + seeds.len() % 2 * 8) as u16;
                let filler = [0, 8000, 16_200][seeds.len() % 3];
                let setup = [flags, filler, 4000, 0, 0].map(u16::to_le_bytes);
                seeds.push(join(setup.as_flattened(), pieces.drain(..)));
                counts.clear();
            }
        }
    }
    seeds
}

fuzz_target!(init: start(seeds), |input: &[u8]| run(input));
