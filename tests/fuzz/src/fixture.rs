//! The captured WAL and descriptors in `fixtures/`, from which seeds are made.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use walpump::catalog::{Catalog, Catalogs, Entry, Event, LOG_FILE, LogContents, ObjectId};
use walpump::source::segments::WalDir;
use walpump::wal::frame::{Framer, Records, Rejected, Span};
use walpump::wal::page::Cluster;
use walpump::wal::{Lsn, Xid};

pub const VARIETY: &str = "variety";

fn dir(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures").join(name)
}

pub struct Wal {
    pub cluster: Cluster,
    pub start: Lsn,
    pub bytes: Vec<u8>,
}

impl Wal {
    pub fn read(name: &str) -> Self {
        let dir = WalDir::open(&dir(name)).unwrap();
        let (mut reader, mut bytes) = (dir.reader(dir.start()), Vec::new());
        let mut buffer = vec![0; 1 << 20];
        while let count @ 1.. = reader.fill(&mut buffer).unwrap() {
            bytes.extend_from_slice(&buffer[..count]);
        }
        Self { cluster: dir.cluster(), start: dir.start(), bytes }
    }

    pub fn records(mut self) -> Vec<Vec<u8>> {
        let mut records = Collect(Vec::new());
        Framer::new(self.cluster, self.start, None).walk(&mut self.bytes, &mut records).unwrap();
        records.0
    }
}

struct Collect(Vec<Vec<u8>>);

impl Records for Collect {
    fn record(&mut self, bytes: &mut [u8], _span: Span) -> Result<(), Rejected> {
        self.0.push(bytes.to_vec());
        Ok(())
    }
}

pub fn log() -> LogContents {
    LogContents::read(&dir(VARIETY).join(LOG_FILE)).unwrap()
}

/// The fixture's one database after these entries.
pub fn catalog(entries: &[Entry]) -> Catalog {
    let mut catalogs = Catalogs::default();
    entries.iter().for_each(|entry| catalogs.apply(entry.clone()));
    catalogs.databases.pop_first().unwrap().1.catalog
}

/// The entries that begin a log at `at`, with only `roots` and what they reach.
pub fn opening(catalog: &Catalog, at: Lsn, roots: impl Iterator<Item = ObjectId>) -> Vec<Entry> {
    let ids: BTreeSet<_> = roots.flat_map(|id| catalog.reach(id)).collect();
    let objects = ids.into_iter().map(|id| (id, catalog.get(id).cloned())).collect();
    let attach = Event::Attach { database: catalog.database.clone(), horizon: Xid(3), objects };
    let database = catalog.database.oid;
    [attach, Event::Start { from: at }].map(|event| Entry { at, database, event }).into()
}
