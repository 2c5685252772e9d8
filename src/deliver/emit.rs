//! Gives one committed transaction to the sink: its rows, each under the descriptor that covers it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::polled::PolledSink;
use super::tables::{Tables, Target, is_visible};
use crate::catalog::{Change, Identity, RelationKind};
use crate::decode::{NewRow, Op, Row, Stamp, Table, TableId, Toast};
use crate::error::{Error, Result};
use crate::reorder::{Committed, RowRecord};
use crate::runtime::Stop;
use crate::sink::RowMatching;
use crate::telemetry::{RowSkip, RowSkips};
use crate::wal::heap::{self, OldRow, RowChange};
use crate::wal::record::items;
use crate::wal::{Locator, Lsn, Oid};

/// Catalog changes that take effect inside a transaction.
#[derive(Clone)]
pub(super) struct Step {
    pub at: Lsn,
    pub changes: Vec<Change>,
}

impl Step {
    /// A command boundary's place is one past the end of the record before its row.
    pub fn is_before(&self, row: Lsn) -> bool {
        self.at <= row + 1
    }
}

#[derive(Default)]
pub(super) struct Steps {
    pub queue: VecDeque<Step>,
    /// What takes effect at the commit.
    pub last: Vec<Change>,
    /// Behind the fence: files whose rows before this position are a rewrite's.
    pub rewritten_until: HashMap<Locator, Lsn>,
    /// Behind the fence, which has shown that such files belong to no followed table.
    pub skips_unknown_files: bool,
}

/// What is kept from one transaction to the next.
pub(super) struct Output {
    pub sink: PolledSink,
    pub rows: u64,
    pub skips: RowSkips,
    toast: Toast,
    speculative: Vec<u8>,
    warned_of_identity: HashSet<TableId>,
}

impl Output {
    pub fn new(sink: PolledSink) -> Self {
        let (rows, toast, speculative, warned_of_identity) = Default::default();
        Self { sink, skips: RowSkips::default(), rows, toast, speculative, warned_of_identity }
    }

    #[inline]
    fn row(
        &mut self,
        table: &Arc<Table>,
        op: Op,
        stamp: Stamp,
        new: NewRow<'_>,
        old: OldRow<'_>,
    ) -> Result<()> {
        if table.relation.identity == Identity::Nothing && matches!(op, Op::Update | Op::Delete) {
            self.warn_of_nameless_change(table);
        }
        table.check_old_row(op, old, stamp)?;
        self.rows += 1;
        self.sink.row(table, &Row { op, stamp: Some(stamp), new, old, toast: &self.toast })
    }

    /// `insert` is what an inserted row counts as.
    #[inline]
    fn change(
        &mut self,
        table: &Arc<Table>,
        insert: Op,
        stamp: Stamp,
        change: RowChange<'_>,
    ) -> Result<()> {
        match change {
            RowChange::Insert(new) => {
                self.row(table, insert, stamp, NewRow::Tuple(new), OldRow::None)?
            }
            RowChange::Update { new, old } => {
                self.row(table, Op::Update, stamp, NewRow::Tuple(new), old)?;
            }
            RowChange::Delete(old) => self.row(table, Op::Delete, stamp, NewRow::None, old)?,
            RowChange::MultiInsert { tuples, ends_batch } => {
                for tuple in tuples {
                    let tuple = tuple.map_err(|why| damaged(stamp.lsn, why))?;
                    self.row(table, insert, stamp, NewRow::Tuple(tuple), OldRow::None)?;
                }
                if !ends_batch {
                    return Ok(());
                }
            }
            RowChange::Speculative(new) => {
                new.clone_into(&mut self.speculative);
                return Ok(());
            }
            RowChange::Confirm => {
                let new = std::mem::take(&mut self.speculative);
                self.row(table, insert, stamp, NewRow::Tuple(&new), OldRow::None)?;
                self.speculative = new;
            }
            RowChange::Retract => self.skips.count(RowSkip::NoRow),
            RowChange::ToastChunk(_) | RowChange::Truncate(_) => {
                return Err(damaged(stamp.lsn, "it is not a row, though its file holds rows"));
            }
        }
        self.toast.clear();
        Ok(())
    }

    /// Gives the sink the rows in some lines of COPY text, and returns how many they were.
    pub fn load(&mut self, table: &Arc<Table>, lines: &[u8]) -> Result<u64> {
        let (before, mut start) = (self.rows, 0);
        for end in memchr::memchr_iter(b'\n', lines) {
            let new = NewRow::Text(&lines[start..end]);
            self.sink.row(
                table,
                &Row { op: Op::Load, stamp: None, new, old: OldRow::None, toast: &self.toast },
            )?;
            (self.rows, start) = (self.rows + 1, end + 1);
        }
        self.sink.commit().map(|()| self.rows - before)
    }

    /// A sink that matches rows by key warns by itself, as it knows what that costs it.
    #[cold]
    fn warn_of_nameless_change(&mut self, table: &Table) {
        if self.sink.row_matching() == RowMatching::LoggedColumns
            && !self.warned_of_identity.contains(&table.id)
        {
            self.warn_of_identity(table);
        }
    }

    fn warn_of_identity(&mut self, table: &Table) {
        if let Some(problem) = self.sink.row_matching().problem(table) {
            eprintln!("walpump: warning: {problem}");
            self.warned_of_identity.insert(table.id);
        }
    }
}

fn damaged(lsn: Lsn, why: impl std::fmt::Display) -> Error {
    Error::permanent(format!(
        "the row record at {lsn} is damaged: {why}. Run `walpump remove` and start afresh"
    ))
}

pub(super) struct Emitter<'a> {
    tables: &'a mut Tables,
    output: &'a mut Output,
    committed: Committed<'a>,
    steps: Steps,
    /// The tables that are new, have changed name or shape, or were loaded.
    altered: BTreeSet<Oid>,
    /// The changed tables whose rows the sink could match before.
    had_identity: BTreeSet<Oid>,
    /// The tables that have a column of a new type, and have yet to be rewritten for it.
    retyped: BTreeSet<Oid>,
    /// The files whose rows were emitted as a load.
    loaded_files: BTreeSet<Oid>,
    /// A table may have been made unlogged, emptied and logged again between two boundaries.
    was_unlogged: bool,
}

impl<'a> Emitter<'a> {
    pub fn new(
        tables: &'a mut Tables,
        output: &'a mut Output,
        committed: Committed<'a>,
        steps: Steps,
    ) -> Self {
        let (altered, had_identity, retyped, loaded_files) = Default::default();
        let mut boundaries = committed.transaction.boundaries.iter();
        let was_unlogged = boundaries.any(|boundary| boundary.changes.created_unlogged_file);
        Self {
            tables,
            output,
            committed,
            steps,
            altered,
            had_identity,
            retyped,
            loaded_files,
            was_unlogged,
        }
    }

    pub fn run(mut self, stop: &Stop) -> Result<()> {
        let committed = self.committed;
        // Only a transaction that may take long is worth giving up.
        let is_large = committed.transaction.is_spilled();
        committed.for_each(|record| match is_large && stop.requested() {
            true => Err(Error::stopped()),
            false => self.record(&record),
        })?;
        let end = committed.span.start;
        // Behind the fence, some belong to the commit's own boundary, which is past its start.
        while let Some(step) = self.steps.queue.pop_front() {
            self.step(step.changes, end)?;
        }
        if !self.steps.last.is_empty() {
            let last = std::mem::take(&mut self.steps.last);
            self.step(last, end)?;
        }
        for oid in std::mem::take(&mut self.altered) {
            self.conclude(self.id(oid), self.stamp(end))?;
        }
        // Only at the commit, as a transaction may drop a key and add another.
        for oid in std::mem::take(&mut self.had_identity) {
            let id = self.id(oid);
            if self.tables.follows(id) {
                self.output.warn_of_identity(&*self.tables.table(id)?);
            }
        }
        self.output.toast.clear();
        self.output.sink.commit()
    }

    /// Tells the sink what the commit leaves of an altered table.
    fn conclude(&mut self, id: TableId, stamp: Stamp) -> Result<()> {
        if !self.tables.is_in_sink(id) {
            return Ok(());
        }
        let table = self.tables.table(id)?;
        if is_visible(&table.relation) {
            return self.output.sink.describe(&table, Some(stamp));
        }
        // It was logged, and so loaded, only for a part of the transaction.
        self.tables.set_followed(id, false);
        self.output.sink.drop_table(&table, Some(stamp), true)
    }

    fn id(&self, oid: Oid) -> TableId {
        TableId { database: self.committed.outcome.database, oid }
    }

    #[inline]
    fn stamp(&self, lsn: Lsn) -> Stamp {
        let Committed { outcome, span, .. } = &self.committed;
        Stamp { xid: outcome.xid, lsn, commit_lsn: span.start, commit_time: outcome.time }
    }

    #[inline]
    fn take_steps(&mut self, lsn: Lsn) -> Result<()> {
        while let Some(step) = self.steps.queue.pop_front_if(|step| step.is_before(lsn)) {
            self.step(step.changes, lsn)?;
        }
        Ok(())
    }

    #[inline]
    fn record(&mut self, record: &RowRecord<'_>) -> Result<()> {
        let &RowRecord { lsn, kind, locator, block, main } = record;
        self.take_steps(lsn)?;
        let change = heap::parse(kind, block, main).map_err(|why| damaged(lsn, why))?;
        let stamp = self.stamp(lsn);
        if let RowChange::Truncate(oids) = change {
            return items(oids).try_for_each(|oid| self.truncate(self.id(oid), stamp));
        }
        let target = match self.tables.cached_target(locator) {
            Some(target) => target,
            None => {
                self.tables.resolve(locator)?;
                self.tables.cached_target(locator).expect("it was just resolved")
            }
        };
        let is_rewritten =
            || self.steps.rewritten_until.get(&locator).is_some_and(|&end| lsn < end);
        match (target, change) {
            (Target::Rows(table), change) if !is_rewritten() => {
                self.output.change(table, Op::Insert, stamp, change)
            }
            (Target::Rows(table) | Target::Rewrite(table), change) => {
                let table = Arc::clone(table);
                if self.loaded_files.insert(locator.file) {
                    self.begin_load(&table, Some(stamp))?;
                }
                self.output.change(&table, Op::Load, stamp, change)
            }
            (Target::Toast, RowChange::ToastChunk(chunk)) => {
                self.output.toast.push_chunk(chunk).map_err(|why| damaged(lsn, why))
            }
            // A catalog that has moved deletes rows too, but never logs a tuple.
            (Target::Unknown, _)
                if heap::has_tuple(kind, main) && !self.steps.skips_unknown_files =>
            {
                Err(Error::permanent(format!(
                    "the row at {lsn} is in file {locator}, which no descriptor names. The \
                     descriptor log does not fit this WAL: run `walpump remove` and start afresh"
                )))
            }
            (&Target::Skip(reason), _) => {
                self.output.skips.count(reason);
                Ok(())
            }
            (Target::Unknown, _) => {
                self.output.skips.count(RowSkip::NoTable);
                Ok(())
            }
            (Target::Toast, _) => {
                self.output.skips.count(RowSkip::NoRow);
                Ok(())
            }
        }
    }

    fn begin_load(&mut self, table: &Arc<Table>, stamp: Option<Stamp>) -> Result<()> {
        self.tables.set_followed(table.id, true);
        self.tables.loaded(table.id, None);
        self.retyped.remove(&table.id.oid);
        self.altered.insert(table.id.oid);
        self.output.sink.begin_load(table, stamp)
    }

    fn truncate(&mut self, id: TableId, stamp: Stamp) -> Result<()> {
        match self.tables.emits(id) {
            true => self.output.sink.truncate(&self.tables.table(id)?, Some(stamp)),
            false => {
                self.output.skips.count(self.tables.why_skipped(id));
                Ok(())
            }
        }
    }

    /// Applies catalog changes, and tells the sink of those that cannot wait for a row or the commit.
    #[cold]
    fn step(&mut self, changes: Vec<Change>, lsn: Lsn) -> Result<()> {
        let (database, stamp) = (self.committed.outcome.database, Some(self.stamp(lsn)));
        let affected = self.tables.affected_by(database, &changes);
        let (mut before, mut had_rows) = (BTreeMap::new(), BTreeSet::new());
        for id in affected.iter().map(|&oid| TableId { database, oid }) {
            let relation = self.tables.relation(id);
            if relation.is_some_and(|it| is_visible(it)) {
                had_rows.insert(id);
            }
            let is_followed = relation.is_some() && self.tables.follows(id);
            let table = is_followed.then(|| self.tables.table(id)).transpose()?;
            before.extend(table.map(|table| (id, table)));
        }
        let dropped_roots = self.tables.roots_dropped_by(database, &changes);
        let left_out = self.tables.left_out(database, &affected);
        self.tables.apply(database, changes, &affected);
        for warning in self.tables.left_out(database, &affected).difference(&left_out) {
            eprintln!("walpump: warning: {warning}");
        }
        let displaced = self.output.sink.catalog_changed(self.tables.catalog(database), &affected);
        self.altered.extend(displaced.iter().map(|id| id.oid));

        // Names are given up before they are taken.
        for (&id, old) in &before {
            let is_joining = old.relation.file.is_none() && self.tables.relation(id).is_some();
            let stays = self.tables.relation(id).is_some_and(|new| is_visible(new)) || is_joining;
            if !(stays && self.tables.is_wanted(id)) {
                self.tables.set_followed(id, false);
                self.output.sink.drop_table(old, stamp, self.tables.has_root_of(old))?;
                let new = self.tables.relation(id);
                if new.is_some_and(|new| new.file.is_none() && new.non_heap_files.is_empty()) {
                    eprintln!(
                        "walpump: warning: {old} was made unlogged, so it is not followed until \
                         ALTER TABLE ... SET LOGGED"
                    );
                }
            }
        }
        dropped_roots.into_iter().try_for_each(|root| self.output.sink.drop_root(root, stamp))?;
        for id in affected.iter().map(|&oid| TableId { database, oid }) {
            if let Some(old) = before.get(&id).filter(|_| self.tables.follows(id)) {
                self.alter(old, stamp)?;
            } else if self.tables.relation(id).is_some_and(|new| is_visible(new))
                && self.tables.is_wanted(id)
            {
                // A rename or an attach can bring a table with rows into the selection.
                self.tables.enrol(id, had_rows.contains(&id));
                self.altered.insert(id.oid);
            }
        }
        Ok(())
    }

    fn alter(&mut self, old: &Arc<Table>, stamp: Option<Stamp>) -> Result<()> {
        let new = self.tables.table(old.id)?;
        if self.output.sink.row_matching().problem(old).is_none() {
            self.had_identity.insert(old.id.oid);
        }
        if old.root.as_ref().map(|root| root.id) != new.root.as_ref().map(|root| root.id) {
            self.output.sink.change_root(old, &new, stamp)?;
        }
        if !self.tables.emits(old.id) {
            // A load has its rows, but may have been given the table's old name.
            self.altered.insert(old.id.oid);
            return Ok(());
        } else if self.was_emptied(old, &new) {
            return self.begin_load(&new, stamp);
        }
        // A copy of the table stores the missing values in the rows, and the catalog forgets them.
        let is_copied = new.relation.file != old.relation.file
            && new
                .relation
                .file
                .is_some_and(|it| self.committed.transaction.copied_files.contains(&it.file));
        if is_copied && self.altered.contains(&old.id.oid) {
            self.output.sink.describe(old, stamp)?;
        }
        let prints_alike = new.prints_old_rows_like(old);
        if old.shape() != new.shape() {
            self.altered.insert(old.id.oid);
            // An inheritance child gets its type before its parent's rewrite, and its file after.
            self.retyped.extend((!prints_alike).then_some(old.id.oid));
        }
        // A rewrite later in the transaction settles this debt by itself.
        if !prints_alike || is_copied && new.relation.columns.len() > old.relation.columns.len() {
            self.tables.owe_fresher(old.id);
        }
        match (&old.schema, &old.name) == (&new.schema, &new.name) {
            true => Ok(()),
            false => self.output.sink.describe(&new, stamp),
        }
    }

    /// A rewrite that gives no rows leaves nothing in WAL but a new file.
    fn was_emptied(&self, old: &Table, new: &Table) -> bool {
        let Some(file) = new.relation.file else { return false };
        let is_filled = self.loaded_files.contains(&file.file)
            || self.committed.transaction.copied_files.contains(&file.file)
            || self.steps.rewritten_until.contains_key(&file);
        // Otherwise the table was empty before, or a TRUNCATE says so itself.
        let matters = new.relation.kind == RelationKind::MaterializedView
            || !new.prints_old_rows_like(old)
            || self.retyped.contains(&old.id.oid)
            || self.was_unlogged;
        old.relation.file.is_none_or(|old| old.file != file.file) && !is_filled && matters
    }
}
