//! Walks one committed transaction: its rows, messages and catalog changes, in the order of WAL.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::descriptors::Descriptors;
use super::event::{Alteration, Cause, Event, NewFiles, Subscriber};
use super::origins::{Provenance, Provenances};
use super::rows::{RowAssembler, damaged};
use super::steps::CatalogSteps;
use crate::catalog::{Change, FileRole};
use crate::decode::{Message, MessagePlace, Op, Origin, Row, Stamp, TableId, Tids};
use crate::error::{Error, Result};
use crate::reorder::{Committed, RowRecord};
use crate::runtime::Stop;
use crate::telemetry::{RowSkip, RowSkips};
use crate::wal::heap::{self, RowChange};
use crate::wal::record::items;
use crate::wal::{Kind, Locator, LogicalMessage, Lsn, Oid};

/// What becomes of the rows in a file.
pub(super) enum Target<Route> {
    Rows(TableId, Route),
    /// They are this table's rewritten rows.
    Rewrite(TableId, Route),
    /// The rows of the file's table are wanted, and so are these parts of them.
    Toast,
    Skip(RowSkip),
    Unknown,
}

/// Clearing a map takes as long as it has ever been large, and this comes with each schema change.
pub(super) fn forget<Route>(targets: &mut HashMap<Locator, Target<Route>>) {
    let used = targets.len();
    targets.clear();
    targets.shrink_to(used.max(64));
}

#[inline]
pub(super) fn stamp(
    Committed { outcome, span, .. }: &Committed<'_>,
    origin: Origin,
    lsn: Lsn,
) -> Stamp {
    Stamp { xid: outcome.xid, origin, lsn, commit_lsn: span.start, commit_time: outcome.time }
}

pub(super) struct Walk<'a, S: Subscriber> {
    pub descriptors: &'a mut Descriptors,
    pub subscriber: &'a mut S,
    pub targets: &'a mut HashMap<Locator, Target<S::Route>>,
    pub rows: &'a mut RowAssembler,
    pub skips: &'a mut RowSkips,
    pub committed: Committed<'a>,
    pub steps: CatalogSteps,
    /// The files whose rows were emitted as a rewrite's.
    pub rewritten: BTreeSet<Oid>,
    pub has_unlogged_file: bool,
    pub provenances: Provenances,
    /// That of the record in hand.
    pub provenance: Provenance,
}

impl<S: Subscriber> Walk<'_, S> {
    pub fn run(mut self, stop: &Stop) -> Result<()> {
        let committed = self.committed;
        // Only a transaction that may take long is worth giving up.
        let is_large = committed.transaction.is_spilled();
        committed.for_each(|record| match is_large && stop.requested() {
            true => Err(Error::stopped()),
            false => self.record(&record),
        })?;
        let end = committed.span.start;
        self.provenance = self.provenances.of_commit;
        // Behind the fence, some belong to the commit's own boundary, which is past its start.
        while let Some(step) = self.steps.queue.pop_front() {
            self.alter(step.changes, end)?;
        }
        if !self.steps.last.is_empty() {
            let last = std::mem::take(&mut self.steps.last);
            self.alter(last, end)?;
        }
        self.rows.toast.clear();
        self.subscriber.take(self.descriptors, Event::Commit)
    }

    #[inline]
    fn record(&mut self, record: &RowRecord<'_>) -> Result<()> {
        let &RowRecord { lsn, kind, locator, pages, block, main, .. } = record;
        while let Some((_, own)) = self.provenances.switches.pop_front_if(|(at, _)| *at <= lsn) {
            self.provenance = own;
        }
        while let Some(step) = self.steps.queue.pop_front_if(|step| step.is_before(lsn)) {
            self.alter(step.changes, lsn)?;
        }
        if kind == Kind::MESSAGE {
            return self.message(record);
        }
        let change = heap::parse(kind, block, main).map_err(|why| damaged(lsn, why))?;
        let Provenance { origin, is_skipped } = self.provenance;
        let (stamp, at) = (stamp(&self.committed, origin, lsn), &*self.descriptors);
        if let RowChange::Truncate(oids) = change {
            let database = self.committed.outcome.database;
            let mut ids = items(oids).map(|oid| TableId { database, oid });
            return ids.try_for_each(|id| match is_skipped {
                true => self.subscriber.take(at, Event::SkippedOrigin(id)),
                false => self.subscriber.take(at, Event::Truncate { id, stamp }),
            });
        }
        let target = match self.targets.entry(locator) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => unknown.insert(find_target(at, self.subscriber, locator)?),
        };
        let is_rewritten =
            || self.steps.rewritten_until.get(&locator).is_some_and(|&end| lsn < end);
        let (route, insert, change) = match (&*target, change) {
            (Target::Rows(..) | Target::Rewrite(..), RowChange::Retract) => {
                self.skips.count(RowSkip::NoRow);
                self.rows.toast.clear();
                return Ok(());
            }
            (&Target::Rows(id, _), change) if is_skipped && !is_rewritten() => {
                return skip_rows(self.rows, change, stamp, || {
                    self.subscriber.take(at, Event::SkippedOrigin(id))
                });
            }
            (Target::Rows(_, route), change) if !is_rewritten() => (route, Op::Insert, change),
            // A rewrite is never skipped: its rows replace all that the sink has of the table.
            (&Target::Rows(id, ref route) | &Target::Rewrite(id, ref route), change) => {
                if self.rewritten.insert(locator.file) {
                    self.subscriber.take(at, Event::Rewrite { id, file: locator.file, stamp })?;
                }
                (route, Op::Load, change)
            }
            (Target::Toast, RowChange::ToastChunk(chunk)) => {
                return self.rows.toast.push_chunk(chunk).map_err(|why| damaged(lsn, why));
            }
            // A catalog that has moved deletes rows too, but never logs a tuple.
            (Target::Unknown, _)
                if heap::has_tuple(kind, main) && !self.steps.skips_unknown_files =>
            {
                return Err(Error::permanent(format!(
                    "the row at {lsn} is in file {locator}, which no descriptor names. The \
                     descriptor log does not fit this WAL: run `walpump resync`"
                )));
            }
            (target, _) => {
                self.skips.count(match target {
                    &Target::Skip(reason) => reason,
                    Target::Toast => RowSkip::NoRow,
                    _ => RowSkip::NoTable,
                });
                return Ok(());
            }
        };
        let emit = |row: &Row<'_>| self.subscriber.take(at, Event::Row { route, row });
        let (new, old) = heap::ctids(kind, pages, main);
        self.rows.assemble(change, insert, stamp, Tids { file: locator.file, new, old }, emit)
    }

    #[inline(never)]
    fn message(&mut self, record: &RowRecord<'_>) -> Result<()> {
        if self.provenance.is_skipped {
            self.skips.count(RowSkip::SkippedOrigin);
            return Ok(());
        }
        let LogicalMessage { prefix, content, .. } =
            LogicalMessage::parse(record.main).map_err(|why| damaged(record.lsn, why))?;
        let stamp = stamp(&self.committed, self.provenance.origin, record.end);
        let database = &self.descriptors.catalog(self.committed.outcome.database).database;
        let message =
            Message { database, place: MessagePlace::InTransaction(stamp), prefix, content };
        self.subscriber.take(self.descriptors, Event::Message(message))
    }

    #[cold]
    fn alter(&mut self, changes: Vec<Change>, lsn: Lsn) -> Result<()> {
        let (database, transaction) = (self.committed.outcome.database, self.committed.transaction);
        let files = NewFiles {
            copied: &transaction.copied_files,
            has_unlogged: self.has_unlogged_file,
            boundaries: &transaction.boundaries,
            rewritten: &self.rewritten,
            rewritten_behind_fence: &self.steps.rewritten_until,
        };
        let dropped_roots = self.descriptors.roots_dropped_by(database, &changes);
        let stamp = stamp(&self.committed, self.provenance.origin, lsn);
        let alteration = &Alteration {
            database,
            affected: self.descriptors.affected_by(database, &changes),
            cause: Cause::Command { stamp, dropped_roots, files },
        };
        self.subscriber.take(self.descriptors, Event::WillAlter(alteration))?;
        self.descriptors.catalogs.commit(database, changes);
        forget(self.targets);
        self.subscriber.take(self.descriptors, Event::Altered(alteration))
    }
}

/// Calls `skip` for each row that the record completes.
#[inline(never)]
fn skip_rows(
    rows: &mut RowAssembler,
    change: RowChange<'_>,
    stamp: Stamp,
    mut skip: impl FnMut() -> Result<()>,
) -> Result<()> {
    rows.assemble(change, Op::Insert, stamp, Tids::default(), |_| skip())
}

#[cold]
fn find_target<S: Subscriber>(
    at: &Descriptors,
    subscriber: &mut S,
    file: Locator,
) -> Result<Target<S::Route>> {
    let database = file.database;
    let Some(followed) = at.catalogs.databases.get(&database) else { return Ok(Target::Unknown) };
    let catalog = &followed.catalog;
    let Some(role @ (FileRole::Rows(oid) | FileRole::Toast(oid))) = catalog.file(file) else {
        return Ok(match catalog.is_non_heap(file) {
            true => Target::Skip(RowSkip::UnselectedTable),
            false => Target::Unknown,
        });
    };
    let rewritten = catalog.relation(oid).map(|it| it.rewrite_of).filter(|oid| oid.is_some());
    let id = TableId { database, oid: rewritten.unwrap_or(oid) };
    Ok(match (subscriber.route(at, id)?, role) {
        (Err(reason), _) => Target::Skip(reason),
        (Ok(_), FileRole::Toast(_)) => Target::Toast,
        (Ok(route), FileRole::Rows(_)) if rewritten.is_some() => Target::Rewrite(id, route),
        (Ok(route), FileRole::Rows(_)) => Target::Rows(id, route),
    })
}
