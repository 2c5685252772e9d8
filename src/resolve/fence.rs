//! The fence: what stands in for a timeline that has no answer.
//!
//! An object takes its state at commit from the first boundary that names it. That is used only if
//! it provably reads every row that follows. Otherwise nothing of the transaction is emitted.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;

use super::descriptors::Descriptors;
use super::event::Subscriber;
use super::steps::{CatalogStep, CatalogSteps};
use crate::advice::TableName;
use crate::catalog::{
    Blindness, Catalog, Change, FileRole, Hierarchy, Object, ObjectId, Relation, ReplicaIdentity,
};
use crate::decode::{self, Table, TableId};
use crate::error::{Error, Result};
use crate::reorder::{Committed, RowRecord};
use crate::wal::heap::{self, RowChange};
use crate::wal::{Locator, Lsn, Oid};

pub(super) struct Fence<'a> {
    pub committed: Committed<'a>,
    pub from: Lsn,
    pub cause: String,
}

/// A followed table that the transaction changes.
struct Changed {
    before: Option<Table>,
    moved: bool,
    /// From here on, updates and deletes surely name their row by the key at commit.
    keyed_from: Lsn,
}

/// `last_named` has the last boundary at which each relation may have changed.
fn keyed_from(
    oid: Oid,
    before: Option<&Table>,
    after: Option<&Relation>,
    last_named: &HashMap<Oid, Lsn>,
) -> Lsn {
    let named = |oid| last_named.get(&oid).copied().unwrap_or(Lsn::NONE);
    match (before.map(|table| &table.relation), after) {
        (Some(old), Some(new)) if (&old.key, old.identity) == (&new.key, new.identity) => Lsn::NONE,
        (None, Some(new))
            if new.identity == ReplicaIdentity::Nothing && new.has_deferrable_key() =>
        {
            Lsn::NONE
        }
        (None, Some(new)) if new.identity != ReplicaIdentity::Full => named(new.key_index),
        _ => named(oid),
    }
}

impl Fence<'_> {
    /// Moves changes from the commit's step to earlier ones, and checks every row against them.
    pub fn complete(
        &self,
        steps: &mut CatalogSteps,
        descriptors: &mut Descriptors,
        subscriber: &mut impl Subscriber,
    ) -> Result<()> {
        let last_named = self.spread(steps);
        let database = self.committed.outcome.database;
        let mut changed = BTreeMap::new();
        for (id, after) in steps.changes() {
            let Some(id) = id.relation().map(|oid| TableId { database, oid }) else { continue };
            let file = |object: &Object| object.relation()?.file;
            let (old, new) =
                (descriptors.relation(id).and_then(|it| it.file), after.as_ref().and_then(file));
            if subscriber.streams(id) || old.is_none() && new.is_some() && !subscriber.follows(id) {
                let before =
                    old.map(|_| Table::build(descriptors.catalog(database), id.oid)).transpose()?;
                let after = after.as_ref().and_then(Object::relation).map(Arc::as_ref);
                let keyed_from = keyed_from(id.oid, before.as_ref(), after, &last_named);
                changed.insert(id.oid, Changed { before, moved: old != new, keyed_from });
            }
        }
        // A rehearsal on the catalog itself, as a copy would cost as much as the catalog is large.
        let mut rehearsal = Rehearsal { descriptors, database, undo: Vec::new() };
        let (mut queue, mut checked) = (steps.queue.clone(), HashMap::default());
        let transients = std::mem::take(&mut steps.rewritten_until);
        let result = self.committed.for_each(|record| {
            if let Some(&until) =
                transients.get(&record.locator).filter(|&&until| record.lsn < until)
            {
                steps.rewritten_until.insert(record.locator, until);
            }
            while let Some(step) = queue.pop_front_if(|step| step.is_before(record.lsn)) {
                rehearsal.apply(step.changes);
                checked.clear();
            }
            let at = &*rehearsal.descriptors;
            while record.lsn + 1 >= self.from
                && let Some((oid, why)) = doubt(at, subscriber, &changed, &mut checked, &record)?
            {
                let (id, before) = (TableId { database, oid }, changed.remove(&oid));
                let before = before.as_ref().and_then(|it| it.before.as_ref());
                subscriber.give_up(at, id, self.ambiguous(at, id, before, record.lsn, why))?;
            }
            Ok(())
        });
        rehearsal.undo();
        steps.skips_unknown_files = true;
        result
    }

    /// Returns the last boundary that names each relation.
    fn spread(&self, steps: &mut CatalogSteps) -> HashMap<Oid, Lsn> {
        let boundaries = &self.committed.transaction.boundaries;
        let (mut first_named, mut last_named) = (HashMap::default(), HashMap::default());
        for boundary in boundaries.iter().filter(|boundary| boundary.order() >= self.from) {
            for &oid in &boundary.changes.relations {
                first_named.entry(oid).or_insert(boundary.order());
                last_named.insert(oid, boundary.order());
            }
        }
        let mut early: BTreeMap<Lsn, Vec<Change>> = BTreeMap::new();
        for (id, object) in std::mem::take(&mut steps.last) {
            let file = object.as_ref().and_then(|object| object.relation()?.file);
            // A rewrite fills a transient table that has the new file's number, and then drops it.
            let transient = file.filter(|file| Some(file.file) != id.relation());
            if let Some((file, &until)) =
                transient.and_then(|it| Some((it, last_named.get(&it.file)?)))
            {
                // The row that follows that boundary is no longer the rewrite's.
                steps.rewritten_until.insert(file, Lsn(until.0 - 1));
            }
            let named = |oid: Option<Oid>| first_named.get(&oid?).copied();
            let at = match (id, &object) {
                (ObjectId::Relation(_), Some(_)) if file.is_none() => Some(self.from),
                (ObjectId::Relation(oid), _) => {
                    // A TOAST table that is rewritten alone is named only by its new file's number.
                    let toast = object.as_ref().and_then(|it| it.relation()?.toast_file);
                    let files = [transient, toast].map(|file| file.map(|it| it.file));
                    files.into_iter().chain([Some(oid)]).filter_map(named).min()
                }
                (_, object) => object.is_some().then_some(self.from),
            };
            at.map_or(&mut steps.last, |at| early.entry(at).or_default()).push((id, object));
        }
        steps.queue.extend(early.into_iter().map(|(at, changes)| CatalogStep { at, changes }));
        last_named
    }

    fn ambiguous(
        &self,
        at: &Descriptors,
        id: TableId,
        before: Option<&Table>,
        lsn: Lsn,
        why: &str,
    ) -> Error {
        let catalog = at.catalog(id.database);
        let database = &catalog.database.name;
        let now = catalog.name(id.oid).map(|(schema, name)| TableName { database, schema, name });
        let unnamed = TableName { database, schema: "?", name: &id.oid.to_string() };
        let table = now.or(before.map(Table::full_name)).unwrap_or(unnamed);
        let Self { committed, cause, .. } = self;
        let first_touch = committed.transaction.boundaries.first().map_or(lsn, |it| it.first_touch);
        Error::permanent(format!(
            "the shape of {table} is ambiguous from {first_touch} to {}, in transaction {}, and the \
             row at {lsn} cannot be read with its shape at commit: {why}. There is no timeline \
             because {cause}. Nothing of that transaction was emitted. Run {} and start again",
            committed.span.start,
            committed.outcome.xid,
            table.reload_command()
        ))
    }
}

/// The table whose row this may be, if the row cannot be shown to fit its descriptor, and why not.
fn doubt(
    at: &Descriptors,
    subscriber: &impl Subscriber,
    changed: &BTreeMap<Oid, Changed>,
    dropped_columns: &mut HashMap<Locator, Vec<i16>>,
    record: &RowRecord<'_>,
) -> Result<Option<(Oid, &'static str)>> {
    let change = heap::parse(record.kind, record.block, record.main);
    let names_row = matches!(change, Ok(RowChange::Update { .. } | RowChange::Delete(_)));
    let tuples: Vec<_> = match change {
        Ok(
            RowChange::Insert(new) | RowChange::Speculative(new) | RowChange::Update { new, .. },
        ) => {
            vec![new]
        }
        Ok(RowChange::MultiInsert { tuples, .. }) => tuples.flatten().collect(),
        Ok(RowChange::Delete(_)) => Vec::new(),
        _ => return Ok(None),
    };
    let catalog = at.catalog(record.locator.database);
    let stop = |oid, why| Ok(Some((oid, why)));
    let is_followed = |oid: Oid, it: &Changed| {
        let id = TableId { database: catalog.database.oid, oid };
        it.before.is_some() || at.relation(id).is_some() && subscriber.selects(at, id)
    };
    let oid = match catalog.file(record.locator) {
        Some(FileRole::Rows(oid)) if changed.get(&oid).is_some_and(|it| is_followed(oid, it)) => {
            oid
        }
        Some(_) => return Ok(None),
        None => {
            let had = |it: &Changed| it.before.as_ref().and_then(|table| table.relation.file);
            let owner = changed.iter().find(|(_, it)| had(it) == Some(record.locator));
            // A file of neither state is some table's that moved, if any such is followed.
            let suspect = changed
                .iter()
                .find(|&(&oid, it)| it.moved && !tuples.is_empty() && is_followed(oid, it));
            return match owner.or(suspect) {
                Some((&oid, _)) => stop(oid, "its file did not last until the commit"),
                None => Ok(None),
            };
        }
    };
    if names_row && record.lsn + 1 < changed[&oid].keyed_from {
        return stop(oid, "it may name its row by another key");
    }
    if let Entry::Vacant(unchecked) = dropped_columns.entry(record.locator) {
        let Changed { before, moved, .. } = &changed[&oid];
        if let Some(before) = before.as_ref().filter(|_| !moved)
            && !Table::build(catalog, oid)?.prints_old_rows_like(before)
        {
            return stop(oid, "a column's type changed");
        }
        unchecked.insert(newly_dropped(catalog, oid, before.as_ref()));
    }
    let columns = catalog.relation(oid).into_iter().flat_map(|it| it.columns.iter().zip(1..));
    let mut required = columns.filter(|(it, _)| !(it.nullable || it.is_virtual || it.is_dropped()));
    if required.any(|(it, attnum)| {
        it.missing.is_none() && tuples.iter().any(|tuple| decode::is_null(tuple, attnum))
    }) {
        return stop(oid, "it has a NULL in a column that was then made NOT NULL");
    }
    let is_lost = |&attnum: &i16| tuples.iter().any(|tuple| !decode::is_null(tuple, attnum));
    match dropped_columns[&record.locator].iter().any(is_lost) {
        true => stop(oid, "it has a value in a column that was then dropped"),
        false => Ok(None),
    }
}

pub(super) fn may_have_changed(blindness: &Blindness, table: Oid) -> bool {
    blindness.relations.as_ref().is_none_or(|named| named.contains(&table))
}

/// Fails on a row of a table that may have changed while nothing could be captured.
pub(super) fn check_blind_span(
    committed: Committed<'_>,
    blindness: &Blindness,
    at: &Descriptors,
    subscriber: &mut impl Subscriber,
) -> Result<()> {
    let database = committed.outcome.database;
    let (catalog, mut has_suspected_all) = (at.catalog(database), false);
    committed.for_each(|record| {
        let suspects = match catalog.file(record.locator) {
            Some(FileRole::Rows(oid) | FileRole::Toast(oid)) => vec![oid],
            None if has_suspected_all || !heap::has_tuple(record.kind, record.main) => Vec::new(),
            // It may be the new file of any changed table. A new table is enrolled later.
            None => {
                has_suspected_all = true;
                let all = || catalog.relations().map(|(oid, _)| oid).collect();
                blindness.relations.clone().unwrap_or_else(all)
            }
        };
        for id in suspects.into_iter().map(|oid| TableId { database, oid }) {
            let is_unknown = subscriber.streams(id) && may_have_changed(blindness, id.oid);
            let Some((schema, name)) = catalog.name(id.oid).filter(|_| is_unknown) else {
                continue;
            };
            let table = TableName { database: &catalog.database.name, schema, name };
            let error = Error::permanent(format!(
                "the shape of {schema}.{name} is ambiguous at the row at {}: a change to it could \
                 not be captured because {}. Nothing of transaction {} was emitted. Run {} and \
                 start again",
                record.lsn,
                blindness.cause,
                committed.outcome.xid,
                table.reload_command()
            ));
            subscriber.give_up(at, id, error)?;
        }
        Ok(())
    })
}

fn newly_dropped(catalog: &Catalog, oid: Oid, before: Option<&Table>) -> Vec<i16> {
    let was_dropped = |index: usize| {
        before.and_then(|table| table.relation.columns.get(index)).is_some_and(|it| it.is_dropped())
    };
    let columns = catalog.relation(oid).into_iter().flat_map(|relation| relation.columns.iter());
    let dropped = columns.enumerate().filter(|&(index, it)| it.is_dropped() && !was_dropped(index));
    dropped.filter_map(|(index, _)| i16::try_from(index + 1).ok()).collect()
}

struct Rehearsal<'a> {
    descriptors: &'a mut Descriptors,
    database: Oid,
    undo: Vec<Change>,
}

impl Rehearsal<'_> {
    fn apply(&mut self, changes: Vec<Change>) {
        let catalog = self.descriptors.catalog_mut(self.database);
        self.undo.extend(changes.into_iter().map(|change| (change.0, catalog.apply(change))));
    }

    fn undo(self) {
        let catalog = self.descriptors.catalog_mut(self.database);
        self.undo.into_iter().rev().for_each(|change| _ = catalog.apply(change));
    }
}
