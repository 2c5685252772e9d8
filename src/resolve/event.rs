//! What the resolver tells a subscriber, and what it asks of one.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;

use super::descriptors::Descriptors;
use crate::decode::{Message, Row, Stamp, TableId};
use crate::error::{Error, Result};
use crate::pump::Boundary;
use crate::telemetry::RowSkip;
use crate::wal::{Locator, Lsn, Oid};

/// Events borrow their rows from the pump's batch or the reorder buffer, so none is copied.
pub enum Event<'a, Route> {
    /// Starts a transaction. `alters` says whether it may change a table's descriptor or file.
    Begin {
        database: Oid,
        stamp: Stamp,
        alters: &'a dyn Fn(Oid) -> bool,
    },
    Row {
        route: &'a Route,
        row: &'a Row<'a>,
    },
    /// The table's rows follow as `Op::Load`, since it is being written anew.
    Rewrite {
        id: TableId,
        file: Oid,
        stamp: Stamp,
    },
    Truncate {
        id: TableId,
        stamp: Stamp,
    },
    /// A row or a truncate of the table is left out, because of its origin.
    SkippedOrigin(TableId),
    /// One that is alone comes between transactions.
    Message(Message<'a>),
    /// The descriptors are still as they were. `Altered` follows at once.
    WillAlter(&'a Alteration<'a>),
    Altered(&'a Alteration<'a>),
    Commit,
}

/// A change to the descriptors of one database.
pub struct Alteration<'a> {
    pub database: Oid,
    /// The relations that are new, changed or gone.
    pub affected: BTreeSet<Oid>,
    pub cause: Cause<'a>,
}

impl Alteration<'_> {
    pub fn tables(&self) -> impl Iterator<Item = TableId> {
        self.affected.iter().map(|&oid| TableId { database: self.database, oid })
    }
}

pub enum Cause<'a> {
    /// A command of the transaction that has begun.
    Command { stamp: Stamp, dropped_roots: Vec<TableId>, files: NewFiles<'a> },
    /// Capture came across committed objects that no table had led it to before.
    Discovery,
    /// No emitted transaction accounts for it: a database starts, or is read afresh.
    /// `ends_blindness`: it stands for commits that could not be captured.
    Capture { ends_blindness: bool },
    /// The database is no longer followed.
    Detachment,
}

/// What the transaction has done with new files so far.
pub struct NewFiles<'a> {
    /// Filled with page images.
    pub copied: &'a BTreeSet<Oid>,
    /// A table may have been made unlogged, emptied and logged again between two boundaries.
    pub has_unlogged: bool,
    pub(super) boundaries: &'a [Arc<Boundary>],
    pub(super) rewritten: &'a BTreeSet<Oid>,
    pub(super) rewritten_behind_fence: &'a HashMap<Locator, Lsn>,
}

impl NewFiles<'_> {
    pub fn is_filled(&self, file: Locator) -> bool {
        self.rewritten.contains(&file.file)
            || self.copied.contains(&file.file)
            || self.rewritten_behind_fence.contains_key(&file)
    }

    /// Whether `new` is a copy of `old` page by page, as SET TABLESPACE makes it. CLUSTER writes page
    /// images too, but into the file of a transient relation, which has that file's number.
    pub fn is_plain_copy(&self, old: Locator, new: Locator) -> bool {
        let mut named = self.boundaries.iter().flat_map(|it| &it.changes.relations);
        old.tablespace != new.tablespace
            && self.copied.contains(&new.file)
            && !named.any(|oid| self.copied.contains(oid))
    }
}

pub trait Subscriber {
    /// Where a table's rows go. The resolver keeps it for each file, so a row costs one lookup.
    type Route;

    fn route(&mut self, at: &Descriptors, id: TableId) -> Result<Result<Self::Route, RowSkip>>;

    /// Whether routes may have changed since it was last asked, which is after each `Begin`.
    fn take_rerouted(&mut self) -> bool;

    fn take(&mut self, at: &Descriptors, event: Event<'_, Self::Route>) -> Result<()>;

    fn follows(&self, id: TableId) -> bool;

    /// Whether it would follow the table, under the name that this has now.
    fn selects(&self, at: &Descriptors, id: TableId) -> bool;

    /// Whether it needs the table's changes in the transaction that has begun.
    fn streams(&self, id: TableId) -> bool;

    /// The table's rows in this transaction cannot be read. `Ok`: it will do without them.
    fn give_up(&mut self, at: &Descriptors, id: TableId, error: Error) -> Result<()>;
}
