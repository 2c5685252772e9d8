//! Shadow relations: which relations are kept, and which new files are theirs.
//!
//! A file's creation does not say whose it is, but the invalidations that end the same command do.
//! So the creation is withheld, and takes the place of those invalidations if the file is wanted.
//! A file is thus replayed whole or not at all: an empty or stale one would read as wrong rows.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::files::{Keep, KeptFiles};
use super::trees::Trees;
use crate::wal::cluster_records::{CreateFile, INIT_FORK, Lock, MAIN_FORK};
use crate::wal::xact::Invalidated;
use crate::wal::{Locator, Oid, Xid};

/// A database, and a relation in it.
pub type RelationId = (Oid, Oid);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct NewFile {
    /// None if the creator had no xid yet, as with CREATE INDEX or a fresh savepoint.
    top: Xid,
    logged: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ShadowRelations {
    /// Tables, their partitioned parents, indexes and TOAST.
    relations: Arc<BTreeSet<RelationId>>,
    /// Files that no invalidation has followed yet.
    unsettled: BTreeMap<Locator, NewFile>,
}

impl ShadowRelations {
    pub fn new(relations: BTreeSet<RelationId>) -> Self {
        Self { relations: Arc::new(relations), unsettled: BTreeMap::new() }
    }

    pub fn has(&self, relation: RelationId) -> bool {
        self.relations.contains(&relation)
    }

    /// Returns whether the lock is on a shadow relation.
    pub fn locked(&mut self, lock: &Lock, top: Xid) -> bool {
        // A new relation's first file has the relation's own number.
        for (locator, file) in &mut self.unsettled {
            if (locator.database, locator.file) == (lock.database, lock.relation) {
                file.top = top;
            }
        }
        self.has((lock.database, lock.relation))
    }

    /// Call it after the record has its verdict: this may keep the file's later pages, but the
    /// creation itself is withheld.
    pub fn created(&mut self, create: &CreateFile, xid: Xid, trees: &Trees, files: &mut KeptFiles) {
        let &CreateFile { locator, fork } = create;
        let in_database = (locator.database, Oid::NONE)..=(locator.database, Oid(u32::MAX));
        if ![MAIN_FORK, INIT_FORK].contains(&fork)
            || self.relations.range(in_database).next().is_none()
            || files.why(locator) == Some(Keep::ShadowRelation)
        {
            return;
        }
        let (top, logged) = (trees.top(xid), fork == MAIN_FORK);
        self.unsettled.insert(locator, NewFile { top, logged });
        // SET TABLESPACE fills the file before anything is invalidated.
        if logged
            && trees.may_rewrite_shadow_relation(top, locator.database)
            && !files.keeps(locator)
        {
            files.insert(locator, Keep::ShadowRelation);
        }
    }

    /// Learns from the end of a command. Returns a file for the shadow to make.
    pub fn invalidated(
        &mut self,
        objects: impl Iterator<Item = (Oid, Invalidated)>,
        top: Xid,
        trees: &Trees,
        files: &mut KeptFiles,
    ) -> Option<Locator> {
        if self.relations.is_empty() && self.unsettled.is_empty() {
            return None;
        }
        let (mut named, mut partitioned) = (BTreeSet::new(), Vec::new());
        for (database, object) in objects {
            match object {
                Invalidated::Relation(oid) => _ = named.insert((database, oid)),
                Invalidated::PartitionKey(oid) => partitioned.push((database, oid)),
                Invalidated::Index(_)
                | Invalidated::Type(_)
                | Invalidated::Schema(_)
                | Invalidated::EnumLabel(_) => {}
            }
        }
        // A new partition that is itself partitioned has no file to show it.
        if !partitioned.is_empty() && named.iter().any(|&relation| self.has(relation)) {
            Arc::make_mut(&mut self.relations).extend(partitioned);
        }
        self.settle(&named, top, trees, files)
    }

    fn settle(
        &mut self,
        named: &BTreeSet<RelationId>,
        top: Xid,
        trees: &Trees,
        files: &mut KeptFiles,
    ) -> Option<Locator> {
        let &(database, _) = named.first()?;
        let names_shadow_relation = named.iter().any(|&relation| self.has(relation));
        let is_rewriting = trees.may_rewrite_shadow_relation(top, database);
        let is_new = |locator: &Locator| named.contains(&(locator.database, locator.file));
        let own = |locator: &Locator, file: &mut NewFile| file.top == top || is_new(locator);
        let mut settled: Vec<_> = self.unsettled.extract_if(.., own).collect();
        if settled.is_empty() && names_shadow_relation && is_rewriting {
            let unowned = |&locator: &Locator, file: &mut NewFile| {
                !file.top.is_some() && locator.database == database && files.keeps(locator)
            };
            settled.extend(self.unsettled.extract_if(.., unowned).take(1));
        }
        let mut made = None;
        for (locator, file) in settled {
            let wanted = match is_new(&locator) {
                // It has no page yet. A rewrite's target looks like any new table until the swap.
                true => names_shadow_relation || is_rewriting,
                false => names_shadow_relation && files.keeps(locator),
            };
            if wanted && is_new(&locator) {
                Arc::make_mut(&mut self.relations).insert((locator.database, locator.file));
            }
            if wanted && file.logged {
                files.insert(locator, Keep::ShadowRelation);
                made = Some(locator);
            } else if files.why(locator) == Some(Keep::ShadowRelation)
                && !trees.has_copied(top, locator.file)
            {
                files.remove(locator);
            }
        }
        made
    }

    pub fn file_dropped(&mut self, locator: Locator) {
        self.unsettled.remove(&locator);
    }

    pub fn relation_dropped(&mut self, relation: RelationId) {
        if self.has(relation) {
            Arc::make_mut(&mut self.relations).remove(&relation);
        }
    }

    /// Forgets the files of transactions that a crash of the source cut short.
    pub fn expire(&mut self, oldest_running: Xid) {
        self.unsettled.retain(|_, file| !file.top.is_some() || !file.top.precedes(oldest_running));
    }
}
