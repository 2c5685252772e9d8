//! Joins the rows that tables already have to the stream, so that none is lost or doubled.
//!
//! One group of tables is loaded at a time, under one snapshot. Commits that the snapshot sees are
//! left out for those tables. A commit that it does not see waits until their rows are out; other
//! commits go on meanwhile.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam::channel::RecvTimeoutError;

use super::emit::Output;
use super::loader::{Loader, News, POLL};
use super::select_list::{is_same, select_list};
use super::tables::{Owed, Tables};
use crate::decode::{Table, TableId};
use crate::error::{Class, Error, Result};
use crate::failpoint;
use crate::pgwire::ConnInfo;
use crate::runtime::{Cores, Stop};
use crate::source::reading::{Copied, Reading, Snapshot, SourceTable};
use crate::telemetry::{LoadProgress, Wait, Waits};
use crate::wal::{Lsn, Oid, Xid};

const REST_PER_LOAD_TIME: u32 = 2;
const LONGEST_REST: Duration = Duration::from_secs(600);
const FIRST_BACKOFF: Duration = Duration::from_millis(5);
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);

/// Where rows are loaded from.
pub struct LoadSource {
    /// How to reach each followed database.
    pub databases: Vec<(Oid, ConnInfo)>,
    /// The databases whose tables need a load when they are first followed.
    pub loads_at_first: Vec<Oid>,
    pub progress: Arc<LoadProgress>,
    pub sink: Waits,
}

enum Stage {
    Preparing,
    /// The snapshot is taken, and the stream has yet to reach the tables' descriptors.
    Waiting(Arc<Snapshot>, Vec<SourceTable>),
    Copying(Arc<Snapshot>, Vec<Arc<Table>>),
}

struct Group {
    database: Oid,
    oids: BTreeSet<Oid>,
    loader: Loader,
    stage: Stage,
    /// Commits to the tables that the stream has passed since the loader started.
    passed: Vec<(Xid, Lsn)>,
    /// Earlier commits that made loads owed, and may have locked none of the tables.
    causes: Vec<(Xid, Lsn)>,
}

pub(super) struct Loads {
    pub source: LoadSource,
    cores: Cores,
    group: Option<Group>,
    /// The next group starts after this, so that one table in trouble holds up no other.
    cursor: Option<TableId>,
    not_before: Instant,
    started: Instant,
    /// A table that needs load after load must not keep the source busy all the time.
    rests: BTreeMap<TableId, Instant>,
    backoff: Duration,
    complaint: Option<Error>,
    /// Outlasts a group that has to start again.
    wait: Option<Wait>,
}

/// What a load works on.
pub(super) struct Stream<'a> {
    pub tables: &'a mut Tables,
    pub output: &'a mut Output,
    pub delivered: Lsn,
    pub stop: &'a Stop,
}

impl Loads {
    pub fn new(source: LoadSource) -> Self {
        let (group, cursor, backoff, complaint, wait) = Default::default();
        Self {
            source,
            cores: Cores::allowed(),
            group,
            cursor,
            not_before: Instant::now(),
            started: Instant::now(),
            rests: BTreeMap::new(),
            backoff,
            complaint,
            wait,
        }
    }

    pub fn is_copying(&self) -> bool {
        self.group.as_ref().is_some_and(|group| matches!(group.stage, Stage::Copying(..)))
    }

    /// The tables of `database` that are on their way.
    #[inline]
    pub fn group_in(&self, database: Oid) -> Option<&BTreeSet<Oid>> {
        self.group.as_ref().filter(|group| group.database == database).map(|group| &group.oids)
    }

    /// Starts again if the table is on its way, as its snapshot is older than the request.
    pub fn restart_for(&mut self, id: TableId) {
        self.group.take_if(|group| group.database == id.database && group.oids.contains(&id.oid));
    }

    /// No load is owed any more, perhaps because the last table that needed one was dropped.
    pub fn call_off(&mut self) {
        if self.cursor.take().is_some() {
            (self.group, self.complaint, self.wait) = (None, None, None);
            self.source.progress.clear();
        }
    }

    /// Takes one step, waiting up to `patience` for it.
    pub fn advance(
        &mut self,
        stream: &mut Stream<'_>,
        open: impl FnOnce() -> Vec<Xid>,
        received: Lsn,
        patience: Duration,
    ) -> Result<()> {
        if self.group.is_none() && Instant::now() >= self.not_before {
            self.start_group(stream.tables, open);
        }
        // A source may flush a part of a record, and the rest only many seconds later.
        self.begin_if_ready(stream, received.max(stream.delivered))?;
        self.hear(stream, patience)
    }

    /// Comes before a commit that touches the group's tables.
    pub fn before_commit(&mut self, stream: &mut Stream<'_>, xid: Xid, commit: Lsn) -> Result<()> {
        while let Some(group) = &mut self.group {
            match &group.stage {
                Stage::Preparing if !group.loader.is_armed() => {
                    group.passed.push((xid, commit));
                    break;
                }
                Stage::Waiting(snapshot, _) | Stage::Copying(snapshot, _)
                    if snapshot.sees(xid, commit) =>
                {
                    break;
                }
                _ if stream.stop.requested() => self.group = None,
                _ => {
                    self.begin_if_ready(stream, Lsn::MAX)?;
                    stream.output.sink.flush()?;
                    self.hear(stream, POLL)?;
                }
            }
        }
        Ok(())
    }

    fn start_group(&mut self, tables: &Tables, open: impl FnOnce() -> Vec<Xid>) {
        let owed = &tables.roster.owed;
        let later = owed.range((self.cursor.map_or(Unbounded, Excluded), Unbounded));
        let mut ids = later
            .chain(owed.iter())
            .map(|(&id, _)| id)
            .filter(|&id| {
                tables.can_load(id)
                    && self.rests.get(&id).is_none_or(|&until| until < Instant::now())
            })
            .peekable();
        let Some(&first @ TableId { database, .. }) = ids.peek() else {
            self.wait = None;
            return;
        };
        self.wait.get_or_insert_with(|| self.source.progress.waits.begin());
        let ids =
            ids.take(Reading::MOST_TABLES).take_while(|&id| id.database == database && id >= first);
        let oids: BTreeSet<_> = ids.map(|id| id.oid).collect();
        let (_, source) =
            self.source.databases.iter().find(|(oid, _)| *oid == database).expect("it is followed");
        let progress = Arc::clone(&self.source.progress);
        progress.update(|load| load.tables_left = owed.len());
        let loader = Loader::start(
            &self.cores,
            source.clone(),
            Vec::from_iter(oids.clone()),
            open(),
            progress,
            self.source.sink.clone(),
        );
        (self.cursor, self.started) = (Some(first), Instant::now());
        let (stage, causes) = (Stage::Preparing, tables.roster.causes.clone());
        self.group = Some(Group { database, oids, loader, stage, passed: Vec::new(), causes });
    }

    fn hear(&mut self, stream: &mut Stream<'_>, patience: Duration) -> Result<()> {
        let is_unwanted = |group: &mut Group| match &group.stage {
            Stage::Copying(_, tables) => {
                !tables.iter().all(|table| stream.tables.can_load(table.id))
            }
            Stage::Preparing | Stage::Waiting(..) => false,
        };
        self.group.take_if(is_unwanted);
        let Some(group) = &mut self.group else { return Ok(()) };
        match group.loader.news.recv_timeout(patience) {
            Err(RecvTimeoutError::Timeout) => {}
            Ok(News::Snapshot(snapshot, tables)) => {
                let mut passed = group.passed.iter().chain(&group.causes);
                if !passed.all(|&(xid, commit)| snapshot.sees(xid, commit)) {
                    self.try_later();
                    return Ok(());
                }
                group.oids = tables.iter().map(|table| table.oid).collect();
                group.stage = Stage::Waiting(Arc::new(snapshot), tables);
                self.begin_if_ready(stream, stream.delivered)?;
            }
            Ok(News::Rows(Copied { table, lines, blocks })) => {
                let Stage::Copying(_, tables) = &group.stage else {
                    unreachable!("rows follow a go")
                };
                let rows = stream.output.load(&tables[table], &lines)?;
                self.source.progress.update(|load| load.copied(&tables[table], rows, blocks));
                self.wait.iter().for_each(Wait::restart);
                failpoint::reach("rows loaded");
            }
            Ok(News::Ended(Ok(()))) => self.finish(stream)?,
            Ok(News::Ended(Err(error))) if error.class() == Class::Retry => {
                if self.complaint.as_ref() != Some(&error) {
                    eprintln!("walpump: {error}. The load will start again");
                }
                self.source.progress.update(|load| load.obstacle = Some(error.to_string()));
                self.complaint = Some(error);
                self.try_later();
            }
            Ok(News::Ended(Err(error))) => return Err(error),
            Err(RecvTimeoutError::Disconnected) => unreachable!("the loader says how it ends"),
        }
        Ok(())
    }

    /// No commit that ends by `reached` is still to come. [`Lsn::MAX`]: the stream cannot wait.
    fn begin_if_ready(&mut self, stream: &mut Stream<'_>, reached: Lsn) -> Result<()> {
        let Some(group) = &mut self.group else { return Ok(()) };
        let Stage::Waiting(snapshot, sources) = &group.stage else { return Ok(()) };
        // Until then a descriptor may have a name or key that the snapshot's rows have outgrown.
        if reached < snapshot.flushed {
            self.wait.iter().for_each(Wait::restart);
            return Ok(());
        }
        let mut tables = Vec::new();
        for source in sources {
            let id = TableId { database: group.database, oid: source.oid };
            let table = stream.tables.can_load(id).then(|| stream.tables.table(id));
            let Some(table) = table.transpose()? else { continue };
            if is_same(&table, source) {
                tables.push(table);
            } else if stream.delivered >= snapshot.end && !stream.tables.is_blind(id.database) {
                // The stream has passed all that the snapshot sees, so waiting cannot help.
                return Err(Error::permanent(format!(
                    "cannot load {table}: at {} its file or column types on the source are not \
                     those in the descriptor log. Run `walpump remove` and start afresh",
                    stream.delivered
                )));
            }
        }
        if tables.len() < sources.len() {
            self.try_later();
            return Ok(());
        }
        let catalog = stream.tables.catalog(group.database);
        let selects =
            tables.iter().map(|table| select_list(catalog, table)).collect::<Result<_, _>>()?;
        _ = group.loader.go.send(selects);
        for table in &tables {
            stream.tables.owe(table.id, Owed::Rows);
            stream.output.sink.begin_load(table, None)?;
        }
        let blocks = sources.iter().map(|source| u64::from(source.blocks)).sum();
        self.source.progress.update(|load| load.begin(blocks));
        group.stage = Stage::Copying(Arc::clone(snapshot), tables);
        stream.output.sink.commit()
    }

    fn finish(&mut self, stream: &mut Stream<'_>) -> Result<()> {
        let Some(Group { stage: Stage::Copying(snapshot, tables), .. }) = self.group.take() else {
            // The tables are gone from the source, as the stream will show.
            self.try_later();
            return Ok(());
        };
        let rest = Instant::now() + (REST_PER_LOAD_TIME * self.started.elapsed()).min(LONGEST_REST);
        self.rests.retain(|_, until| *until > Instant::now());
        for table in &tables {
            stream.tables.loaded(table.id, Some(Arc::clone(&snapshot)));
            stream.output.sink.end_load(table)?;
            self.rests.insert(table.id, rest);
            // A rename that the snapshot sees may have come by since the load began.
            stream.output.sink.describe(&stream.tables.table(table.id)?, None)?;
        }
        stream.output.sink.commit()?;
        (self.backoff, self.complaint, self.wait) = (Duration::ZERO, None, None);
        let left = if stream.tables.owes_rows() { stream.tables.roster.owed.len() } else { 0 };
        self.source.progress.finish(tables.len(), left);
        Ok(())
    }

    fn try_later(&mut self) {
        self.group = None;
        self.backoff = (2 * self.backoff).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
        self.not_before = Instant::now() + self.backoff;
    }
}
