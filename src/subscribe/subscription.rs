//! Takes the resolver's events, and sends each to the sink, to a load's spool or nowhere.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::ddl::{Ddl, enrol_all, note_names};
use super::load::Loads;
use super::options::Options;
use super::output::{Destination, Output, Stream};
use super::table_state::LoadReason;
use super::tables::Tables;
use crate::catalog::RelationKind;
use crate::decode::{MessagePlace, Stamp, Table, TableId};
use crate::error::{Error, Result};
use crate::resolve::{Descriptors, Event, Subscriber};
use crate::sink::Change;
use crate::telemetry::{RowSkip, RowSkips};
use crate::wal::Oid;

pub enum Route {
    Sink(Destination),
    Spool(Arc<Table>),
}

pub(super) struct Subscription {
    pub tables: Tables,
    pub output: Output,
    /// `None` in a drain.
    pub loads: Option<Loads>,
    pub skips: RowSkips,
    ddl: Ddl,
    databases: Vec<Oid>,
    /// The database and commit of the transaction that has begun.
    transaction: Option<(Oid, Stamp)>,
}

impl Subscription {
    pub fn open(
        at: &Descriptors,
        (mut tables, mut output, loads): (Tables, Output, Option<Loads>),
        databases: Vec<Oid>,
        options: &Options,
    ) -> Result<Self> {
        tables.select(at, options.selection.clone(), &databases);
        tables.adopt_rules(at, options.rules.clone());
        let stream = &mut Stream { at, tables: &mut tables, output: &mut output };
        for &database in &databases {
            note_names(stream, database, BTreeSet::new());
            enrol_all(stream, database);
        }
        let described =
            stream.output.sink.adopt(&stream.tables.roster.tables, &stream.tables.loads_at_first);
        stream.output.hear(at, stream.tables)?;
        for &id in &described {
            if at.is_visible(id) && stream.tables.is_in_sink(id) {
                let table = &stream.plan(id)?;
                stream.output.write(Change::Describe { table, stamp: None })?;
            }
        }
        if !described.is_empty() {
            stream.commit()?;
        }
        let (skips, ddl, transaction) = Default::default();
        Ok(Self { tables, output, loads, skips, ddl, databases, transaction })
    }

    pub fn split<'a>(&'a mut self, at: &'a Descriptors) -> (Stream<'a>, Option<&'a mut Loads>) {
        (Stream { at, tables: &mut self.tables, output: &mut self.output }, self.loads.as_mut())
    }

    /// Leaves out the table's changes until it has been loaded again. A partitioned table stands for
    /// its partitions.
    pub fn reload(&mut self, at: &Descriptors, id: TableId) {
        let is_part = |it: &TableId| {
            it.database == id.database
                && at.catalog(id.database).lineage(it.oid).any(|(oid, _)| oid == id.oid)
        };
        let ids = match at.relation(id).map(|it| it.kind) {
            // No table is in the roster before its database has started.
            Some(_) if at.start_of(id.database).is_none() => {
                let oids = at.catalog(id.database).relations().map(|(oid, _)| oid);
                (oids.map(|oid| TableId { oid, ..id }).filter(is_part))
                    .filter(|&it| at.is_visible(it) && self.tables.is_wanted(at, it))
                    .collect()
            }
            Some(RelationKind::Partitioned) => {
                self.tables.roster.tables.iter().copied().filter(is_part).collect()
            }
            None if self.databases.contains(&id.database) => vec![id],
            _ => Vec::from_iter(self.tables.follows(id).then_some(id)),
        };
        for id in ids {
            self.tables.schedule.forgive(id);
            self.tables.need_copy(id, LoadReason::Requested);
        }
    }

    #[inline(never)]
    fn take_other(&mut self, at: &Descriptors, event: Event<'_, Route>) -> Result<()> {
        let stream = &mut Stream { at, tables: &mut self.tables, output: &mut self.output };
        let group = self.loads.as_mut().and_then(|loads| loads.group.as_mut());
        match event {
            Event::Begin { database, stamp, alters } => {
                self.transaction = Some((database, stamp));
                stream.tables.current = (stamp.xid, stamp.commit_lsn);
                stream.tables.is_rerouted |= !stream.tables.roster.load_snapshots.is_empty();
                self.loads.as_mut().map_or(Ok(()), |loads| loads.begin(stream, database, alters))
            }
            Event::Row { route: Route::Sink(_), .. } => unreachable!("`take` writes these itself"),
            Event::Row { route: Route::Spool(table), row } => {
                group.expect("a route lasts no longer than its load").spool(table, row)
            }
            // Its load's snapshot has to see this transaction.
            Event::Rewrite { id, .. }
                if stream.tables.follows(id) && !stream.tables.streams(id) =>
            {
                Ok(())
            }
            Event::Rewrite { id, file, stamp } => self.ddl.rewrite(stream, id, file, stamp),
            Event::Truncate { id, stamp } => match stream.tables.why_skipped(id) {
                None => {
                    let table = &stream.plan(id)?;
                    table.relation.file.inspect(|file| stream.renew_tids(table, file.file));
                    stream.output.write(Change::Truncate { table, stamp: Some(stamp) })
                }
                Some(reason) => {
                    self.skips.count(reason);
                    Ok(())
                }
            },
            Event::SkippedOrigin(id) => {
                self.skips.count(stream.tables.why_skipped(id).unwrap_or(RowSkip::SkippedOrigin));
                stream.tables.roster.note_skipped_origin(id);
                Ok(())
            }
            Event::Message(message) => {
                stream.output.write(Change::Message(&message))?;
                stream.output.has_streamed = true;
                match message.place {
                    MessagePlace::InTransaction(_) => Ok(()),
                    MessagePlace::Alone { .. } => stream.commit(),
                }
            }
            Event::WillAlter(alteration) => self.ddl.will_alter(stream, alteration),
            Event::Altered(alteration) => self.ddl.altered(stream, alteration, &self.databases),
            Event::Commit => {
                let transaction @ (_, stamp) = self.transaction.expect("it has begun");
                self.ddl.conclude(stream, stamp)?;
                stream.output.has_streamed |= stream.output.changes > 0;
                let is_spooled = group.map_or(Ok(false), |it| it.spool_commit(stream, stamp))?;
                stream.output.commit(at, stream.tables, (!is_spooled).then_some(transaction))
            }
        }
    }
}

impl Subscriber for Subscription {
    type Route = Route;

    fn route(&mut self, at: &Descriptors, id: TableId) -> Result<Result<Route, RowSkip>> {
        let (mut stream, loads) = self.split(at);
        if stream.tables.loading.contains(&id)
            && let Some(group) = loads.and_then(|loads| loads.group.as_mut())
            && group.spools(&mut stream, id)
        {
            return stream.plan(id).map(|table| Ok(Route::Spool(table)));
        }
        // SET LOGGED or SET ACCESS METHOD fills a table that is not in the stream yet.
        let joins = || at.relation(id).is_some_and(|it| it.file.is_none()) && stream.is_wanted(id);
        match stream.tables.why_skipped(id) {
            Some(reason) if reason != RowSkip::UnselectedTable || !joins() => Ok(Err(reason)),
            _ => stream.plan(id).map(|table| Ok(Route::Sink(stream.destination(table)))),
        }
    }

    #[inline]
    fn take_rerouted(&mut self) -> bool {
        std::mem::take(&mut self.tables.is_rerouted)
    }

    #[inline(always)]
    fn take(&mut self, at: &Descriptors, event: Event<'_, Route>) -> Result<()> {
        match event {
            Event::Row { route: Route::Sink(to), row } => {
                self.output.row(at, &mut self.tables, to, row)
            }
            event => self.take_other(at, event),
        }
    }

    fn follows(&self, id: TableId) -> bool {
        self.tables.follows(id)
    }

    fn selects(&self, at: &Descriptors, id: TableId) -> bool {
        self.tables.is_wanted(at, id)
    }

    fn streams(&self, id: TableId) -> bool {
        self.tables.streams(id)
    }

    fn give_up(&mut self, at: &Descriptors, id: TableId, error: Error) -> Result<()> {
        self.tables.fail(at, id, error)
    }
}
