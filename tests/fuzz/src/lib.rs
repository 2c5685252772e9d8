//! What the fuzz targets share. An input is pieces between separators, so that a mutation which
//! adds or removes bytes leaves the other pieces whole.

pub mod fixture;
#[path = "../../it/support/wal_writer.rs"]
pub mod wal_writer;

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::Instant;
use std::{env, fs, process};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use walpump::catalog::{Catalog, DescriptorLog, Hierarchy, OutputFunction, Storage};
use walpump::decode::{ForeignPrinter, Table};
use walpump::error::Result;
use walpump::pump::{Batch, Batches, Broadcast, Mark, Queue, Tracker};
use walpump::reorder::Reorder;
use walpump::runtime::Stop;
use walpump::sink::{JsonLines, Target};
use walpump::subscribe::{Options, Position, Surroundings, Worker};
use walpump::wal::page::Cluster;
use walpump::wal::{Lsn, Oid};

const SEPARATOR: &[u8] = b"\xFA\xCE\x1E";
/// The stack is half of what a stage's thread has.
const LIMITS: [(Resource, u64); 2] =
    [(Resource::RLIMIT_DATA, 400 << 20), (Resource::RLIMIT_STACK, 1 << 20)];

/// Writes the seeds if `run` asks for them, and makes a large allocation a crash.
pub fn start(seeds: impl FnOnce() -> Vec<Vec<u8>>) {
    if let Some(corpus) = env::var_os("WALPUMP_FUZZ_CORPUS") {
        for (number, seed) in seeds().into_iter().enumerate() {
            fs::write(Path::new(&corpus).join(format!("seed-{number}")), seed).unwrap();
        }
    }
    for (resource, soft) in LIMITS {
        setrlimit(resource, soft, getrlimit(resource).unwrap().1).unwrap();
    }
}

pub fn scratch(name: &str) -> PathBuf {
    static DIR: LazyLock<PathBuf> = LazyLock::new(|| {
        let parent = env::var_os("WALPUMP_FUZZ_SCRATCH").map_or_else(env::temp_dir, PathBuf::from);
        let dir = parent.join(format!("walpump-fuzz-{}", process::id()));
        fs::create_dir(&dir).unwrap();
        dir
    });
    DIR.join(name)
}

/// The first piece, and the others.
pub fn split(input: &[u8]) -> (&[u8], Vec<&[u8]>) {
    let (mut pieces, mut start) = (Vec::new(), 0);
    for end in memchr::memmem::find_iter(input, SEPARATOR).chain([input.len()]) {
        pieces.push(&input[start..end]);
        start = end + SEPARATOR.len();
    }
    (pieces.remove(0), pieces)
}

pub fn join(first: &[u8], others: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    others.into_iter().fold(first.to_vec(), |all, it| [&all, SEPARATOR, it.as_ref()].concat())
}

/// Takes `N` bytes off the front, with zeros for those that are lacking.
pub fn take<const N: usize>(bytes: &mut &[u8]) -> [u8; N] {
    std::array::from_fn(|_| bytes.split_off_first().copied().unwrap_or(0))
}

/// Prints a value of an extension's type as its own bytes.
pub struct Echo;

impl ForeignPrinter for Echo {
    fn print(&mut self, _: Oid, all: &[(&OutputFunction, Storage, &[u8])]) -> Result<Vec<Vec<u8>>> {
        Ok(all.iter().map(|(.., datum)| datum.to_vec()).collect())
    }
}

/// A queue as a decoder has it, and its batches.
pub fn queue(cluster: Cluster, start: Lsn) -> (Queue, Batches) {
    let (reorder, broadcast) =
        (Reorder::new(cluster.major, scratch(""), start), Arc::<Broadcast>::default());
    let (batches, _) = broadcast.join();
    (Queue::new(&reorder, start, broadcast, Stop::default()), batches)
}

/// As a drain to the null sink has it.
pub fn worker(log: DescriptorLog, start: Lsn) -> Result<Worker> {
    let databases = log.head().catalogs.databases.keys().copied().collect();
    let (header, (notices, inbox)) = (log.header, crossbeam::channel::unbounded());
    let with = Surroundings {
        log: Arc::new(log).reader(),
        reorder: Reorder::new(header.cluster.major, scratch(""), start),
        sink: Box::new(JsonLines::open(Target::Null, None, Box::new(Echo), notices)?),
        notices: inbox,
        copier: None,
        databases,
        loads_at_first: Vec::new(),
        progress: Arc::default(),
        stop: Stop::default(),
    };
    let mark = Mark { cursor: None, first_page: start, tracker: Tracker::new([]) };
    Worker::new(with, &Options::default(), Position::new(mark, header.from), Instant::now())
}

/// False: the batch was refused, as a hostile one should be.
pub fn decode(worker: &mut Worker, batch: Arc<Batch>) -> bool {
    worker.accept(batch) && worker.step(Instant::now(), || true).is_ok()
}

/// Follows every reference that a table has.
pub fn build_tables(catalog: &Catalog) {
    for (oid, _) in catalog.relations() {
        assert!(!catalog.names(oid).is_empty());
        if let [Ok(table), Ok(again)] = [(); 2].map(|()| Table::build(catalog, oid)) {
            assert!(table.prints_old_rows_like(&again) && table.shape() == again.shape());
        }
    }
}
