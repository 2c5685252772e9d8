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
///
/// Returns whether it could name them all. One that it has dropped since is kept until that drop.
pub fn find_empty_files(
    state_dir: &Path,
    source: &ConnInfo,
    databases: &[(Oid, String)],
    tracker: &mut Tracker,
) -> Result<bool> {
    let mut doubtful = BTreeMap::<Oid, Vec<Locator>>::new();
    for (file, _) in tracker.files().filter(|&(_, keep)| keep == Keep::Catalog) {
        doubtful.entry(file.database).or_default().push(file);
    }
    let mut names_all = true;
    for (oid, name) in databases {
        let Some(files) = doubtful.remove(oid) else { continue };
        let relations = seed::relations_of(&source.with_database(name), &files)?;
        names_all &= relations.len() == files.len();
        for (file, relation) in relations {
            tracker.set_file(file, Keep::of_relation(relation));
        }
    }
    for (tablespace, database) in datadir::database_homes(&state_dir.join(DATA_DIR))? {
        for file in Oid::STATISTICS_TABLES.into_iter().chain(Oid::STATISTICS_INDEXES) {
            tracker.set_file(Locator { tablespace, database, file }, Keep::of_relation(file));
        }
    }
    // Shared catalogs belong to no database. Any others left are a dropped database's.
    Ok(names_all && doubtful.keys().all(|database| !database.is_some()))
}
