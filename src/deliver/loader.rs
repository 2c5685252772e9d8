//! The thread that reads one group of tables from the source for the decoder.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, Sender, bounded};

use crate::error::{Error, Result};
use crate::pgwire::ConnInfo;
use crate::runtime::{Cores, Stop};
use crate::source::reading::{Copied, Reading, Selects, Snapshot, SourceTable};
use crate::telemetry::LoadProgress;
use crate::wal::{Oid, Xid};

const QUEUED_COPIES: usize = 16;
/// Most writers end sooner than this, and are not worth a message.
const QUIET_WAIT: Duration = Duration::from_secs(1);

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
}

impl Loader {
    /// `open` are transactions whose commits the decoder has not come to.
    pub fn start(
        cores: &Cores,
        source: ConnInfo,
        oids: Vec<Oid>,
        open: Vec<Xid>,
        progress: Arc<LoadProgress>,
    ) -> Self {
        let ((tell, news), (go, hear)) = (bounded(QUEUED_COPIES), bounded(1));
        let loader = Self { news, go, is_armed: Arc::default(), stop: Stop::default() };
        let (is_armed, stop) = (Arc::clone(&loader.is_armed), loader.stop.clone());
        let job = Job { source, oids, open, news: tell, go: hear, is_armed, stop, progress };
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
        let unwanted = || Error::retry("the load is no longer wanted");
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
        reading.lock()?;
        self.is_armed.store(true, SeqCst);
        let snapshot = reading.snapshot()?;
        let snapshot_end = snapshot.end;
        self.news.send(News::Snapshot(snapshot, reading.tables.clone())).map_err(|_| unwanted())?;
        let selects = self.go.recv().map_err(|_| unwanted())?;
        let keep_going = || !self.stop.requested();
        reading
            .copy(&selects, &keep_going, &|copied| self.news.send(News::Rows(copied)).is_ok())?;
        reading.finish(snapshot_end, &keep_going)
    }
}
