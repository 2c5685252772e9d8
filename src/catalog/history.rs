//! Summarises the descriptor log for people: its tables, and the changes to one of them.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use super::descriptor::Descriptor;
use super::{Catalogs, Change, Entry, Event, Object, ObjectId, RelationKind};
use crate::savepoint;
use crate::wal::{Lsn, Oid, Xid};

/// A schema and a table in it.
pub type Name = (String, String);

#[derive(Clone, Debug, Default)]
pub struct KnownTable {
    pub database: Oid,
    pub database_name: String,
    pub oid: Oid,
    /// `None` if it is dropped, or not committed.
    pub name: Option<Name>,
    /// All that it has had.
    pub names: BTreeSet<Name>,
}

/// Every table that the log mentions in the databases that are followed, apart from the transient
/// ones of rewrites.
pub fn known_tables(entries: &[Entry]) -> Vec<KnownTable> {
    let (mut catalogs, mut known) = (Catalogs::default(), BTreeMap::<_, KnownTable>::new());
    for entry in entries {
        let database = entry.database;
        catalogs.apply(entry.clone());
        let (top, changes) = match &entry.event {
            Event::Attach { objects, .. } => (Xid::NONE, objects),
            Event::Command { top, own, .. } => (*top, own),
            Event::Commit { changes, .. } => (Xid::NONE, changes),
            _ => continue,
        };
        let mut oids: Vec<_> = changes.iter().filter_map(|(id, _)| id.relation()).collect();
        if changes.iter().any(|(id, _): &Change| matches!(id, ObjectId::Schema(_))) {
            let tables = known.keys().filter(|&&(home, _)| home == database);
            oids.extend(tables.map(|&(_, oid)| oid));
        }
        for oid in oids {
            if let Some(name) = table_name(&catalogs, database, top, oid) {
                known.entry((database, oid)).or_default().names.insert(name);
            }
        }
    }
    let complete = |((database, oid), table)| {
        Some(KnownTable {
            database,
            database_name: catalogs.databases.get(&database)?.catalog.database.name.clone(),
            oid,
            name: table_name(&catalogs, database, Xid::NONE, oid),
            ..table
        })
    };
    known.into_iter().filter_map(complete).collect()
}

fn table_name(catalogs: &Catalogs, database: Oid, top: Xid, oid: Oid) -> Option<Name> {
    let relation = catalogs.object(database, top, ObjectId::Relation(oid))?.relation()?;
    let is_table = relation.kind != RelationKind::RowType && !relation.rewrite_of.is_some();
    match catalogs.object(database, top, ObjectId::Schema(relation.schema))? {
        Object::Schema(schema) if is_table => Some((schema.clone(), relation.name.clone())),
        _ => None,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// In force for every transaction.
    Committed,
    /// In force for the rows of one transaction, which then committed.
    Inside,
    /// The same, but an abort took it back.
    Aborted,
    /// The same, but the transaction has not ended.
    Open,
    /// No descriptor is known, so the fence decides.
    Ambiguous,
}

#[derive(Clone, Debug)]
pub struct Period {
    pub from: Lsn,
    /// `None` while it lasts.
    pub until: Option<Lsn>,
    pub top: Xid,
    pub standing: Standing,
    /// What changed, in words.
    pub changes: Vec<String>,
}

/// What an open transaction has done to the table.
#[derive(Default)]
struct Transaction {
    /// Each with the xid of the row after it, and its index among the periods.
    descriptors: Vec<(Xid, usize, Option<Descriptor>)>,
    /// The xids of rows that have no timeline, and why there is none.
    fences: Vec<(Xid, String)>,
}

struct PeriodBuilder<'a> {
    table: &'a KnownTable,
    catalogs: Catalogs,
    periods: Vec<Period>,
    committed: Option<Descriptor>,
    /// The periods that the next commit ends: the one in force, and blind spans.
    in_force: Option<usize>,
    blind: Vec<usize>,
    open: HashMap<Xid, Transaction>,
}

/// The table's descriptors and ambiguous spans, in the log's order.
pub fn periods(entries: &[Entry], table: &KnownTable) -> Vec<Period> {
    let (catalogs, periods, committed, in_force, blind, open) = Default::default();
    let mut builder = PeriodBuilder { table, catalogs, periods, committed, in_force, blind, open };
    let entries = entries.iter().filter(|entry| entry.database == table.database);
    entries.for_each(|entry| builder.apply(entry));
    builder.periods
}

impl PeriodBuilder<'_> {
    fn apply(&mut self, entry: &Entry) {
        let at = entry.at;
        self.catalogs.apply(entry.clone());
        match entry.event {
            Event::Attach { .. } => self.commit(at, Xid::NONE, at),
            // The log stores a command boundary at one byte past its position.
            Event::Command { top, xid, .. } => self.command(Lsn(at.0.saturating_sub(1)), top, xid),
            Event::Fenced { top, xid, ref cause } => {
                self.open.entry(top).or_default().fences.push((xid, cause.clone()));
            }
            Event::Abort { top, xid } => self.abort(at, top, xid),
            Event::Commit { top, first_touch, .. } => self.commit(at, top, first_touch),
            Event::Blind { top, ref blindness } => {
                self.end(at, top);
                if blindness.relations.as_ref().is_none_or(|it| it.contains(&self.table.oid)) {
                    let why = format!("a commit was not captured because {}", blindness.cause);
                    let span = self.begin(at, top, Standing::Ambiguous, vec![why]);
                    self.blind.push(span);
                }
            }
            Event::Dropped if self.committed.is_some() => {
                self.put_in_force(at, Xid::NONE, vec!["its database was dropped".into()]);
            }
            Event::Covered
            | Event::OpenAtSegment { .. }
            | Event::Origins(_)
            | Event::Start { .. }
            | Event::Moved(_)
            | Event::Dropped
            | Event::Detached => {}
        }
    }

    fn descriptor(&self, top: Xid) -> Option<Descriptor> {
        Descriptor::gather(self.table.oid, |id| self.catalogs.object(self.table.database, top, id))
    }

    fn begin(&mut self, from: Lsn, top: Xid, standing: Standing, changes: Vec<String>) -> usize {
        self.periods.push(Period { from, until: None, top, standing, changes });
        self.periods.len() - 1
    }

    fn command(&mut self, at: Lsn, top: Xid, xid: Xid) {
        let now = self.descriptor(top);
        let last = self.open.get(&top).and_then(|it| it.descriptors.last());
        let before = last.map_or(&self.committed, |(.., descriptor)| descriptor);
        let changes = Descriptor::changes(before.as_ref(), now.as_ref());
        if !changes.is_empty() {
            if let Some(&(_, period, _)) = last {
                self.periods[period].until.get_or_insert(at);
            }
            let period = self.begin(at, top, Standing::Open, changes);
            self.open.entry(top).or_default().descriptors.push((xid, period, now));
        }
    }

    fn abort(&mut self, at: Lsn, top: Xid, aborted: Xid) {
        let Some(open) = self.open.get_mut(&top) else { return };
        savepoint::roll_back(&mut open.fences, aborted, |&(xid, _)| xid);
        for (_, index, _) in savepoint::roll_back(&mut open.descriptors, aborted, |it| it.0) {
            self.periods[index].standing = Standing::Aborted;
            self.periods[index].until.get_or_insert(at);
        }
        if let Some(&(_, index, _)) = open.descriptors.last() {
            self.periods[index].until = None;
        }
    }

    /// Closes a committed transaction's periods, and returns why it was fenced, if it was.
    fn end(&mut self, at: Lsn, top: Xid) -> Option<String> {
        let transaction = self.open.remove(&top)?;
        for (_, index, _) in transaction.descriptors {
            self.periods[index].standing = Standing::Inside;
            self.periods[index].until.get_or_insert(at);
        }
        transaction.fences.into_iter().next().map(|(_, cause)| cause)
    }

    fn commit(&mut self, at: Lsn, top: Xid, first_touch: Lsn) {
        let (fence, now) = (self.end(at, top), self.descriptor(Xid::NONE));
        if !top.is_some() {
            self.blind.drain(..).for_each(|span| self.periods[span].until = Some(at));
        }
        let changes = match (&self.committed, &now) {
            (None, Some(found)) if !top.is_some() => vec![format!("found as {found}")],
            (before, now) => Descriptor::changes(before.as_ref(), now.as_ref()),
        };
        self.committed = now;
        if changes.is_empty() {
            return;
        }
        if let Some(cause) = fence {
            let why = format!("no timeline because {cause}");
            let span = self.begin(first_touch, top, Standing::Ambiguous, vec![why]);
            self.periods[span].until = Some(at);
        }
        self.put_in_force(at, top, changes);
    }

    fn put_in_force(&mut self, at: Lsn, top: Xid, changes: Vec<String>) {
        let period = self.begin(at, top, Standing::Committed, changes);
        if let Some(earlier) = self.in_force.replace(period) {
            self.periods[earlier].until = Some(at);
        }
    }
}
