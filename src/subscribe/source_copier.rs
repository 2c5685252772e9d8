//! Reads a group of tables from the source, on a thread of its own, without harming its application.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, RecvTimeoutError, Sender, bounded, select};
use tracing::{Span, debug, info, warn};

use super::copier::{Copier, CopyJob, CopyNews, CopyRequest};
use crate::error::{Class, Error, Result};
use crate::pgwire::ConnInfo;
use crate::runtime::{Cores, Stop};
use crate::source::reading::{Backends, LockQueue, Reading, Selects};
use crate::telemetry::SinkProgress;
use crate::wal::Oid;

const QUEUED_COPIES: usize = 16;
/// Most waits end sooner than this, and are not worth a message.
const QUIET_WAIT: Duration = Duration::from_secs(1);
/// DDL that is seen in the lock queue twice in a row is let through.
const WATCH_EVERY: Duration = Duration::from_secs(1);
/// A sink that takes nothing for this long counts as down, although nothing has failed.
const SINK_PATIENCE: Duration = Duration::from_secs(20);

pub struct SourceCopier {
    /// How to reach each followed database.
    pub databases: Vec<(Oid, ConnInfo)>,
    pub progress: Arc<SinkProgress>,
}

impl Copier for SourceCopier {
    fn start(&mut self, request: CopyRequest) -> CopyJob {
        let mut databases = self.databases.iter();
        let (_, source) =
            databases.find(|(oid, _)| *oid == request.database).expect("it is followed");
        let ((tell, news), (go, hear), stop) =
            (bounded(QUEUED_COPIES), bounded(1), Stop::default());
        let copy = TableCopy {
            source: source.clone(),
            request,
            news: tell,
            go: hear,
            stop: stop.clone(),
            progress: Arc::clone(&self.progress),
        };
        Cores::allowed().spawn_unpinned("loader", move || {
            _ = copy.news.send(CopyNews::Ended(copy.run()));
        });
        CopyJob { news, go, stop }
    }
}

struct TableCopy {
    source: ConnInfo,
    request: CopyRequest,
    news: Sender<CopyNews>,
    go: Receiver<Selects>,
    stop: Stop,
    progress: Arc<SinkProgress>,
}

impl TableCopy {
    fn run(&self) -> Result<()> {
        let CopyRequest { oids, open, passed, .. } = &self.request;
        let mut reading =
            self.wait(|waiting| Reading::open(&self.source, oids, *passed, waiting))?;
        if reading.tables.is_empty() {
            return Ok(());
        }
        self.wait(|waiting| reading.wait_out_writers(open, waiting))?;
        let (backends, queue, span) =
            (reading.backends.clone(), reading.lock_queue(), Span::current());
        let (read, objection) = std::thread::scope(|scope| {
            let (is_reading, done) = bounded::<()>(0);
            let backends = &backends;
            let watcher = scope.spawn(move || {
                let _span = span.enter();
                self.watch(queue, &done).inspect(|why| self.let_go(why, backends))
            });
            let read = self.read(reading);
            drop(is_reading);
            (read, watcher.join().expect("the watcher does not panic"))
        });
        if objection.is_none() && read.as_ref().is_err_and(|error| error.class() == Class::Retry) {
            terminate(&backends);
        }
        read.map_err(|error| objection.map_or(error, Error::retry))
    }

    /// Runs `work`, and shows what that says it is waiting for.
    fn wait<T>(
        &self,
        work: impl FnOnce(&mut dyn FnMut(&str) -> Result<()>) -> Result<T>,
    ) -> Result<T> {
        let (since, mut has_told) = (Instant::now(), false);
        let waited = work(&mut |what| {
            if since.elapsed() > QUIET_WAIT && !std::mem::replace(&mut has_told, true) {
                let waiting = format!("waiting for {what}");
                info!("the load is {waiting}");
                self.progress.load.update(|load| load.obstacle = Some(waiting));
            }
            if self.stop.requested() { Err(Error::stopped()) } else { Ok(()) }
        });
        if has_told {
            self.progress.load.update(|load| load.obstacle = None);
        }
        waited
    }

    fn read(&self, mut reading: Reading) -> Result<()> {
        reading.lock()?;
        let snapshot = self.wait(|waiting| reading.snapshot(waiting))?;
        let (snapshot_end, keep_going) = (snapshot.end, &|| !self.stop.requested());
        self.tell(CopyNews::Snapshot(snapshot, reading.tables.clone()))?;
        let selects = select! {
            recv(self.go) -> selects => selects.map_err(|_| Error::stopped())?,
            recv(self.stop.signal()) -> _ => return Err(Error::stopped()),
        };
        reading.copy(&selects, keep_going, &|copied| self.tell(CopyNews::Rows(copied)).is_ok())?;
        self.tell(CopyNews::Copied)?;
        reading.finish(snapshot_end, keep_going)
    }

    fn tell(&self, news: CopyNews) -> Result<()> {
        let is_sent = !self.stop.requested()
            && select! {
                send(self.news, news) -> sent => sent.is_ok(),
                recv(self.stop.signal()) -> _ => false,
            };
        is_sent.then_some(()).ok_or_else(Error::stopped)
    }

    /// A lock keeps DDL waiting, and all queries behind that. A snapshot holds back vacuum.
    /// Returns why the tables must be let go, if that comes before the reading is `done`.
    fn watch(&self, mut queue: LockQueue, done: &Receiver<()>) -> Option<String> {
        let (sink, mut earlier, mut has_warned) = (&self.progress.waits, None, false);
        while done.recv_timeout(WATCH_EVERY) == Err(RecvTimeoutError::Timeout) {
            if sink.failure().is_some() || sink.longest() > SINK_PATIENCE {
                return Some("the load let go of its tables, as the sink is down".into());
            }
            // The source may have no room for the session now, and have it the next time.
            let queued = queue.first().unwrap_or_else(|error| {
                if !std::mem::replace(&mut has_warned, true) {
                    warn!(
                        "the load cannot see DDL that waits for it, and so cannot give way: {error}"
                    );
                }
                None
            });
            if let Some((who, table)) = queued.as_ref().filter(|_| queued == earlier) {
                return Some(format!("the load gave way to {who} on {table}"));
            }
            earlier = queued;
        }
        None
    }

    fn let_go(&self, why: &str, backends: &Backends) {
        // The subscription may be blocked on its sink, and hear of it much later.
        self.progress.load.start_again(why.into());
        self.stop.request();
        terminate(backends);
    }
}

fn terminate(backends: &Backends) {
    if let Err(error) = backends.terminate() {
        debug!("cannot make sure that the load's sessions have ended: {error}");
    }
}
