//! A source: transactions with locks and savepoints, whose commits become visible in their own time.

use std::collections::{BTreeMap, BTreeSet};

use walpump::catalog::{Blindness, Change, Event, Object, ObjectId};
use walpump::pump::{Boundary, BoundaryKind};
use walpump::source::reading::Snapshot;
use walpump::wal::{Kind, Lsn, Oid, Xid};

use crate::database::{CALM, DATABASE, Database, ENUM, Edit, Rows, Table};
use crate::wal::{Body, START, Wal, after};
use crate::{Dice, note, pick};

const KEYS: u64 = 6;
const MOST_TABLES: usize = 5;

#[derive(Default)]
pub struct Transaction {
    pub top: Xid,
    /// Each with the number of edits before it.
    savepoints: Vec<(Xid, usize)>,
    edits: Vec<Edit>,
    /// The objects that have changed since its last boundary.
    unnamed: BTreeSet<ObjectId>,
    has_timeline: bool,
    /// The member of the tree at whose row its timeline has failed.
    fenced_in: Option<Xid>,
    /// By table and key. `None` locks the whole table, or the enum.
    locks: BTreeSet<(Oid, Option<u32>)>,
    pub first_row: Option<Lsn>,
    /// Set once its commit record is written. It keeps its locks until it is visible.
    pub commit_end: Option<Lsn>,
}

pub struct Source {
    pub wal: Wal,
    pub flushed: Lsn,
    /// What a new snapshot sees.
    pub visible: Database,
    pub running: Vec<Transaction>,
    /// The first row and the end of each commit.
    pub commits: Vec<(Lsn, Lsn)>,
    /// Where each message ends, and where it counts from: there, or at its commit.
    pub messages: Vec<(Lsn, Lsn)>,
    /// Its shadow may be closed. A stream stops at a row that this leaves unknown, so it has none.
    pub fails_captures: bool,
    /// Boundaries cannot be captured now.
    pub is_shadow_closed: bool,
    /// In a blind span: each object that has changed, as the log has it and as it is.
    uncaptured: Option<BTreeMap<ObjectId, [Option<Object>; 2]>>,
    /// The calm table's rows from each position on, in the order of WAL.
    calm: Vec<(Lsn, Rows)>,
    latest_ended: Xid,
    /// Gives xids, OIDs, names and values.
    counter: u32,
}

impl Transaction {
    pub fn writes(&self, table: Oid) -> bool {
        self.locks.iter().any(|&(oid, _)| oid == table)
    }

    fn xid(&self) -> Xid {
        self.savepoints.last().map_or(self.top, |&(xid, _)| xid)
    }

    fn edit(&mut self, edit: Edit) {
        note!("  {} in {}: {edit:?}", self.xid(), self.top);
        self.unnamed.extend(edit.object());
        self.edits.push(edit);
    }

    fn objects(&self) -> impl Iterator<Item = ObjectId> {
        self.edits.iter().filter_map(Edit::object)
    }

    fn view(&self, visible: &Database) -> Database {
        let mut view = visible.clone();
        self.edits.iter().for_each(|edit| view.apply(edit));
        view
    }

    /// Names what has changed, and gives the state of each.
    fn boundary(
        &mut self,
        kind: BoundaryKind,
        at: Lsn,
        seen: &Database,
    ) -> (Boundary, Vec<Change>) {
        let mut boundary = Boundary { top: self.top, ..Boundary::of_database(kind, DATABASE, at) };
        let (view, named) = (self.view(seen), std::mem::take(&mut self.unnamed));
        for id in &named {
            match id.relation() {
                Some(oid) => boundary.changes.relations.insert(oid),
                None => boundary.changes.types.insert(ENUM),
            };
            boundary.changes.created_file |=
                id.relation().is_some_and(|oid| !seen.tables.contains_key(&oid));
        }
        (boundary, named.into_iter().map(|id| (id, view.object(id))).collect())
    }
}

impl Source {
    pub fn new(fails_captures: bool) -> Self {
        let rows = Rows::from([(1, 1), (2, 2), (3, 3)]);
        let table = |oid| (Oid(oid), Table { rows: rows.clone(), ..Table::new(Oid(oid)) });
        let tables = (CALM.0..CALM.0 + 4).map(table).collect();
        Self {
            wal: Wal::default(),
            flushed: START,
            visible: Database { tables, label: 1 },
            running: Vec::new(),
            commits: Vec::new(),
            messages: Vec::new(),
            fails_captures,
            is_shadow_closed: false,
            uncaptured: None,
            calm: vec![(START, rows)],
            latest_ended: Xid(100),
            counter: 30_000,
        }
    }

    fn number(&mut self) -> u32 {
        self.counter += 1;
        self.counter
    }

    pub fn calm_rows_at(&self, lsn: Lsn) -> &Rows {
        &self.calm[self.calm.partition_point(|&(from, _)| from <= lsn) - 1].1
    }

    pub fn is_locked(&self, table: Oid) -> bool {
        self.running.iter().any(|it| it.locks.contains(&(table, None)))
    }

    pub fn snapshot(&self) -> Snapshot {
        let running = Vec::from_iter(self.running.iter().map(|it| it.top));
        let fields = (Xid(self.latest_ended.0 + 1), running, self.flushed, self.wal.end());
        postcard::from_bytes(&postcard::to_stdvec(&fields).unwrap()).unwrap()
    }

    /// The places in `running` of those that have yet to commit.
    pub fn open(&self) -> Vec<usize> {
        (0..self.running.len()).filter(|&it| self.running[it].commit_end.is_none()).collect()
    }

    pub fn begin(&mut self) -> usize {
        let top = Xid(self.number());
        self.running.push(Transaction { top, ..Transaction::default() });
        self.running.len() - 1
    }

    /// False: it would have to wait.
    fn lock(&mut self, who: usize, table: Oid, key: Option<u32>) -> bool {
        let conflicts = |&(oid, held): &(Oid, Option<u32>)| {
            oid == table && held.zip(key).is_none_or(|(a, b)| a == b)
        };
        let mut others = self.running.iter().enumerate().filter(|&(place, _)| place != who);
        let is_free = !others.any(|(_, other)| other.locks.iter().any(conflicts));
        self.running[who].locks.extend(is_free.then_some((table, key)));
        is_free
    }

    fn log_row(&mut self, who: usize, body: Body) {
        let (transaction, at) = (&mut self.running[who], self.wal.end());
        let (top, xid) = (transaction.top, transaction.xid());
        let boundary = (!transaction.unnamed.is_empty()).then(|| {
            let kind = BoundaryKind::Command { xid, writers: Vec::new(), rewrote_catalog: false };
            let (boundary, own) = transaction.boundary(kind, at, &self.visible);
            transaction.has_timeline = true;
            if self.is_shadow_closed || transaction.fenced_in.is_some() {
                transaction.fenced_in.get_or_insert(xid);
                return (boundary, Event::Fenced { top, xid, cause: "it is closed".into() });
            }
            (boundary, Event::Command { top, xid, own, discovered: Vec::new() })
        });
        transaction.first_row.get_or_insert(at);
        self.wal.push(top, xid, body, boundary);
    }

    /// Inserts, updates or deletes a row, in any table unless one is given. False: it is locked.
    pub fn write(&mut self, dice: &mut Dice, who: usize, table: Option<Oid>) -> bool {
        let view = self.running[who].view(&self.visible);
        let table = table.or(pick(dice, view.tables.keys().copied())).unwrap();
        let key = 1 + dice.below(KEYS) as u32;
        let is_free = self.lock(who, table, Some(key));
        if is_free {
            let Table { file, rows, .. } = &view.tables[&table];
            let old = rows.get(&key).copied();
            let value = (old.is_none() || dice.below(3) > 0).then(|| self.number());
            self.log_row(who, Body::row(*file, key, old, value));
            self.running[who].edit(Edit::Row { table, key, value });
        }
        is_free
    }

    pub fn message(&mut self, who: usize, is_transactional: bool) {
        let (body, end) = (Body::message(is_transactional), after(self.wal.end(), 1));
        if is_transactional {
            self.log_row(who, body);
            self.running[who].edit(Edit::Message(end));
        } else {
            self.wal.push(Xid::NONE, Xid::NONE, body, None);
            self.messages.push((end, end));
        }
    }

    /// It takes no lock on any table.
    pub fn rename_label(&mut self, who: usize) {
        if self.lock(who, ENUM, None) {
            let label = self.number();
            self.running[who].edit(Edit::Label(label));
        }
    }

    /// Returns the OID, whether or not there was room for another table.
    pub fn create(&mut self, who: usize) -> Oid {
        let oid = Oid(self.number());
        if self.running[who].view(&self.visible).tables.len() < MOST_TABLES {
            self.lock(who, oid, None);
            self.running[who].edit(Edit::Table(oid, Some(Table::new(oid))));
        }
        oid
    }

    pub fn exclude(&mut self, who: usize, oid: Oid) {
        let table = self.running[who].view(&self.visible).tables.remove(&oid).unwrap();
        let name = format!("x{}", self.number());
        self.running[who].edit(Edit::Table(oid, Some(Table { name, ..table })));
    }

    /// `is_read` says which tables a load has locked.
    pub fn alter(&mut self, dice: &mut Dice, who: usize, is_read: impl Fn(Oid) -> bool) {
        let mut view = self.running[who].view(&self.visible);
        let free = view.tables.keys().copied().filter(|&oid| oid != CALM && !is_read(oid));
        let Some(oid) = pick(dice, free).filter(|&oid| self.lock(who, oid, None)) else { return };
        let (mut table, number) = (view.tables.remove(&oid).unwrap(), self.number());
        match dice.below(10) {
            0 => return self.running[who].edit(Edit::Table(oid, None)),
            1 | 2 => table.add_column(),
            3 | 4 => table.name = format!("t{number}"),
            5 => return self.exclude(who, oid),
            6 | 7 => {
                let emptied = Table { file: Oid(number), rows: Rows::new(), ..table };
                self.running[who].edit(Edit::Table(oid, Some(emptied)));
                return self.log_row(who, Body::truncate(oid));
            }
            _ => return self.rewrite(who, oid),
        }
        self.running[who].edit(Edit::Table(oid, Some(table)));
    }

    /// As `ALTER COLUMN ... TYPE` does: it fills a transient table, and takes that one's file.
    pub fn rewrite(&mut self, who: usize, oid: Oid) {
        assert!(self.lock(who, oid, None));
        let mut table = self.running[who].view(&self.visible).tables.remove(&oid).unwrap();
        let file = Oid(self.number());
        table.retype();
        self.running[who].edit(Edit::Table(oid, Some(table.clone())));
        let transient = Table { name: "pg_temp".into(), file, rewrite_of: oid, ..table.clone() };
        self.running[who].edit(Edit::Table(file, Some(transient)));
        for (&key, value) in &mut table.rows {
            *value = self.number();
            self.log_row(who, Body::row(file, key, None, Some(*value)));
        }
        self.running[who].edit(Edit::Table(file, None));
        self.running[who].edit(Edit::Table(oid, Some(Table { file, ..table })));
    }

    /// Makes, releases or rolls back a savepoint.
    pub fn savepoint(&mut self, dice: &mut Dice, who: usize) {
        let (new, transaction) = (Xid(self.number()), &mut self.running[who]);
        let depth = dice.below(transaction.savepoints.len() as u64 + 1) as usize;
        let Some(&(xid, edits)) = transaction.savepoints.get(depth) else {
            return transaction.savepoints.push((new, transaction.edits.len()));
        };
        transaction.savepoints.truncate(depth);
        if dice.below(3) > 0 {
            transaction.edits.truncate(edits);
            transaction.fenced_in.take_if(|fenced| !fenced.precedes(xid));
            // The boundary that named these may be among what is taken back.
            transaction.unnamed = transaction.objects().collect();
            self.log_abort(who, xid);
        }
    }

    fn log_abort(&mut self, who: usize, xid: Xid) {
        let (Transaction { top, has_timeline, .. }, end) =
            (&self.running[who], after(self.wal.end(), 1));
        note!("  {xid} in {top} aborts by {end}");
        let boundary = Boundary::of_database(BoundaryKind::Abort { xid }, DATABASE, end);
        let boundary = (Boundary { top: *top, ..boundary }, Event::Abort { top: *top, xid });
        self.wal.push(*top, xid, Body::outcome(Kind::ABORT), has_timeline.then_some(boundary));
    }

    pub fn abort(&mut self, who: usize) {
        self.log_abort(who, self.running[who].top);
        self.running.remove(who);
    }

    /// Ends a blind span, with a capture of everything.
    pub fn open_shadow(&mut self) {
        self.is_shadow_closed = false;
        if let Some(uncaptured) = self.uncaptured.take() {
            let changed = uncaptured.into_iter().filter(|(_, [old, new])| old != new);
            let changes = changed.map(|(id, [_, new])| (id, new)).collect();
            self.wal.push_entry(Event::Commit { top: Xid::NONE, first_touch: Lsn::NONE, changes });
            note!("  the blind span ends at {}", self.wal.end());
        }
    }

    fn commit_boundary(&mut self, who: usize, end: Lsn) -> Option<(Boundary, Event)> {
        let transaction = &mut self.running[who];
        let (top, objects) = (transaction.top, BTreeSet::from_iter(transaction.objects()));
        objects.first()?;
        let kind = BoundaryKind::Commit { earlier: Default::default() };
        let (boundary, mut changes) = transaction.boundary(kind, end, &self.visible);
        let view = transaction.view(&self.visible);
        if self.is_shadow_closed {
            note!("  it is not captured");
            for &id in &objects {
                let logged = self.uncaptured.get_or_insert_default().entry(id);
                logged.or_insert([self.visible.object(id), None])[1] = view.object(id);
            }
            let relations = objects.iter().map(|id| id.relation()).collect();
            let blindness = Blindness { cause: "it is closed".into(), relations };
            return Some((boundary, Event::Blind { top, blindness }));
        } else if transaction.fenced_in.is_some() {
            changes = objects.into_iter().map(|id| (id, view.object(id))).collect();
        }
        Some((boundary, Event::Commit { top, first_touch: Lsn::NONE, changes }))
    }

    pub fn commit(&mut self, who: usize) {
        let (top, end) = (self.running[who].top, after(self.wal.end(), 1));
        note!("  {top} commits from {} to {end}", self.wal.end());
        let boundary = self.commit_boundary(who, end);
        self.wal.push(top, top, Body::outcome(Kind::COMMIT), boundary);
        let transaction = &mut self.running[who];
        transaction.commit_end = Some(end);
        self.messages.extend(transaction.edits.iter().filter_map(|edit| match *edit {
            Edit::Message(lsn) => Some((lsn, end)),
            _ => None,
        }));
        self.commits.extend(transaction.first_row.map(|first| (first, end)));
        let (view, mut calm) =
            (transaction.view(&self.visible), self.calm.last().unwrap().1.clone());
        for key in transaction.locks.iter().filter_map(|&(oid, key)| key.filter(|_| oid == CALM)) {
            calm.remove(&key);
            calm.extend(view.tables[&CALM].rows.get_key_value(&key));
        }
        self.calm.push((end, calm));
    }

    /// Makes a commit visible. Only an asynchronous one can be so before it is flushed.
    pub fn reveal(&mut self, who: usize, is_synchronous: bool) {
        let Transaction { top, edits, commit_end, .. } = self.running.remove(who);
        note!("  {top} becomes visible");
        edits.iter().for_each(|edit| self.visible.apply(edit));
        self.latest_ended = self.latest_ended.later(top);
        if is_synchronous {
            self.flushed = self.flushed.max(commit_end.unwrap());
        }
    }
}
