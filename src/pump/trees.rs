//! Open transaction trees: which subtransaction belongs to whom, and what each tree did to catalogs.

use std::collections::BTreeSet;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::{Boundary, BoundaryKind, Changes, Keep};
use crate::savepoint;
use crate::stored::since;
use crate::wal::xact::{Invalidated, Invalidations, Outcome};
use crate::wal::{Lsn, Major, Oid, Xid};

/// A tree that has locked a relation, created a file or written to a catalog.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Tree {
    /// It locked a catalog exclusively, so the files it creates may be that catalog's.
    pub locked_catalog: bool,
    pub rewrote_catalog: bool,
    /// It locked a shadow relation of this database exclusively, and so may give it new files.
    pub locked_shadow_relation_in: Oid,
    /// It is filling this database from a template, through WAL.
    pub new_database: Oid,
    /// Relations that it locked exclusively or created.
    pub owned: BTreeSet<Oid>,
    pub created_file: bool,
    pub copied_files: BTreeSet<Oid>,
    database: Oid,
    /// Oldest first.
    writers: Vec<Xid>,
    first_touch: Lsn,
    /// Changes that no boundary has named yet.
    fresh: Changes,
    /// What each command boundary named, with the xid of the row after it.
    named: Vec<(Xid, Changes)>,
    /// It has written a catalog row since its last invalidations.
    #[serde(deserialize_with = "since::<2, _, _>")]
    command_wrote: bool,
    #[serde(deserialize_with = "since::<2, _, _>")]
    pub locked_user_relation: bool,
    /// The transient table of its latest rewrite of a catalog, and how that is kept.
    #[serde(deserialize_with = "since::<2, _, _>")]
    pub last_rewrite: Option<(Oid, Keep)>,
}

impl Tree {
    pub fn wrote_catalog(&mut self, xid: Xid, at: Lsn) {
        self.command_wrote = true;
        if self.writers.is_empty() {
            self.first_touch = at;
        }
        let older = self.writers.partition_point(|writer| writer.precedes(xid));
        if self.writers.get(older) != Some(&xid) {
            self.writers.insert(older, xid);
        }
    }

    /// Whether the messages name only older indexes, as those of an `UPDATE` of `pg_index` do.
    fn edits_indexes(&self, major: Major, messages: Invalidations<'_>) -> bool {
        let (mut indexes, mut relations) = (BTreeSet::new(), BTreeSet::new());
        for (_, object) in messages.objects(major) {
            match object {
                Invalidated::Index(oid) if !self.owned.contains(&oid) => _ = indexes.insert(oid),
                Invalidated::Relation(oid) => _ = relations.insert(oid),
                _ => {}
            }
        }
        !indexes.is_empty() && indexes == relations
    }

    fn boundary(&mut self, kind: BoundaryKind, top: Xid, at: Lsn, changes: Changes) -> Boundary {
        let Self { database, first_touch, .. } = *self;
        let copied_files = std::mem::take(&mut self.copied_files);
        Boundary { kind, at, top, database, changes, first_touch, copied_files }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Trees {
    tops: HashMap<Xid, Xid>,
    trees: HashMap<Xid, Tree>,
    /// New files whose creation record had no xid, until a tree names them.
    unclaimed_files: BTreeSet<Oid>,
}

impl Trees {
    /// About how many entries a clone copies.
    pub fn weight(&self) -> usize {
        let tree = |tree: &Tree| 1 + tree.owned.len() + tree.writers.len() + 8 * tree.named.len();
        self.tops.len() + self.trees.values().map(tree).sum::<usize>()
    }

    #[inline(never)]
    pub fn link(&mut self, subxid: Xid, top: Xid) {
        self.tops.insert(subxid, top);
    }

    #[inline(always)]
    pub fn top(&self, xid: Xid) -> Xid {
        if self.tops.is_empty() { xid } else { self.tops.get(&xid).copied().unwrap_or(xid) }
    }

    /// The subtransactions that have written to WAL and not ended, by top-level transaction.
    pub fn open_subxids(&self) -> HashMap<Xid, Vec<Xid>> {
        let mut subxids = HashMap::<_, Vec<_>>::default();
        self.tops.iter().for_each(|(&subxid, &top)| subxids.entry(top).or_default().push(subxid));
        subxids
    }

    #[inline(always)]
    pub fn all_clean(&self) -> bool {
        self.trees.is_empty()
    }

    pub fn get(&mut self, xid: Xid) -> Option<&mut Tree> {
        self.trees.get_mut(&self.top(xid))
    }

    pub fn open(&mut self, xid: Xid) -> &mut Tree {
        self.trees.entry(self.top(xid)).or_default()
    }

    /// Without an xid, any open tree may be the one.
    pub fn may_rewrite_shadow_relation(&self, top: Xid, database: Oid) -> bool {
        let has_locked = |tree: &Tree| tree.locked_shadow_relation_in == database;
        match top.is_some() {
            true => self.trees.get(&top).is_some_and(has_locked),
            false => self.trees.values().any(has_locked),
        }
    }

    pub fn any_rewrote_catalog(&self) -> bool {
        self.trees.values().any(|tree| tree.rewrote_catalog)
    }

    fn is_unclaimed(&self, file: Oid) -> bool {
        self.unclaimed_files.contains(&file)
    }

    pub fn has_copied(&self, top: Xid, file: Oid) -> bool {
        self.trees.get(&top).is_some_and(|tree| tree.copied_files.contains(&file))
    }

    pub fn file_created(&mut self, xid: Xid, file: Oid) {
        if xid.is_some() {
            let tree = self.open(xid);
            tree.created_file = true;
            tree.owned.insert(file);
        } else {
            self.unclaimed_files.insert(file);
        }
    }

    /// A subtransaction has no xid until it writes a row or takes a new lock. Its tree is then open
    /// already, and may be any. The others come to no harm, as the file is none of theirs.
    fn for_author(&mut self, xid: Xid, note: impl Fn(&mut Tree)) {
        match xid.is_some() {
            true => self.get(xid).into_iter().for_each(note),
            false => self.trees.values_mut().for_each(note),
        }
    }

    pub fn unlogged_file_created(&mut self, xid: Xid) {
        self.for_author(xid, |tree| tree.fresh.created_unlogged_file = true);
    }

    #[inline(never)]
    pub fn image_written(&mut self, xid: Xid, file: Oid) {
        if xid.is_some() || self.is_unclaimed(file) {
            self.for_author(xid, |tree| _ = tree.copied_files.insert(file));
        }
    }

    pub fn file_dropped(&mut self, file: Oid) {
        self.unclaimed_files.remove(&file);
    }

    pub fn invalidated(&mut self, major: Major, xid: Xid, messages: Invalidations<'_>) {
        let top = self.top(xid);
        let tree = self.trees.get_mut(&top).filter(|tree| !tree.writers.is_empty());
        let Some(tree) = tree else { return };
        // A command can change a table with no exclusive lock, as DROP INDEX CONCURRENTLY does.
        // ANALYZE and VACUUM name tables too, but write no catalog row other than statistics: they
        // update `pg_class` in place.
        let may_alter =
            std::mem::take(&mut tree.command_wrote) && !messages.include_statistics(major);
        tree.fresh.edited_index |= may_alter && tree.edits_indexes(major, messages);
        for (database, object) in messages.objects(major) {
            tree.database = database;
            match object {
                Invalidated::Relation(oid) => {
                    // A new relation's first file has the relation's own number.
                    if self.unclaimed_files.remove(&oid) {
                        tree.created_file = true;
                        tree.owned.insert(oid);
                    }
                    // A new index can become a table's key under a weaker lock.
                    let is_suspect = (may_alter || tree.created_file) && oid >= Oid::FIRST_USER;
                    if is_suspect || tree.owned.contains(&oid) {
                        tree.fresh.relations.insert(oid);
                        tree.fresh.created_file |= tree.created_file;
                    }
                }
                Invalidated::Type(oid) => _ = tree.fresh.types.insert(oid),
                Invalidated::Schema(oid) => _ = tree.fresh.schemas.insert(oid),
                Invalidated::EnumLabel(oid) => _ = tree.fresh.labels.insert(oid),
                Invalidated::Index(_) | Invalidated::PartitionKey(_) => {}
            }
        }
    }

    /// The boundary that must come before a row of `xid`, if its tree has changed catalogs.
    #[inline(never)]
    pub fn before_row(&mut self, xid: Xid, at: Lsn) -> Option<Boundary> {
        let top = self.top(xid);
        let tree = self.trees.get_mut(&top).filter(|tree| !tree.fresh.is_empty())?;
        let changes = std::mem::take(&mut tree.fresh);
        tree.named.push((xid, changes.clone()));
        let (writers, rewrote_catalog) = (tree.writers.clone(), tree.rewrote_catalog);
        let kind = BoundaryKind::Command { xid, writers, rewrote_catalog };
        Some(tree.boundary(kind, top, at, changes))
    }

    #[inline]
    pub fn commit(&mut self, major: Major, commit: &Outcome<'_>, end: Lsn) -> Option<Boundary> {
        commit.subxids().for_each(|subxid| _ = self.tops.remove(&subxid));
        if self.all_clean() && commit.invalidations.is_empty() {
            return None;
        }
        if self.get(commit.xid).is_some_and(|tree| tree.named.is_empty()) {
            self.invalidated(major, commit.xid, commit.invalidations);
        }
        let mut tree = self.trees.remove(&commit.xid).unwrap_or_default();
        if commit.invalidations.is_empty() && tree.named.is_empty() {
            return None;
        }
        // Also when no change is known: the tree may have begun before the pump first did.
        tree.database = commit.database;
        let mut earlier = Changes::default();
        tree.named.iter().for_each(|(_, changes)| earlier.merge(changes));
        let changes = std::mem::take(&mut tree.fresh);
        Some(tree.boundary(BoundaryKind::Commit { earlier }, commit.xid, end, changes))
    }

    /// Returns the top-level transaction, and a boundary if timeline entries go with the abort.
    pub fn abort(&mut self, abort: &Outcome<'_>, end: Lsn) -> (Xid, Option<Boundary>) {
        // A subtransaction that wrote only through its children has no link of its own.
        let links = abort.subxids().chain([abort.xid]).filter_map(|xid| self.tops.remove(&xid));
        let top = links.last().unwrap_or(abort.xid);
        (top, self.unwind(top, abort.xid, end))
    }

    /// Takes back what `xid` and its subtransactions did. The next boundary names it all again.
    fn unwind(&mut self, top: Xid, xid: Xid, at: Lsn) -> Option<Boundary> {
        let tree = self.trees.get_mut(&top)?;
        let mut dropped = false;
        for (_, changes) in savepoint::roll_back(&mut tree.named, xid, |&(row, _)| row) {
            tree.fresh.merge(&changes);
            dropped = true;
        }
        savepoint::roll_back(&mut tree.writers, xid, |&writer| writer);
        let kind = BoundaryKind::Abort { xid };
        let boundary = dropped.then(|| tree.boundary(kind, top, at, Changes::default()));
        if xid == top {
            self.trees.remove(&top);
        }
        boundary
    }

    /// Ends the trees that a crash of the source left with neither commit nor abort.
    pub fn expire(&mut self, oldest_running: Xid, at: Lsn) -> Vec<Boundary> {
        self.tops.retain(|_, top| !top.precedes(oldest_running));
        let mut lost: Vec<_> =
            self.trees.keys().copied().filter(|top| top.precedes(oldest_running)).collect();
        lost.sort_by_key(|top| top.0);
        lost.into_iter().filter_map(|top| self.unwind(top, top, at)).collect()
    }
}
