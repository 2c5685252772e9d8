//! One subscription at work: takes the pump's batches, steps its loads, and places barriers.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, Select};

use super::copier::Copier;
use super::load::Loads;
use super::options::Options;
use super::output::Output;
use super::position::{Durable, Position, Resume};
use super::schedule::Schedule;
use super::subscription::Subscription;
use super::tables::{Repair, Tables};
use crate::catalog::LogReader;
use crate::decode::TableId;
use crate::error::Result;
use crate::pump::{Batch, Mark};
use crate::reorder::Reorder;
use crate::resolve::Resolver;
use crate::runtime::Stop;
use crate::sink::{Notice, RowMatching, Sink};
use crate::telemetry::{SinkProgress, Suspension};
use crate::wal::{Lsn, Oid};

const BARRIER_EVERY: Duration = Duration::from_secs(1);
/// A load that a crash cuts short starts again, so what it alone has written is best not kept.
const BARRIER_EVERY_IN_LOAD: Duration = Duration::from_secs(60);

/// All that a worker touches.
pub struct Surroundings {
    pub log: LogReader,
    pub reorder: Reorder,
    pub sink: Box<dyn Sink>,
    pub notices: Receiver<Notice>,
    /// `None` in a drain, which neither loads nor places barriers.
    pub copier: Option<Box<dyn Copier>>,
    pub databases: Vec<Oid>,
    /// The databases whose tables need a load when they are first followed.
    pub loads_at_first: Vec<Oid>,
    pub progress: Arc<SinkProgress>,
    /// Ends even a transaction that is being emitted.
    pub stop: Stop,
}

pub struct Worker {
    reorder: Reorder,
    resolver: Resolver<Subscription>,
    /// The batch in hand, and the place in it of the next entry.
    batch: Option<(Arc<Batch>, usize)>,
    /// The newest that the reorder buffer has needed no WAL from before, and then the later ones.
    marks: VecDeque<Mark>,
    until: Lsn,
    /// The reload requests since the last barrier.
    answered: Vec<PathBuf>,
    last_barrier: Instant,
    was_settled: bool,
    flush_due: Option<Instant>,
}

impl Worker {
    pub fn new(
        with: Surroundings,
        options: &Options,
        position: Position,
        now: Instant,
    ) -> Result<Self> {
        let Surroundings { log, mut reorder, sink, notices, copier, databases, progress, .. } =
            with;
        let Position { mark, resume: Resume { delivered, roster, blind_databases, .. }, .. } =
            position;
        let repair = match (&copier, sink.row_matching()) {
            (None, _) => Repair::Nothing,
            (Some(_), RowMatching::LoggedColumns) => Repair::Load,
            (Some(_), RowMatching::Key) => Repair::SuspendAndLoad,
        };
        let parts = (
            Tables::new(roster, with.loads_at_first, repair, Schedule::new(now)),
            Output::new(sink, notices, progress, options.emits_commits),
            copier.map(|copier| Loads::new(copier, reorder.spill_dir.clone(), now)),
        );
        let subscribe = |at: &_| Subscription::open(at, parts, databases.clone(), options);
        let skipped = options.skipped_origins.clone();
        reorder.wants_messages = options.emits_messages;
        Ok(Self {
            resolver: Resolver::new(
                log,
                databases.clone(),
                skipped,
                (delivered, &blind_databases),
                with.stop,
                subscribe,
            )?,
            reorder,
            batch: None,
            marks: [mark].into(),
            until: Lsn::MAX,
            answered: Vec::new(),
            last_barrier: now,
            was_settled: true,
            flush_due: None,
        })
    }

    /// A pump that starts here gives the worker all that it needs.
    pub fn mark(&self) -> &Mark {
        &self.marks[0]
    }

    /// No commit that starts at or after `until` is taken, once no load is owed.
    pub fn set_until(&mut self, until: Lsn) {
        self.until = until;
    }

    /// `request` is reported with the first position that has taken it up.
    pub fn reload(&mut self, id: TableId, request: PathBuf) {
        self.resolver.subscriber.reload(&self.resolver.descriptors, id);
        self.answered.push(request);
    }

    pub fn wants_batch(&self) -> bool {
        self.batch.is_none()
    }

    /// Gives up the batch in hand. The next must be a pump's first.
    pub fn drop_batch(&mut self) {
        self.batch = None;
    }

    /// Takes the batch that follows the last one, or a pump's first. False: that pump starts too late.
    pub fn accept(&mut self, batch: Arc<Batch>) -> bool {
        if let Some(start) = batch.pump_start {
            if start > self.mark().position() {
                return false;
            }
            self.marks.truncate(1);
            self.reorder.restart(start);
        }
        self.batch = Some((batch, 0));
        true
    }

    /// Does what can be done now. Returns whether more can be done at once. `is_idle`: no other batch
    /// is waiting, so the sink's readers should see all that it has been given.
    pub fn step(&mut self, now: Instant, is_idle: impl FnOnce() -> bool) -> Result<bool> {
        self.resolver.subscriber.tables.schedule.now = now;
        self.hear()?;
        let has_more = self.take_batch()? | self.step_load()?;
        if self.batch.is_some() || is_idle() {
            self.flush_due = self.resolver.subscriber.output.sink.flush()?;
            self.hear()?;
        }
        let is_settled = self.is_settled();
        // The checkpoint is to show a load as owed from its start.
        let is_news = std::mem::replace(&mut self.was_settled, is_settled) && !is_settled;
        if self.barrier_due().is_some_and(|due| is_news || due <= now) {
            self.barrier(now)?;
        }
        self.publish();
        Ok(has_more)
    }

    fn hear(&mut self) -> Result<()> {
        let Subscription { output, tables, .. } = &mut self.resolver.subscriber;
        output.hear(&self.resolver.descriptors, tables)
    }

    /// Returns whether the rest of the batch need not wait for the log.
    fn take_batch(&mut self) -> Result<bool> {
        self.resolver.until = if self.is_settled() { self.until } else { Lsn::MAX };
        self.resolver.awaits_log = false;
        if let Some((batch, next)) = &mut self.batch {
            match self.reorder.take(batch, *next, &mut self.resolver)? {
                Some(refused) => *next = refused,
                None => {
                    let newest = self.marks.back().map_or(Lsn::NONE, Mark::position);
                    self.marks
                        .extend(batch.marks.iter().filter(|it| it.position() > newest).cloned());
                    self.batch = None;
                }
            }
        }
        let delivered = self.resolver.delivered.max(self.reorder.position());
        self.resolver.delivered = delivered;
        if !self.is_settled() {
            self.resolver.catch_up(delivered)?;
        }
        self.resolver.subscriber.tables.forget_snapshots_before(delivered);
        Ok(self.batch.is_some() && !self.resolver.awaits_log)
    }

    fn step_load(&mut self) -> Result<bool> {
        let (reorder, delivered) = (&self.reorder, self.resolver.delivered);
        // Up to there commits are passed over with no word to the load, so it must wait them out.
        let is_heard = reorder.position() >= self.resolver.silent_until();
        let open = || if is_heard { reorder.open_xids() } else { Vec::new() };
        let (mut stream, loads) = self.resolver.subscriber.split(&self.resolver.descriptors);
        // A source may flush a part of a record, and the rest only many seconds later.
        let reached = reorder.received.max(delivered);
        loads.map_or(Ok(false), |loads| loads.step(&mut stream, open, reached, delivered))
    }

    /// Whether every followed database is streaming, and no load is owed that may yet succeed.
    pub fn is_settled(&self) -> bool {
        self.resolver.has_all_descriptors()
            && !self.resolver.subscriber.tables.awaits_load(&self.resolver.descriptors)
    }

    /// Whether the sink has been given all up to the position that the worker is to stop at.
    pub fn has_arrived(&mut self) -> Result<bool> {
        if self.resolver.delivered < self.until || !self.is_settled() {
            return Ok(false);
        }
        // A row that the sink has held back can still make it ask for a load.
        self.resolver.subscriber.output.sink.drain()?;
        self.hear().map(|()| self.is_settled())
    }

    fn barrier_due(&self) -> Option<Instant> {
        let Subscription { loads, output, .. } = &self.resolver.subscriber;
        let group = loads.as_ref()?.group.as_ref();
        // A crash would lose the spool, and with it the `commit` lines of rows that are durable.
        if output.awaits_barrier() || group.is_some_and(|group| group.owed_commits > 0) {
            return None;
        }
        let is_only_load = group.is_some_and(|it| it.is_copying()) && !output.has_streamed;
        // An idle sink gets barriers too, as its file may have been rotated.
        Some(self.last_barrier + if is_only_load { BARRIER_EVERY_IN_LOAD } else { BARRIER_EVERY })
    }

    /// Asks the sink to make all so far durable. [`Worker::take_durable`] then gives the position.
    pub fn barrier(&mut self, now: Instant) -> Result<()> {
        let (position, oldest) = (self.reorder.position(), self.reorder.oldest());
        let needs_from = oldest.map_or(position, |(first, _)| first.min(position));
        while self.marks.get(1).is_some_and(|next| next.position() <= needs_from) {
            self.marks.pop_front();
        }
        self.last_barrier = now;
        let (mark, is_settled) = (self.mark().clone(), self.is_settled());
        let Subscription { tables, output, .. } = &mut self.resolver.subscriber;
        let resume = Resume {
            delivered: self.resolver.delivered,
            roster: tables.roster.clone(),
            blind_databases: self.resolver.descriptors.blind_databases(),
            oldest_open: oldest.map(|(_, xid)| xid),
        };
        let mut positions = output.progress.positions();
        (positions.oldest, positions.is_settled) = (oldest, is_settled);
        let durable = Durable {
            position: Position { mark, resume, sink: None },
            complete_at: positions.complete_at,
            answered: std::mem::take(&mut self.answered),
        };
        drop(positions);
        output.barrier(durable)?;
        self.hear()
    }

    pub fn awaits_barrier(&mut self) -> Result<bool> {
        self.hear()?;
        self.publish();
        Ok(self.resolver.subscriber.output.awaits_barrier())
    }

    pub fn take_durable(&mut self) -> Option<Durable> {
        self.resolver.subscriber.output.durable.pop_front()
    }

    fn suspended(&self) -> Vec<Suspension> {
        let at = &self.resolver.descriptors;
        let tables = self.resolver.subscriber.tables.wanting_load(at);
        let suspension = |(id, error): (TableId, &str)| Suspension {
            database: at.catalog(id.database).database.name.clone(),
            table: at.name(id),
            error: error.into(),
        };
        tables.filter_map(|(id, state)| Some((id, state.failure()?))).map(suspension).collect()
    }

    fn publish(&mut self) {
        if std::mem::take(&mut self.resolver.subscriber.tables.failures_changed) {
            self.resolver.subscriber.output.progress.positions().suspended = self.suspended();
        }
        let Subscription { output, skips, .. } = &mut self.resolver.subscriber;
        let mut positions = output.progress.positions();
        positions.delivered = positions.delivered.max(self.reorder.position());
        positions.examined = self.reorder.received;
        positions.complete_at = positions.complete_at.max(self.reorder.time);
        positions.rows += std::mem::take(&mut output.rows);
        for skips in [skips, &mut self.resolver.skips, &mut self.reorder.skips] {
            positions.skips.absorb(skips);
        }
    }

    /// When [`Worker::step`] has something to do, even if no channel has news.
    pub fn due(&self) -> Option<Instant> {
        let load = self.resolver.subscriber.loads.as_ref().and_then(|loads| loads.due);
        [self.barrier_due(), self.flush_due, load].into_iter().flatten().min()
    }

    pub fn notices(&self) -> &Receiver<Notice> {
        &self.resolver.subscriber.output.notices
    }

    /// Adds the channels whose news gives [`Worker::step`] something to do.
    pub fn listen<'a>(&'a self, select: &mut Select<'a>) {
        select.recv(self.notices());
        if self.resolver.awaits_log {
            select.recv(self.resolver.log.advances());
        }
        let group = self.resolver.subscriber.loads.as_ref().and_then(|loads| loads.group.as_ref());
        if let Some(group) = group.filter(|group| group.awaits_news()) {
            select.recv(&group.job.news);
        }
    }

    /// Gives the sink what is whole, and places a last barrier. After an error inside a transaction it
    /// takes that one back instead, where the sink can. Returns whether there is a barrier to wait for.
    pub fn finish(&mut self, now: Instant) -> Result<bool> {
        let is_whole =
            !(self.resolver.is_in_transaction || self.resolver.subscriber.output.is_in_transaction);
        let finished = if is_whole { self.finish_whole(now) } else { Ok(false) };
        if !is_whole || finished.is_err() {
            _ = self.resolver.subscriber.output.sink.abandon();
        }
        self.publish();
        finished
    }

    fn finish_whole(&mut self, now: Instant) -> Result<bool> {
        let (mut stream, loads) = self.resolver.subscriber.split(&self.resolver.descriptors);
        let keeps_position = loads.is_some();
        loads.map_or(Ok(()), |loads| loads.end_group(&mut stream))?;
        stream.output.sink.drain()?;
        self.hear()?;
        if keeps_position {
            self.barrier(now)?;
        }
        Ok(keeps_position)
    }
}
