//! The thread that reads one group of tables from the source for the decoder.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, RecvTimeoutError, SendTimeoutError, Sender, bounded};

use crate::error::{Error, Result};
use crate::pgwire::ConnInfo;
use crate::runtime::{Cores, Stop};
use crate::source::reading::{Copied, LockQueue, Reading, Selects, Snapshot, SourceTable};
use crate::telemetry::{LoadProgress, Waits};
use crate::wal::{Oid, Xid};

const QUEUED_COPIES: usize = 16;
/// Most writers end sooner than this, and are not worth a message.
const QUIET_WAIT: Duration = Duration::from_secs(1);
/// DDL that is seen in the lock queue twice in a row is let through.
const WATCH_EVERY: Duration = Duration::from_secs(1);
pub(super) const POLL: Duration = Duration::from_millis(50);

pub(super) enum News {
    Snapshot(Snapshot, Vec<SourceTable>),
    Rows(Copied),
    Ended(Result<()>),
}

/// Dropping it ends the thread.
pub(super) struct Loader {
    pub news: Receiver<News>,
    /// The answer to a snapshot that will do.
    pub go: Sender<Selects>,
    is_armed: Arc<AtomicBool>,
    stop: Stop,
}

struct Job {
    source: ConnInfo,
    oids: Vec<Oid>,
    open: Vec<Xid>,
    news: Sender<News>,
    go: Receiver<Selects>,
    is_armed: Arc<AtomicBool>,
    stop: Stop,
    progress: Arc<LoadProgress>,
    sink: Waits,
    /// Why the tables must be let go.
    objection: OnceLock<String>,
}

impl Loader {
    /// `open` are transactions whose commits the decoder has not come to.
    pub fn start(
        cores: &Cores,
        source: ConnInfo,
        oids: Vec<Oid>,
        open: Vec<Xid>,
        progress: Arc<LoadProgress>,
        sink: Waits,
    ) -> Self {
        let ((tell, news), (go, hear)) = (bounded(QUEUED_COPIES), bounded(1));
        let loader = Self { news, go, is_armed: Arc::default(), stop: Stop::default() };
        let (is_armed, stop) = (Arc::clone(&loader.is_armed), loader.stop.clone());
        let objection = OnceLock::new();
        let job = Job {
            source,
            oids,
            open,
            news: tell,
            go: hear,
            is_armed,
            stop,
            progress,
            sink,
            objection,
        };
        cores.spawn_unpinned("loader", move || _ = job.news.send(News::Ended(job.run())));
        loader
    }

    /// The snapshot is about to be taken, so a commit that is passed over now may not be in it.
    pub fn is_armed(&self) -> bool {
        self.is_armed.load(SeqCst)
    }
}

impl Drop for Loader {
    fn drop(&mut self) {
        self.stop.request();
    }
}

impl Job {
    fn run(&self) -> Result<()> {
        let mut reading = Reading::open(&self.source, &self.oids)?;
        if reading.tables.is_empty() {
            return Ok(());
        }
        let (since, mut has_told) = (Instant::now(), false);
        let waited = reading.wait_out_writers(&self.open, |writers| {
            if since.elapsed() > QUIET_WAIT && !std::mem::replace(&mut has_told, true) {
                let writers: Vec<_> =
                    writers.iter().map(|(xid, who)| format!("{xid} ({who})")).collect();
                let waiting = format!("waiting for transactions to end: {}", writers.join(", "));
                eprintln!("walpump: the load is {waiting}");
                self.progress.update(|load| load.obstacle = Some(waiting));
            }
            if self.stop.requested() { Err(unwanted()) } else { Ok(()) }
        });
        self.progress.update(|load| load.obstacle = None);
        waited?;
        let queue = reading.lock_queue();
        let read = std::thread::scope(|scope| {
            let (_reading, done) = bounded::<()>(0);
            scope.spawn(move || self.watch(queue, &done));
            self.read(reading)
        });
        read.map_err(|error| self.objection.get().map_or(error, Error::retry))
    }

    fn keeps_going(&self) -> bool {
        !self.stop.requested() && self.objection.get().is_none()
    }

    fn read(&self, mut reading: Reading) -> Result<()> {
        reading.lock()?;
        self.is_armed.store(true, SeqCst);
        let snapshot = reading.snapshot()?;
        let snapshot_end = snapshot.end;
        self.news.send(News::Snapshot(snapshot, reading.tables.clone())).map_err(|_| unwanted())?;
        let selects = loop {
            match self.go.recv_timeout(POLL) {
                Err(RecvTimeoutError::Timeout) if self.keeps_going() => {}
                answer => break answer.map_err(|_| unwanted())?,
            }
        };
        reading.copy(&selects, &|| self.keeps_going(), &|copied| self.pass_on(copied))?;
        reading.finish(snapshot_end, &|| !self.stop.requested())
    }

    /// False: the copy must end.
    fn pass_on(&self, copied: Copied) -> bool {
        let mut rows = News::Rows(copied);
        while self.keeps_going() {
            match self.news.send_timeout(rows, POLL) {
                Err(SendTimeoutError::Timeout(unsent)) => rows = unsent,
                sent => return sent.is_ok(),
            }
        }
        false
    }

    /// A lock keeps DDL waiting, and all queries behind that. A snapshot holds back vacuum.
    fn watch(&self, mut queue: LockQueue, done: &Receiver<()>) {
        let mut earlier = None;
        while done.recv_timeout(WATCH_EVERY) == Err(RecvTimeoutError::Timeout) {
            if self.sink.failure().is_some() {
                _ = self.objection.set("the load let go of its tables, as the sink is down".into());
            }
            // The source may have no room for the session now, and have it the next time.
            let queued = queue.first().unwrap_or_default();
            if let Some((pid, table)) = queued.as_ref().filter(|_| queued == earlier) {
                _ = self.objection.set(format!("the load gave way to process {pid} on {table}"));
            }
            earlier = queued;
        }
    }
}

fn unwanted() -> Error {
    Error::retry("the load is no longer wanted")
}
