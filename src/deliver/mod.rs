//! Takes committed transactions to the sink, and keeps the descriptors in step with them.

mod emit;
mod fence;
mod gaps;
mod load;
mod loader;
mod lookup;
mod past_matches;
mod polled;
mod select_list;
mod selection;
mod tables;
mod working_tables;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use load::LoadSource;
pub use lookup::find_tables;
pub use polled::{Barrier, PolledSink};
pub use select_list::{is_same, select_list};
pub use selection::{Pattern, Selection};
pub use tables::{Owed, Roster, is_visible};

use crate::advice::TableName;
use crate::catalog::{
    Blindness, Catalogs, DescriptorLog, Entry, Event, FileRole, Followed, Hierarchy, Need,
};
use crate::decode::TableId;
use crate::error::{Error, Result};
use crate::pump::{Boundary, Head};
use crate::reorder::{Committed, Committer, Reorder};
use crate::runtime::Stop;
use crate::telemetry::{RowSkip, RowSkips};
use crate::wal::frame::Span;
use crate::wal::{Lsn, Oid, Xid, heap};
use emit::{Emitter, Output, Step, Steps};
use fence::Fence;
use load::{Loads, Stream};
use tables::Tables;

pub struct Deliverer {
    log: Arc<DescriptorLog>,
    /// Entries taken from the log that lie ahead.
    ahead: VecDeque<Entry>,
    tables: Tables,
    output: Output,
    /// `None` offline.
    loads: Option<Loads>,
    databases: Vec<Oid>,
    /// Every commit that ends at or before this has gone to the sink.
    delivered: Lsn,
    /// No commit that starts at or after this is taken, once there is nothing else to wait for.
    pub until: Lsn,
    /// Ends a wait for the log. The transaction is then left for the next pass.
    pub pass_stop: Stop,
    /// Ends the emission of a transaction, and so the run.
    run_stop: Stop,
    in_transaction: bool,
    /// The next segment whose open transactions go in the log. Earlier ones are there already, and
    /// WAL that is read again can start inside a transaction.
    next_segment: Lsn,
    warned_of_partial: bool,
}

/// What to deliver.
pub struct Scope {
    pub databases: Vec<Oid>,
    pub selection: Selection,
    pub load: Option<LoadSource>,
}

/// Where an earlier run left off.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resume {
    pub delivered: Lsn,
    pub roster: Roster,
}

impl Deliverer {
    pub fn new(
        log: Arc<DescriptorLog>,
        sink: PolledSink,
        Scope { databases, selection, load }: Scope,
        Resume { delivered, roster }: Resume,
        run_stop: Stop,
    ) -> Result<Self> {
        let (mut ahead, mut catalogs) = (VecDeque::new(), Catalogs::default());
        log.take_feed(&mut ahead);
        while let Some(entry) = ahead.pop_front_if(|entry| entry.at <= delivered) {
            catalogs.apply(entry);
        }
        let loads_at_first = load.as_ref().map(|it| it.loads_at_first.clone()).unwrap_or_default();
        let next_segment = match load {
            Some(_) => log.header.cluster.segment_size.ceil(delivered + 1),
            None => Lsn::MAX,
        };
        let mut deliverer = Self {
            log,
            ahead,
            tables: Tables::new(catalogs, roster, loads_at_first),
            loads: load.map(Loads::new),
            output: Output::new(sink),
            databases,
            delivered,
            until: Lsn::MAX,
            pass_stop: Stop::default(),
            run_stop,
            in_transaction: false,
            next_segment,
            warned_of_partial: false,
        };
        deliverer.select(selection)?;
        let Tables { roster, loads_at_first, .. } = &deliverer.tables;
        deliverer.output.sink.adopt(&roster.tables, loads_at_first);
        deliverer.hear_sink()?;
        Ok(deliverer)
    }

    pub fn sink(&mut self) -> &mut PolledSink {
        &mut self.output.sink
    }

    pub fn resume(&self) -> Resume {
        Resume { delivered: self.delivered, roster: self.tables.roster.clone() }
    }

    /// The rows emitted since the last call.
    pub fn take_row_count(&mut self) -> u64 {
        std::mem::take(&mut self.output.rows)
    }

    pub fn skips(&mut self) -> &mut RowSkips {
        &mut self.output.skips
    }

    fn skip(&mut self, committed: Committed<'_>, reason: RowSkip) -> Result<()> {
        committed.for_each(|_| {
            self.output.skips.count(reason);
            Ok(())
        })
    }

    /// Every commit before `position` has been taken.
    pub fn reach(&mut self, position: Lsn) -> Result<()> {
        self.delivered = self.delivered.max(position);
        if !self.is_settled() {
            self.catch_up(self.delivered)?;
        }
        if let Some(loads) = self.loads.as_mut().filter(|_| !self.tables.owes_rows()) {
            loads.call_off();
        }
        self.tables.forget_seams_before(self.delivered);
        Ok(())
    }

    /// Leaves out the table's changes until it has been loaded again.
    pub fn reload(&mut self, id: TableId) {
        let is_unseen = self.tables.relation(id).is_none() && self.databases.contains(&id.database);
        if let Some(loads) = self.loads.as_mut().filter(|_| is_unseen || self.tables.follows(id)) {
            loads.restart_for(id);
            self.tables.owe(id, Owed::Rows);
        }
    }

    /// Owes the loads that the sink has asked for.
    #[inline]
    pub fn hear_sink(&mut self) -> Result<()> {
        while let Some(id) = self.output.sink.wanted_load()? {
            let Some(loads) = &mut self.loads else {
                return Err(Error::permanent(format!(
                    "the sink needs all rows of {}, which a drain cannot load. Use `walpump run`",
                    self.tables.table(id)?
                )));
            };
            if self.tables.follows(id) {
                loads.restart_for(id);
                self.tables.owe(id, Owed::Rows);
            }
        }
        Ok(())
    }

    /// Takes a step of the load, if one is owed, waiting up to `patience` for it.
    pub fn load(&mut self, reorder: &Reorder, patience: Duration) -> Result<()> {
        // Up to here commits are passed over without a word to the load, so it must wait them out.
        let starts = self.databases.iter().filter_map(|&database| self.start_of(database));
        let silent_until = starts.fold(self.delivered, Lsn::max);
        let open =
            || if reorder.position() >= silent_until { reorder.open_xids() } else { Vec::new() };
        self.with_loads(|loads, stream| loads.advance(stream, open, reorder.received, patience))
    }

    pub fn is_copying(&self) -> bool {
        self.loads.as_ref().is_some_and(Loads::is_copying)
    }

    fn with_loads(
        &mut self,
        work: impl FnOnce(&mut Loads, &mut Stream<'_>) -> Result<()>,
    ) -> Result<()> {
        let Self { loads: Some(loads), tables, output, .. } = self else { return Ok(()) };
        work(loads, &mut Stream { tables, output, delivered: self.delivered, stop: &self.run_stop })
    }

    /// Whether the transaction changes a table that is being loaded.
    fn meets_load(&self, committed: Committed<'_>, steps: &Steps) -> Result<bool> {
        let database = committed.outcome.database;
        let Some(group) = self.loads.as_ref().and_then(|loads| loads.group_in(database)) else {
            return Ok(false);
        };
        let mut changes = steps.queue.iter().map(|step| &step.changes).chain([&steps.last]);
        let mut meets = changes.any(|it| !self.tables.affected_by(database, it).is_disjoint(group));
        let catalog = self.tables.catalog(database);
        committed.for_each(|record| {
            meets |= matches!(catalog.file(record.locator), Some(FileRole::Rows(oid)) if group.contains(&oid));
            Ok(())
        })?;
        Ok(meets)
    }

    /// Whether every followed database is streaming, and no load is owed.
    pub fn is_settled(&self) -> bool {
        self.databases.iter().all(|&database| self.start_of(database).is_some())
            && !(self.loads.is_some() && (self.tables.owes_rows() || self.awaits_descriptors()))
    }

    /// Descriptors that are read afresh, after an upgrade or a blind span, can make loads owed.
    fn awaits_descriptors(&self) -> bool {
        self.tables.catalogs.databases.values().any(Followed::is_stale)
    }

    /// False after an error that left a transaction half emitted.
    pub fn is_between_transactions(&self) -> bool {
        !self.in_transaction
    }

    /// What the sink holds back may yet turn out to need a load.
    pub fn can_stop(&mut self) -> Result<bool> {
        if self.is_settled() {
            self.output.sink.drain()?;
            self.hear_sink()?;
        }
        Ok(self.is_settled())
    }

    pub fn has_arrived(&self) -> bool {
        self.delivered >= self.until && self.is_settled()
    }

    fn start_of(&self, database: Oid) -> Option<Lsn> {
        self.tables.catalogs.databases.get(&database)?.start
    }

    fn select(&mut self, selection: Selection) -> Result<()> {
        self.tables.select(selection, &self.databases);
        for database in self.databases.clone() {
            self.note_names(database, BTreeSet::new());
            self.enrol(database)?;
        }
        Ok(())
    }

    /// Matches the options against every relation of the database, and those that `changed`.
    fn note_names(&mut self, database: Oid, mut changed: BTreeSet<Oid>) {
        let Some(followed) = self.tables.catalogs.databases.get(&database) else { return };
        changed.extend(followed.catalog.relations().map(|(oid, _)| oid));
        self.output.sink.catalog_changed(&followed.catalog, &changed);
        self.tables.note_matches(database, &changed);
    }

    /// Adds the tables that came to be without their transactions being emitted.
    fn enrol(&mut self, database: Oid) -> Result<()> {
        if self.start_of(database).is_none() || !self.databases.contains(&database) {
            return Ok(());
        }
        let visible = self.tables.catalog(database).relations().filter(|(_, it)| is_visible(it));
        let ids: Vec<_> = visible.map(|(oid, _)| TableId { database, oid }).collect();
        for id in ids {
            if !self.tables.follows(id) && self.tables.is_wanted(id) {
                self.tables.enrol(id, true);
            }
        }
        Ok(())
    }

    /// Applies the entries up to `lsn` that no emitted transaction has taken for itself.
    fn catch_up(&mut self, lsn: Lsn) -> Result<()> {
        self.log.take_feed(&mut self.ahead);
        while let Some(entry) = self.ahead.pop_front_if(|entry| entry.at <= lsn) {
            let (at, database) = (entry.at, entry.database);
            match &entry.event {
                Event::Dropped if self.databases.contains(&database) => {
                    self.ahead.push_front(entry);
                    self.delivered = self.delivered.min(Lsn(at.0.saturating_sub(1)));
                    return Err(self.dropped(database, at));
                }
                Event::Command { reached, .. } if reached.is_empty() => {
                    self.tables.catalogs.apply(entry)
                }
                Event::Fenced { .. } | Event::Abort { .. } => self.tables.catalogs.apply(entry),
                Event::Command { reached, .. } => {
                    let affected = self.tables.affected_by(database, reached);
                    self.tables.apply(database, reached.clone(), &affected);
                    self.tables.catalogs.apply(entry);
                }
                _ => self.apply_unemitted(entry)?,
            }
        }
        Ok(())
    }

    fn apply_unemitted(&mut self, entry: Entry) -> Result<()> {
        let database = entry.database;
        let (mut before, mut affected, mut ends_blindness) = (Vec::new(), BTreeSet::new(), false);
        let mut unseen = Vec::new();
        if let Event::Commit { top, changes, .. } = &entry.event {
            ends_blindness = !top.is_some() && self.blindness(database).is_some();
            affected = self.tables.affected_by(database, changes);
            for &oid in &affected {
                let id = TableId { database, oid };
                if !self.tables.relation(id).is_some_and(|it| is_visible(it)) {
                    unseen.push(id);
                }
                if self.tables.follows(id) && self.tables.relation(id).is_some() {
                    before.push(self.tables.table(id)?);
                }
            }
        } else if entry.event == Event::Detached {
            let tables = Arc::clone(&self.tables.roster.tables);
            let detached = tables.iter().filter(|id| id.database == database);
            detached.for_each(|&id| self.tables.set_followed(id, false));
        }
        self.tables.catalogs.apply(entry);
        self.tables.forget_plans();
        self.note_names(database, affected);
        for old in before {
            let has_rows = self.tables.relation(old.id).is_some_and(|it| is_visible(it));
            if !(has_rows && self.tables.is_wanted(old.id)) {
                self.tables.set_followed(old.id, false);
                self.output.sink.drop_table(&old, None, self.tables.has_root_of(&old))?;
                self.output.sink.commit()?;
            } else if ends_blindness {
                // What the change did to the rows went unseen.
                self.tables.owe(old.id, Owed::Fresher);
            }
        }
        self.enrol(database)?;
        // Rows in files that no descriptor named were passed over, whatever `--initial-load` says.
        for id in unseen.into_iter().filter(|_| ends_blindness) {
            if self.tables.follows(id) && self.loads.is_none() {
                return Err(Error::permanent(format!(
                    "{} was created while its shape could not be captured, and a drain cannot load \
                     its rows. Use `walpump run`, or leave it out with --exclude-table",
                    self.tables.table(id)?
                )));
            } else if self.tables.follows(id) {
                self.tables.owe(id, Owed::Rows);
            }
        }
        Ok(())
    }

    fn dropped(&self, database: Oid, at: Lsn) -> Error {
        let name = &self.tables.catalog(database).database.name;
        Error::permanent(format!(
            "database {name} was dropped at {at}. Everything before that is delivered. Leave it out \
             of --database to follow the others, or run `walpump remove`"
        ))
    }

    /// Whether the log may have something to say about this transaction.
    fn needs_log(&self, committed: &Committed<'_>, is_emitted: bool) -> bool {
        let catalogs = &self.tables.catalogs;
        let boundaries = &committed.transaction.boundaries;
        let needs =
            |boundary: &Arc<Boundary>| !is_emitted || catalogs.need(boundary) != Need::Nothing;
        // A restart or a load takes in entries early, and what they drop then looks unknown.
        catalogs.has_timeline(committed.outcome.xid)
            // A drain can start after the commands that this commit's entry is for.
            || !boundaries.is_empty() && self.has_entry_at(committed.span.end)
            || boundaries.iter().any(needs)
            || self.blindness(committed.outcome.database).is_some()
    }

    fn has_entry_at(&self, lsn: Lsn) -> bool {
        self.ahead.iter().take_while(|entry| entry.at <= lsn).any(|entry| entry.at == lsn)
    }

    fn blindness(&self, database: Oid) -> Option<&Blindness> {
        self.tables.catalogs.databases.get(&database)?.blindness.as_ref()
    }

    /// The catalog changes of a transaction whose entries have all been taken from the log.
    fn steps<'a>(&mut self, committed: Committed<'a>) -> Result<(Steps, Option<Fence<'a>>)> {
        let (xid, end) = (committed.outcome.xid, committed.span.end);
        let is_own = |entry: &mut Entry| {
            entry.at == end
                && matches!(entry.event, Event::Commit { top, .. } | Event::Blind { top, .. } if top == xid)
        };
        let mut steps = Steps::default();
        match self.ahead.pop_front_if(is_own) {
            Some(Entry { event: Event::Commit { changes, .. }, .. }) => steps.last = changes,
            Some(blind) => self.apply_unemitted(blind)?,
            None => {}
        }
        let mut fence = None;
        for Entry { at, event, .. } in self.tables.catalogs.take_timeline(xid) {
            match event {
                Event::Command { own, .. } => steps.queue.push_back(Step { at, changes: own }),
                Event::Fenced { cause, .. } => {
                    _ = fence.get_or_insert(Fence { committed, from: at, cause })
                }
                _ => {}
            }
        }
        Ok((steps, fence))
    }

    #[inline]
    fn emit(
        &mut self,
        committed: Committed<'_>,
        mut steps: Steps,
        fence: Option<Fence<'_>>,
    ) -> Result<()> {
        let (xid, commit) = (committed.outcome.xid, committed.span.start);
        if self.meets_load(committed, &steps)? {
            self.with_loads(|loads, stream| loads.before_commit(stream, xid, commit))?;
        }
        self.tables.begin_transaction(xid, commit);
        if let Some(blindness) = self.blindness(committed.outcome.database) {
            self.check_blind(committed, blindness)?;
            steps.skips_unknown_files = true;
        }
        fence.map_or(Ok(()), |fence| fence.complete(&mut steps, &mut self.tables))?;
        self.in_transaction = true;
        Emitter::new(&mut self.tables, &mut self.output, committed, steps).run(&self.run_stop)?;
        self.in_transaction = false;
        self.hear_sink()
    }

    fn check_blind(&self, committed: Committed<'_>, blindness: &Blindness) -> Result<()> {
        let database = committed.outcome.database;
        let catalog = self.tables.catalog(database);
        let named: Option<BTreeSet<_>> = blindness.relations.as_ref().map(|it| it.iter().collect());
        let is_unknown = |&oid: &Oid| {
            self.tables.emits(TableId { database, oid })
                && named.as_ref().is_none_or(|named| named.contains(&oid))
        };
        committed.for_each(|record| {
            let suspect = match catalog.file(record.locator) {
                Some(FileRole::Rows(oid) | FileRole::Toast(oid)) => Some(oid).filter(is_unknown),
                None if !heap::has_tuple(record.kind, record.main) => None,
                // It may be the new file of any changed table. A new table is enrolled later.
                None => catalog.relations().map(|(oid, _)| oid).find(is_unknown),
            };
            let Some((schema, name)) = suspect.and_then(|oid| catalog.name(oid)) else {
                return Ok(());
            };
            let table = TableName { database: &catalog.database.name, schema, name };
            Err(Error::permanent(format!(
                "the shape of {schema}.{name} is ambiguous at the row at {}: a change to it could \
                 not be captured because {}. Nothing of transaction {} was emitted. Run {} and \
                 start again",
                record.lsn,
                blindness.cause,
                committed.outcome.xid,
                table.reload_command()
            )))
        })
    }
}

impl Committer for Deliverer {
    #[inline]
    fn follows(&self, database: Oid) -> bool {
        self.databases.contains(&database)
    }

    fn commit(&mut self, committed: Committed<'_>) -> Result<bool> {
        let (span, database) = (committed.span, committed.outcome.database);
        if span.end <= self.delivered {
            return self.skip(committed, RowSkip::AlreadyDelivered).map(|()| true);
        } else if self.run_stop.requested() {
            return Ok(false);
        } else if span.start >= self.until && self.can_stop()? {
            self.delivered = span.start;
            return Ok(false);
        } else if !database.is_some() {
            // Under `logical` every commit names its database.
            return Err(self.rows_unlogged(format_args!(
                "the commit at {} was written under a wal_level below logical",
                span.start
            )));
        }
        let is_emitted =
            |this: &Self| this.start_of(database).is_some_and(|start| span.end > start);
        let (mut steps, mut fence) = (Steps::default(), None);
        // Until the start is known the log is asked at every commit, so that none slips past it.
        // And a drain that starts inside a commit record never meets that commit's boundary.
        if !is_emitted(self) || self.ahead.front().is_some_and(|entry| entry.at <= span.start) {
            self.catch_up(span.start)?;
        }
        if self.needs_log(&committed, is_emitted(self)) {
            if !self.log.wait_covered(span.end, &self.pass_stop)? {
                return Ok(false);
            }
            self.catch_up(span.start + 1)?;
            if is_emitted(self) && committed.partial.is_none() {
                (steps, fence) = self.steps(committed)?;
            }
        }
        if !is_emitted(self) {
            self.skip(committed, RowSkip::BeforeStart)?;
            self.catch_up(span.end)?;
        } else if let Some(partial) = committed.partial {
            self.leave_out(committed, partial)?;
            self.catch_up(span.end)?;
        } else {
            self.emit(committed, steps, fence)?;
        }
        self.delivered = span.end;
        Ok(true)
    }

    fn pass(&mut self, boundary: &Boundary) -> Result<bool> {
        if boundary.at <= self.delivered {
            return Ok(true);
        } else if boundary.at > self.until && self.can_stop()? {
            self.delivered = self.until;
            return Ok(false);
        }
        Ok(self.log.wait_covered(boundary.at, &self.pass_stop)?
            && self.catch_up(boundary.at).map(|()| true)?)
    }

    fn tupleless(&mut self, head: &Head) -> Result<()> {
        self.explain_tupleless(head)
    }

    fn low_wal_level(&mut self, span: Span, level: &str) -> Result<bool> {
        if span.end <= self.delivered {
            return Ok(true);
        } else if span.start >= self.until && self.can_stop()? {
            return Ok(false);
        }
        Err(self.rows_unlogged(format_args!("the source's wal_level is {level} at {}", span.start)))
    }

    #[inline]
    fn next_segment(&self) -> Lsn {
        self.next_segment
    }

    fn open_at_segment(&mut self, xids: Vec<Xid>) -> Result<()> {
        self.log.note_open(self.next_segment, xids)?;
        self.next_segment += self.log.header.cluster.segment_size.bytes();
        Ok(())
    }
}
