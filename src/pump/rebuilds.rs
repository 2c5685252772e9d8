//! Tells whose the files are that a transaction makes while it has locked a catalog.
//!
//! A file's creation does not say. But the invalidations that end the same command do, and a
//! catalog's new file gets no page before them. Until then the shadow has the file, empty.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::files::{Keep, KeptFiles};
use super::trees::{Tree, Trees};
use crate::wal::xact::Invalidations;
use crate::wal::{Locator, Oid, Xid, name_hash};

const PG_CATALOG: Oid = Oid(11);
const PG_TOAST: Oid = Oid(99);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Rebuilds {
    /// Each with its top-level transaction. A fresh savepoint has no xid to name one by.
    undecided: BTreeMap<Locator, Xid>,
}

impl Rebuilds {
    pub fn created(&mut self, locator: Locator, top: Xid) {
        self.undecided.insert(locator, top);
    }

    /// The file is dropped, or has a page and so stays what it is.
    #[inline(never)]
    pub fn forget(&mut self, file: Locator) {
        self.undecided.remove(&file);
    }

    /// Learns from the end of a command of `top`. Returns the files that proved to be empty indexes.
    pub fn invalidated(
        &mut self,
        messages: Invalidations<'_>,
        top: Xid,
        trees: &mut Trees,
        files: &mut KeptFiles,
    ) -> Vec<Locator> {
        if !self.undecided.is_empty() && !trees.any_rewrote_catalog() {
            self.undecided.clear();
        }
        let (mut tree, mut empty_indexes) =
            (trees.get(top).filter(|tree| tree.locked_catalog), Vec::new());
        self.undecided.retain(|&locator, &mut creator| {
            // A new relation's first file has the relation's own number.
            let is_new = messages.relations().any(|oid| oid == locator.file);
            // Without an xid it may be another transaction's, and so stays open to correction.
            let is_guess = !is_new && !creator.is_some();
            let as_catalog = match tree.as_deref_mut() {
                _ if creator.is_some() && creator != top => return true,
                _ if is_guess && files.why(locator) != Some(Keep::Empty) => return true,
                Some(tree) if is_new => of_new_relation(locator.file, messages, tree),
                Some(_) => of_older_relation(messages),
                None => None,
            };
            if as_catalog.is_some() || files.why(locator) != Some(Keep::ShadowRelation) {
                files.insert(locator, as_catalog.unwrap_or(Keep::Empty));
            }
            empty_indexes.extend((as_catalog == Some(Keep::EmptyIndex)).then_some(locator));
            is_guess
        });
        empty_indexes
    }
}

/// A rewrite fills `pg_temp_<catalog>`, with a TOAST table of its own. All else is a user's.
fn of_new_relation(oid: Oid, messages: Invalidations<'_>, tree: &mut Tree) -> Option<Keep> {
    let is_named = |name: &str, schema| messages.include_hash(name_hash::of_relation(name, schema));
    let is_rewritten = |catalog: &&Oid| {
        [PG_CATALOG, PG_TOAST].iter().any(|&schema| is_named(&format!("pg_temp_{catalog}"), schema))
    };
    if let Some(&catalog) = tree.owned.range(..Oid::FIRST_USER).find(is_rewritten) {
        return Some(tree.last_rewrite.insert((oid, Keep::of_relation(catalog))).1);
    }
    let (heap, keep) = tree.last_rewrite?;
    if is_named(&format!("pg_toast_{heap}_index"), PG_TOAST) {
        return Some(if keep.has_pages() { keep } else { Keep::EmptyIndex });
    }
    is_named(&format!("pg_toast_{heap}"), PG_TOAST).then_some(keep)
}

/// REINDEX and TRUNCATE name the relation that gets the file. In doubt its pages are kept.
fn of_older_relation(messages: Invalidations<'_>) -> Option<Keep> {
    let catalogs = messages.relations().filter(|&oid| oid.is_some() && oid < Oid::FIRST_USER);
    catalogs.map(Keep::of_relation).max_by_key(|&it| (it == Keep::Catalog, it == Keep::EmptyIndex))
}
