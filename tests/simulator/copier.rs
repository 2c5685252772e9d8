//! A copier that keeps the promises of `Copier` and no more, one step at a time.

use std::collections::VecDeque;

use crossbeam::channel::{Receiver, Sender, bounded, unbounded};
use walpump::error::Error;
use walpump::runtime::Stop;
use walpump::source::reading::{Copied, Selects, SourceTable};
use walpump::subscribe::{Copier, CopyJob, CopyNews, CopyRequest};
use walpump::wal::{Lsn, Oid, Xid};

use crate::source::Source;
use crate::{Dice, note};

/// Hands each copy to the simulation.
pub struct Requests(pub Sender<TableCopy>);

enum Stage {
    /// For these commits to become visible.
    Waiting(Vec<Xid>),
    AwaitingGo,
    Sending,
    AwaitingFlush,
    /// The locks are gone already, and the subscription has yet to hear.
    Failing(Error),
    Ended,
}

pub struct TableCopy {
    request: CopyRequest,
    news: Sender<CopyNews>,
    go: Receiver<Selects>,
    stop: Stop,
    stage: Stage,
    rows: VecDeque<Copied>,
    snapshot_end: Lsn,
}

impl Copier for Requests {
    fn start(&mut self, request: CopyRequest) -> CopyJob {
        note!("  copy of {:?}, but for {:?}", request.oids, request.open);
        let ((tell, news), (go, hear), stop) = (unbounded(), bounded(1), Stop::default());
        let copy = TableCopy {
            request,
            news: tell,
            go: hear,
            stop: stop.clone(),
            stage: Stage::Waiting(Vec::new()),
            rows: VecDeque::new(),
            snapshot_end: Lsn::NONE,
        };
        self.0.send(copy).unwrap();
        CopyJob { news, go, stop }
    }
}

impl TableCopy {
    /// Comes before the source moves on from the request.
    pub fn note_writers(mut self, source: &Source) -> Self {
        let CopyRequest { oids, open, .. } = &self.request;
        let committed = source.running.iter().filter(|it| it.commit_end.is_some());
        let writers = committed.filter(|it| oids.iter().any(|&oid| it.writes(oid)));
        let awaited = writers.map(|it| it.top).filter(|top| !open.contains(top));
        self.stage = Stage::Waiting(awaited.collect());
        self
    }

    pub fn is_over(&self) -> bool {
        self.stop.requested() || matches!(self.stage, Stage::Ended)
    }

    pub fn reads(&self, table: Oid) -> bool {
        matches!(self.stage, Stage::AwaitingGo | Stage::Sending)
            && self.request.oids.contains(&table)
    }

    pub fn fail(&mut self, error: Error) {
        if !self.is_over() {
            self.stage = Stage::Failing(error);
        }
    }

    fn tell(&self, news: CopyNews) {
        _ = self.news.send(news);
    }

    pub fn step(&mut self, dice: &mut Dice, source: &Source) {
        match &self.stage {
            Stage::Waiting(xids) if source.running.iter().any(|it| xids.contains(&it.top)) => {}
            Stage::Waiting(_) => self.take_snapshot(dice, source),
            Stage::AwaitingGo if self.go.try_recv().is_ok() => self.stage = Stage::Sending,
            Stage::Sending => match self.rows.pop_front() {
                Some(rows) => self.tell(CopyNews::Rows(rows)),
                None => {
                    self.tell(CopyNews::Copied);
                    self.stage = Stage::AwaitingFlush;
                }
            },
            Stage::AwaitingFlush if source.flushed >= self.snapshot_end => self.end(Ok(())),
            Stage::Failing(error) => self.end(Err(error.clone())),
            Stage::AwaitingGo | Stage::AwaitingFlush | Stage::Ended => {}
        }
    }

    fn end(&mut self, result: Result<(), Error>) {
        note!("  the copy ends: {result:?}");
        self.tell(CopyNews::Ended(result));
        self.stage = Stage::Ended;
    }

    fn take_snapshot(&mut self, dice: &mut Dice, source: &Source) {
        let (oids, visible) = (&mut self.request.oids, &source.visible);
        oids.retain(|oid| visible.tables.contains_key(oid));
        if dice.below(4) == 0 || oids.iter().any(|&oid| source.is_locked(oid)) {
            oids.truncate(1);
        }
        match oids.first() {
            None => return self.end(Ok(())),
            Some(&oid) if source.is_locked(oid) => return self.fail(Error::retry("lock timeout")),
            Some(_) => {}
        }
        let mut tables = Vec::new();
        for (place, &oid) in oids.iter().enumerate() {
            let (table, mut found) = (&visible.tables[&oid], SourceTable::default());
            (found.oid, found.name) = (oid, table.name.clone());
            (found.file, found.types) = (table.file, table.types.clone());
            tables.push(found);
            let label = visible.label_of(oid);
            let lines = table.rows.iter().map(|(key, value)| format!("{key} {value} {label}\n"));
            let copied =
                |lines: &[String]| Copied { table: place, lines: lines.concat().into(), blocks: 1 };
            self.rows.extend(Vec::from_iter(lines).chunks(4).map(copied));
        }
        let snapshot = source.snapshot();
        note!("  {snapshot:?} of {oids:?}");
        (self.snapshot_end, self.stage) = (snapshot.end, Stage::AwaitingGo);
        self.tell(CopyNews::Snapshot(snapshot, tables));
    }
}
