//! The files that the shadow keeps although their numbers are in the user range, and those that
//! it keeps without their pages.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::wal::cluster_records::Directory;
use crate::wal::{Locator, Oid};

const FILTER_WORDS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Keep {
    /// A catalog that VACUUM FULL, CLUSTER or REINDEX has moved.
    Catalog,
    /// A file of a table in `shadow_rels`.
    ShadowRelation,
    /// The shadow has the file, but none of its pages, which may hold user data.
    Empty,
    /// Likewise, but with the one page that makes it a valid B-tree.
    EmptyIndex,
}

impl Keep {
    /// For a file that is known to be this relation's.
    pub fn of_relation(oid: Oid) -> Self {
        match oid {
            _ if oid.is_shadow_catalog() => Self::Catalog,
            _ if Oid::STATISTICS_INDEXES.contains(&oid) => Self::EmptyIndex,
            _ => Self::Empty,
        }
    }

    pub fn has_pages(self) -> bool {
        matches!(self, Self::Catalog | Self::ShadowRelation)
    }
}

type Files = BTreeMap<Locator, Keep>;

/// Cheap to clone: a mark is made every segment, and files seldom change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Files", into = "Files")]
pub(super) struct KeptFiles(Arc<Inner>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Inner {
    /// One bit per low 16 bits of a file number, so that a user file seldom needs the map.
    filter: [u64; FILTER_WORDS],
    files: Files,
}

#[inline(always)]
fn filter_bit(file: Oid) -> (usize, u64) {
    (file.0 as usize / 64 % FILTER_WORDS, 1 << (file.0 % 64))
}

impl From<Files> for KeptFiles {
    fn from(files: Files) -> Self {
        let mut filter = [0; FILTER_WORDS];
        for (word, bit) in files.keys().map(|locator| filter_bit(locator.file)) {
            filter[word] |= bit;
        }
        Self(Arc::new(Inner { filter, files }))
    }
}

impl From<KeptFiles> for Files {
    fn from(kept: KeptFiles) -> Self {
        kept.0.files.clone()
    }
}

impl KeptFiles {
    /// Whether the shadow keeps the file's pages.
    #[inline(always)]
    pub fn keeps(&self, locator: Locator) -> bool {
        if locator.file < Oid::FIRST_USER {
            return locator.file.is_shadow_catalog();
        }
        let (word, bit) = filter_bit(locator.file);
        self.0.filter[word] & bit != 0
            && self.lists(locator.tablespace, locator.database, locator.file)
    }

    /// Takes the fields, so that the caller's locator can stay in registers.
    #[cold]
    #[inline(never)]
    fn lists(&self, tablespace: Oid, database: Oid, file: Oid) -> bool {
        self.why(Locator { tablespace, database, file }).is_some_and(Keep::has_pages)
    }

    #[inline(never)]
    pub fn why(&self, locator: Locator) -> Option<Keep> {
        self.0.files.get(&locator).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Locator, Keep)> {
        self.0.files.iter().map(|(&locator, &keep)| (locator, keep))
    }

    /// How a file of this number is kept in any database, unless as a shadow relation's.
    pub fn why_anywhere(&self, file: Oid) -> Option<Keep> {
        let is_it = |&(it, keep): &(Locator, _)| it.file == file && keep != Keep::ShadowRelation;
        self.iter().find(is_it).map(|(_, keep)| keep)
    }

    pub fn empty_files(&self) -> Vec<(Locator, Keep)> {
        self.iter().filter(|(_, keep)| !keep.has_pages()).collect()
    }

    pub fn insert(&mut self, locator: Locator, keep: Keep) {
        let (inner, (word, bit)) = (Arc::make_mut(&mut self.0), filter_bit(locator.file));
        inner.filter[word] |= bit;
        inner.files.insert(locator, keep);
    }

    pub fn remove(&mut self, locator: Locator) {
        if self.why(locator).is_some() {
            self.retain(|kept| kept != locator);
        }
    }

    pub fn retain(&mut self, keep: impl Fn(Locator) -> bool) {
        *self = self.iter().filter(|&(locator, _)| keep(locator)).collect::<Files>().into();
    }

    /// The shadow copies the directory as it has it, so what was kept there is kept in the copy.
    pub fn copy_directory(&mut self, source: Directory, target: Directory) {
        let Directory { database, tablespace } = target;
        for (&locator, &keep) in &self.clone().0.files {
            if Directory::of(locator) == source {
                self.insert(Locator { tablespace, database, ..locator }, keep);
            }
        }
    }
}
