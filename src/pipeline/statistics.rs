//! Finds the files that the shadow must keep empty, before it gets a WAL of its own.

use std::collections::BTreeMap;
use std::path::Path;

use crate::error::Result;
use crate::pgwire::ConnInfo;
use crate::pump::{Keep, Tracker};
use crate::shadow::{DATA_DIR, datadir};
use crate::source::seed;
use crate::wal::{Locator, Oid};

/// Adds the planner's statistics of each database to the tracker. Earlier releases kept their pages,
/// and some of a user's indexes too, as a catalog's: the source says which files those are.
pub fn find_empty_files(
    state_dir: &Path,
    source: &ConnInfo,
    databases: &[(Oid, String)],
    tracker: &mut Tracker,
) -> Result<()> {
    let mut doubtful = BTreeMap::<Oid, Vec<Locator>>::new();
    for (file, _) in tracker.files().filter(|&(_, keep)| keep == Keep::Catalog) {
        doubtful.entry(file.database).or_default().push(file);
    }
    for (oid, name) in databases {
        let Some(files) = doubtful.get(oid) else { continue };
        for (file, relation) in seed::relations_of(&source.with_database(name), files)? {
            tracker.set_file(file, Keep::of_relation(relation));
        }
    }
    for (tablespace, database) in datadir::database_homes(&state_dir.join(DATA_DIR))? {
        for file in Oid::STATISTICS_TABLES.into_iter().chain(Oid::STATISTICS_INDEXES) {
            tracker.set_file(Locator { tablespace, database, file }, Keep::of_relation(file));
        }
    }
    Ok(())
}
