//! Sinks of both kinds. A stream checks each change as it comes, as a strict consumer would.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use walpump::decode::{Codec, MessagePlace, NewRow, OldRow, Op, Row, Stamp, Table};
use walpump::error::{Error, Result};
use walpump::sink::{Change, Commit, Notice, Notices, RowMatching, Sink, TableNotes};
use walpump::wal::{Lsn, Oid};

use crate::database::{CALM, id};
use crate::note;
use crate::source::Source;
use crate::wal::read_tuple;

/// Each key's value, and the label that it was printed with.
type Printed = BTreeMap<u32, (u32, u32)>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SinkTable {
    name: String,
    types: Vec<Oid>,
    pub rows: Printed,
}

#[derive(Clone, Default)]
pub struct Contents {
    pub tables: BTreeMap<Oid, SinkTable>,
    /// A stream's last row of each table: its commit, and its own position.
    latest: BTreeMap<Oid, (Lsn, Lsn)>,
    /// How many changes a stream has of each transaction that lacks its `commit` line.
    uncommitted: BTreeMap<Lsn, u64>,
    committed: BTreeSet<Lsn>,
    messages: Vec<Lsn>,
}

/// All of a sink, whether or not walpump has it open.
#[derive(Default)]
pub struct Store {
    pub is_replica: bool,
    /// It was added when the others were here.
    pub added_at: Lsn,
    pub contents: Contents,
    /// As of each barrier.
    saved: Vec<Contents>,
    /// Places in `saved`.
    answered: Option<usize>,
    unanswered: VecDeque<usize>,
    /// A replica fails this table whenever it is written to.
    pub broken: Option<Oid>,
    /// The calm table has been loaded since this was last taken.
    pub has_loaded_calm: bool,
    /// The tables that it has heard of since it was opened.
    known: BTreeSet<Oid>,
    staging: BTreeMap<Oid, Printed>,
    /// The tables that a replica takes nothing of until they are loaded.
    awaiting: BTreeSet<Oid>,
    unreported: BTreeMap<Oid, Notice>,
    notices: Option<Notices>,
}

#[derive(Clone)]
pub struct FakeSink(Arc<Mutex<Store>>);

impl FakeSink {
    pub fn new(is_replica: bool) -> Self {
        Self(Arc::new(Mutex::new(Store { is_replica, ..Store::default() })))
    }

    pub fn store(&self) -> MutexGuard<'_, Store> {
        self.0.lock().unwrap()
    }
}

impl Store {
    /// A stream is cut back to `state`. A replica is not, but may lose what was not yet durable.
    pub fn open(&mut self, state: Option<&[u8]>, loses: bool, notices: Notices) {
        let state = state.map(|bytes| usize::from_le_bytes(bytes.try_into().unwrap()));
        if !self.is_replica || loses {
            self.contents = self.as_of(if self.is_replica { self.answered } else { state });
        }
        (self.unanswered, self.staging, self.awaiting, self.unreported) = Default::default();
        (self.known, self.notices) = (BTreeSet::new(), Some(notices));
    }

    fn as_of(&self, barrier: Option<usize>) -> Contents {
        barrier.map(|place| self.saved[place].clone()).unwrap_or_default()
    }

    fn tell(&self, notice: Notice) {
        note!("  the sink says {notice:?}");
        _ = self.notices.as_ref().unwrap().send(notice);
    }

    pub fn answer_barrier(&mut self) {
        if let Some(place) = self.unanswered.pop_front() {
            self.answered = Some(place);
            self.tell(Notice::Durable(place.to_le_bytes().into()));
        }
    }

    /// Gives the table a row that only a load takes away again.
    pub fn spoil(&mut self, oid: Oid) {
        let all = self.saved.iter_mut().chain([&mut self.contents]);
        let tables = all.filter_map(|contents| contents.tables.get_mut(&oid));
        tables.for_each(|table| _ = table.rows.insert(99, (99, 0)));
    }

    /// A replica loses what the table has had since the last answered barrier, and asks for a load.
    pub fn lose_rows(&mut self, oid: Oid) {
        if !self.known.contains(&oid) {
            return;
        }
        let kept = self.as_of(self.answered).tables.remove(&oid).unwrap_or_default().rows;
        let unanswered = self.saved.len() - self.unanswered.len();
        let all = self.saved[unanswered..].iter_mut().chain([&mut self.contents]);
        let tables = all.filter_map(|contents| contents.tables.get_mut(&oid));
        tables.for_each(|table| table.rows = kept.clone());
        self.give_up(oid, Notice::NeedsLoad(id(oid), "it has lost rows".into()));
        self.report();
    }

    fn give_up(&mut self, oid: Oid, notice: Notice) {
        self.staging.remove(&oid);
        self.awaiting.insert(oid);
        self.unreported.insert(oid, notice);
    }

    fn report(&mut self) {
        std::mem::take(&mut self.unreported).into_values().for_each(|notice| self.tell(notice));
    }

    /// `None` if the sink takes nothing of the table now.
    fn rows_of(&mut self, table: &Table) -> Option<&mut Printed> {
        let oid = table.id.oid;
        self.known.insert(oid);
        if self.broken == Some(oid) && !self.awaiting.contains(&oid) {
            self.give_up(oid, Notice::TableFailed(table.id, Error::permanent("it is broken")));
        }
        if self.awaiting.contains(&oid) {
            return None;
        }
        let copy = self.contents.tables.entry(oid).or_default();
        copy.name.clone_from(&table.name);
        copy.types = table.relation.columns.iter().map(|column| column.type_oid).collect();
        Some(self.staging.get_mut(&oid).unwrap_or(&mut copy.rows))
    }

    fn count(&mut self, stamp: Option<Stamp>) {
        if let Some(Stamp { commit_lsn, xid, .. }) = stamp.filter(|_| !self.is_replica) {
            assert!(
                !self.contents.committed.contains(&commit_lsn),
                "{xid} goes on past its commit"
            );
            *self.contents.uncommitted.entry(commit_lsn).or_default() += 1;
        }
    }

    fn commit(&mut self, Commit { stamp, changes, .. }: Commit<'_>) {
        if !self.is_replica && changes > 0 {
            let (xid, lines) = (stamp.xid, self.contents.uncommitted.remove(&stamp.commit_lsn));
            assert!(self.contents.committed.insert(stamp.commit_lsn), "{xid} commits twice");
            assert_eq!(lines, Some(changes), "the commit of {xid} has the wrong count");
        }
    }

    fn row(&mut self, table: &Table, row: &Row<'_>) {
        let label = match &table.columns[1].codec {
            Codec::Enum(labels) => labels[0].1.parse().unwrap(),
            _ => 0,
        };
        let ([key, value, before], label) = match (row.new, row.old) {
            (NewRow::Tuple(tuple), _) | (_, OldRow::Key(tuple)) => (read_tuple(tuple), label),
            (NewRow::Text(line), _) => {
                let mut words = str::from_utf8(line).unwrap().split(' ');
                let [key, value, label] = [(); 3].map(|()| words.next().unwrap().parse().unwrap());
                ([key, value, 0], label)
            }
            _ => panic!("a row has no tuple"),
        };
        let (oid, is_strict) = (table.id.oid, !self.is_replica);
        note!("  sink: {:?} in {oid} of {key}: {before} to {value}, label {label}", row.op);
        self.count(row.stamp);
        if let Some(place) = row.stamp.filter(|_| is_strict).map(|it| (it.commit_lsn, it.lsn)) {
            let last = self.contents.latest.insert(oid, place);
            assert!(last < Some(place), "a change to {oid} comes twice or out of order");
        }
        let Some(rows) = self.rows_of(table) else { return };
        let had = match row.op {
            Op::Delete => rows.remove(&key),
            _ => rows.insert(key, (value, label)),
        };
        let had = had.map_or(0, |(value, _)| value);
        assert!(!is_strict || had == before, "a change to {oid} finds {had}, not {before}");
    }

    fn write(&mut self, change: Change<'_>) {
        match change {
            Change::Describe { table, .. } => _ = self.rows_of(table),
            Change::Row { table, row } => self.row(table, row),
            Change::Truncate { table, stamp } => {
                note!("  sink: truncate {}", table.id.oid);
                self.count(stamp);
                self.rows_of(table).into_iter().for_each(Printed::clear);
            }
            Change::BeginLoad { table, stamp, .. } => {
                note!("  sink: begin load of {} in {stamp:?}", table.id.oid);
                self.count(stamp);
                self.forget_load(table.id.oid);
                if self.is_replica && stamp.is_none() {
                    self.staging.insert(table.id.oid, Printed::new());
                }
                self.rows_of(table).into_iter().for_each(Printed::clear);
            }
            Change::EndLoad { table } => {
                note!("  sink: end load of {}", table.id.oid);
                self.rows_of(table);
                self.has_loaded_calm |= table.id.oid == CALM;
                if let Some(rows) = self.staging.remove(&table.id.oid) {
                    self.contents.tables.get_mut(&table.id.oid).unwrap().rows = rows;
                }
            }
            Change::Drop { table, stamp, .. } => {
                note!("  sink: drop {}", table.id.oid);
                self.count(stamp);
                self.forget_load(table.id.oid);
                self.contents.tables.remove(&table.id.oid);
            }
            Change::Message(message) => {
                let (lsn, stamp) = match message.place {
                    MessagePlace::InTransaction(stamp) => (stamp.lsn, Some(stamp)),
                    MessagePlace::Alone { lsn, .. } => (lsn, None),
                };
                self.count(stamp);
                self.contents.messages.extend((!self.is_replica).then_some(lsn));
            }
            Change::Commit(line) => {
                line.into_iter().for_each(|line| self.commit(line));
                self.report();
            }
            _ => panic!("the source has done nothing that leads to this change"),
        }
    }

    fn forget_load(&mut self, oid: Oid) {
        self.staging.remove(&oid);
        self.awaiting.remove(&oid);
        self.unreported.remove(&oid);
    }

    pub fn assert_equals(&self, Source { visible: source, messages, .. }: &Source) {
        let copies = source.followed().map(|(oid, table)| {
            let rows = table.rows.iter().map(|(&key, &value)| (key, (value, source.label_of(oid))));
            (
                oid,
                SinkTable {
                    name: table.name.clone(),
                    types: table.types.clone(),
                    rows: rows.collect(),
                },
            )
        });
        assert_eq!(self.contents.tables, copies.collect(), "the sink differs from the source");
        assert_eq!(self.contents.uncommitted, BTreeMap::new(), "commit lines are missing");
        let messages = messages.iter().filter(|it| !self.is_replica && it.1 > self.added_at);
        assert_eq!(self.contents.messages, Vec::from_iter(messages.map(|it| it.0)), "messages");
    }
}

impl Sink for FakeSink {
    fn row_matching(&self) -> RowMatching {
        if self.store().is_replica { RowMatching::Key } else { RowMatching::LoggedColumns }
    }

    fn write(&mut self, change: Change<'_>) -> Result<()> {
        self.store().write(change);
        Ok(())
    }

    fn flush(&mut self) -> Result<Option<Instant>> {
        Ok(None)
    }

    fn drain(&mut self) -> Result<()> {
        Ok(())
    }

    fn barrier(&mut self) -> Result<TableNotes> {
        let store = &mut *self.store();
        note!("  sink: barrier {}", store.saved.len());
        store.unanswered.push_back(store.saved.len());
        store.saved.push(store.contents.clone());
        Ok(TableNotes::default())
    }

    fn abandon(&mut self) -> Result<()> {
        panic!("no fault here ends a run inside a transaction")
    }
}
