//! The descriptor log: read, retold, restated, built into tables, and used to decode the fixture.
//!
//! Each piece is the body of a frame, which gets its length and checksums here. The last piece is
//! left as it is, for a torn tail.
#![no_main]

use std::fs;
use std::sync::{Arc, LazyLock};

use libfuzzer_sys::fuzz_target;
use walpump::catalog::{
    Blindness, Catalog, Catalogs, Change, DescriptorLog, Entry, Event, LogContents, LogHeader,
    history,
};
use walpump::pump::{Batch, Chunk, Mark, Pump, Tracker};
use walpump::telemetry::PumpStats;
use walpump::wal::page::Cluster;
use walpump::wal::{Lsn, Xid};
use walpump_fuzz::fixture::{self, VARIETY, Wal};
use walpump_fuzz::{build_tables, decode, join, queue, scratch, split, start, worker};

/// The fixture's WAL, as the decoder gets it.
static PUMPED: LazyLock<(Cluster, Lsn, Arc<Batch>)> = LazyLock::new(|| {
    let Wal { cluster, start, bytes } = Wal::read(VARIETY);
    let (queue, batches) = queue(cluster, start);
    let mark = Mark { cursor: None, first_page: start, tracker: Tracker::new([]) };
    let (mut pump, mut chunk) = (Pump::new(cluster, mark, queue), Chunk::default());
    let mut rest = &bytes[..];
    while !rest.is_empty() {
        chunk.clear();
        rest = chunk.push(rest);
        pump.process(&mut chunk, &mut PumpStats::default()).unwrap();
    }
    pump.flush().unwrap();
    (cluster, start, batches.recv().unwrap())
});

fn file_of(input: &[u8]) -> Vec<u8> {
    let (header, mut entries) = split(input);
    let (mut file, tail) = (b"walpump descriptors 2\n".to_vec(), entries.pop());
    for body in [header].into_iter().chain(entries) {
        let length = body.len() as u32;
        let [of_length, of_body] = [&length.to_le_bytes()[..], body].map(crc_fast::crc32_iscsi);
        file.extend([length, of_length, of_body].map(u32::to_le_bytes).as_flattened());
        file.extend(body);
    }
    file.extend(tail.unwrap_or_default());
    file
}

fn check_restated(catalogs: &Catalogs) {
    let mut again = Catalogs::default();
    catalogs.restate(Lsn::NONE).into_iter().for_each(|entry| again.apply(entry));
    for (oid, followed) in &catalogs.databases {
        let (before, after) = (&followed.catalog, &again.databases[oid].catalog);
        assert_eq!(before.objects().count(), after.objects().count());
        assert!(before.objects().all(|(id, object)| after.get(id) == Some(object)));
    }
}

fn run(input: &[u8]) {
    let path = scratch("descriptors.log");
    fs::write(&path, file_of(input)).unwrap();
    let Ok(contents) = LogContents::read(&path) else { return };
    for table in history::known_tables(&contents.entries).iter().take(2) {
        history::periods(&contents.entries, table);
    }
    let log = DescriptorLog::read_only(&path).unwrap();
    check_restated(&log.head().catalogs);
    log.head().catalogs.databases.values().for_each(|followed| build_tables(&followed.catalog));

    let (cluster, start, batch) = &*PUMPED;
    if log.header.cluster == *cluster
        && let Ok(mut worker) = worker(log, *start)
    {
        decode(&mut worker, Arc::clone(batch));
    }
}

fn changes(entry: &Entry) -> Vec<Change> {
    match &entry.event {
        Event::Command { own, discovered, .. } => [&discovered[..], own].concat(),
        Event::Commit { changes, .. } => changes.clone(),
        _ => Vec::new(),
    }
}

/// A transaction's entries as they are, as the fence would have them, and as a blind span.
fn variants(entries: &[Entry], after: &Catalog) -> [Vec<Entry>; 3] {
    let (commit, cause) = (entries.last().unwrap(), "a test".to_owned());
    let Event::Commit { top, first_touch, .. } = commit.event else { unreachable!() };
    let all = entries.iter().flat_map(changes).map(|(id, _)| (id, after.get(id).cloned()));
    let whole = |top| Event::Commit { top, first_touch, changes: all.clone().collect() };
    let fenced = Event::Fenced { top, xid: top, cause: cause.clone() };
    let blind = Event::Blind { top, blindness: Blindness { cause, relations: None } };
    let later = [blind, whole(Xid::NONE), Event::Moved(after.database.clone()), Event::Dropped];
    let entry = |at, event| Entry { at, database: commit.database, event };
    [
        entries.to_vec(),
        vec![entry(entries[0].at, fenced), entry(commit.at, whole(top))],
        later.into_iter().zip(0..).map(|(event, n)| entry(commit.at + 1000 * n, event)).collect(),
    ]
}

/// A short log for each transaction of the fixture that changed a descriptor.
fn seeds() -> Vec<Vec<u8>> {
    let LogContents { header, mut entries, .. } = fixture::log();
    entries.retain(|entry| entry.event != Event::Covered);
    let is_started = |entry: &Entry| matches!(entry.event, Event::Start { .. });
    let (mut seeds, mut first) = (Vec::new(), entries.iter().position(is_started).unwrap() + 1);
    let is_commit = |entry: &Entry| matches!(entry.event, Event::Commit { .. });
    for transaction in entries[first..].split_inclusive(is_commit) {
        let (before, from) = (fixture::catalog(&entries[..first]), entries[first - 1].at);
        first += transaction.len();
        let after = fixture::catalog(&entries[..first]);
        let changed = transaction.iter().flat_map(changes).map(|(id, _)| id);
        let roots = changed.flat_map(|id| after.reach(id)).filter(|&id| before.get(id).is_some());
        let opening = fixture::opening(&before, from, roots);
        let header = postcard::to_stdvec(&LogHeader { from, ..header }).unwrap();
        for variant in variants(transaction, &after) {
            let bodies = opening.iter().chain(&variant).map(|it| postcard::to_stdvec(it).unwrap());
            seeds.push(join(&header, bodies.chain([Vec::new()])));
        }
    }
    seeds
}

fuzz_target!(init: start(seeds), |input: &[u8]| run(input));
