//! Fetches a run of segments on a thread of its own, a few ahead of whoever reads them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, RecvTimeoutError, Sender, bounded};

use super::command::RestoreCommand;
use super::restorer::{Failure, Restorer, refusal};
use super::segment::Segment;
use crate::error::{Class, Error, Result};
use crate::runtime::{Cores, Stop};
use crate::telemetry::{STUCK_AFTER, Wait, Waits};
use crate::wal::page::Cluster;
use crate::wal::{Fingerprint, History, Lsn, SegmentName, Timeline};

/// One more is being read, and one more fetched.
const QUEUED_SEGMENTS: usize = 2;
const FIRST_RETRY: Duration = Duration::from_millis(250);
/// PostgreSQL's `wal_retrieve_retry_interval`.
const LONGEST_RETRY: Duration = Duration::from_secs(5);
/// A signal that has ended the command may be on its way to walpump too.
const STOP_DELAY: Duration = Duration::from_millis(500);

/// What all streams of a run share.
pub struct Archive {
    pub command: RestoreCommand,
    pub cluster: Cluster,
    pub state_dir: PathBuf,
    /// The shadow's `pg_control`.
    pub control_file: PathBuf,
    /// Of the WAL that has been handed on so far.
    pub fingerprint: Box<dyn Fn() -> Fingerprint + Send + Sync>,
    /// Open, with the cause, while a segment does not come.
    pub waits: Waits,
    /// Whether a missing segment is waited for without a time limit.
    pub is_patient: bool,
}

impl Archive {
    /// `range` ends where a segment does.
    pub fn restore(self: &Arc<Self>, history: &History, range: Range<Lsn>) -> Restored {
        let ((queue, segments), stop) = (bounded(QUEUED_SEGMENTS), Stop::default());
        let restored = Restored { end: range.end, segments, current: None, stop: stop.clone() };
        let (archive, history) = (Arc::clone(self), history.clone());
        Cores::allowed().spawn_unpinned("restore", move || {
            let fetcher = Fetcher::new(&archive, &history, &stop);
            if let Err(error) = fetcher.and_then(|mut fetcher| fetcher.run(range, &queue)) {
                // A new connection to the source would mend none of these.
                _ = queue.send(Err(error.ending_the_run()));
            }
        });
        restored
    }
}

/// WAL as it comes from the archive. Dropping it ends the command.
pub struct Restored {
    pub end: Lsn,
    segments: Receiver<Result<Segment>>,
    current: Option<Segment>,
    stop: Stop,
}

impl Restored {
    /// Each read starts where the last one ended. Returns 0 if no segment comes within `patience`.
    pub fn read_at(&mut self, at: Lsn, buffer: &mut [u8], patience: Duration) -> Result<usize> {
        self.current.take_if(|segment| segment.end() == at);
        let segment = match &self.current {
            Some(segment) => segment,
            None => match self.segments.recv_timeout(patience) {
                Ok(segment) => self.current.insert(segment?),
                Err(RecvTimeoutError::Timeout) => return Ok(0),
                Err(RecvTimeoutError::Disconnected) => panic!("the fetcher says how it ends"),
            },
        };
        segment.read_at(at, buffer)
    }
}

impl Drop for Restored {
    fn drop(&mut self) {
        self.stop.request();
        // The queue closes once the command and its directory are gone.
        self.segments.iter().for_each(drop);
    }
}

struct Fetcher<'a> {
    archive: &'a Archive,
    history: &'a History,
    stop: &'a Stop,
    restorer: Restorer<'a>,
    /// Those whose history files have been asked for.
    checked_timelines: BTreeSet<Timeline>,
}

impl<'a> Fetcher<'a> {
    fn new(archive: &'a Archive, history: &'a History, stop: &'a Stop) -> Result<Self> {
        let Archive { command, cluster, state_dir, control_file, .. } = archive;
        let restorer =
            Restorer::new(command, state_dir, control_file, cluster.segment_size.bytes())?;
        Ok(Self { archive, history, stop, restorer, checked_timelines: [Timeline(1)].into() })
    }

    fn run(&mut self, range: Range<Lsn>, queue: &Sender<Result<Segment>>) -> Result<()> {
        let size = self.archive.cluster.segment_size;
        let range = size.floor(range.start)..range.end;
        let mut fetched = self.check_fingerprint(&range)?;
        for start in (range.start.0..range.end.0).step_by(size.bytes()).map(Lsn) {
            let segment = fetched.remove(&start).map_or_else(|| self.wait_for(start), Ok)?;
            if self.stop.requested() || queue.send(Ok(segment)).is_err() {
                break;
            }
        }
        Ok(())
    }

    /// This comes before any WAL is handed on. Returns the segments that it has fetched, by start.
    fn check_fingerprint(&mut self, range: &Range<Lsn>) -> Result<BTreeMap<Lsn, Segment>> {
        let mut fetched = BTreeMap::new();
        for landmark in (self.archive.fingerprint)().landmarks() {
            let start = self.archive.cluster.segment_size.floor(landmark.start);
            let segment = match fetched.remove(&start) {
                Some(segment) => Some(segment),
                None if range.contains(&start) => Some(self.wait_for(start)?),
                // Nothing else needs this one, so the archive may have let it expire.
                None if start < range.start => {
                    let name = self.name(start);
                    let file = self.restore(&name.to_string(), &self.archive.waits.begin())?.ok();
                    file.and_then(|file| Segment::new(self.archive.cluster, name, file).ok())
                }
                None => None,
            };
            if let Some(segment) = segment {
                segment.check_landmark(landmark)?;
                fetched.insert(start, segment);
            }
        }
        Ok(fetched)
    }

    fn name(&self, start: Lsn) -> SegmentName {
        self.history.segment_holding(start, self.archive.cluster.segment_size)
    }

    /// Asks again and again, as the segment may not have reached the archive yet.
    fn wait_for(&mut self, start: Lsn) -> Result<Segment> {
        let (name, wait, since) = (self.name(start), self.archive.waits.begin(), Instant::now());
        let file = loop {
            let failure = match self.restore(&name.to_string(), &wait)? {
                Ok(file) => break file,
                Err(failure) => failure,
            };
            let trouble = format!(
                "the source no longer has segment {name}, and the restore command does not give it \
                 ({failure}; its output is in {}). Bring the segment into the archive. If it is \
                 gone for good, stop walpump and run `walpump resync`, which loads every table again",
                self.restorer.log.display()
            );
            if !self.archive.is_patient && since.elapsed() > STUCK_AFTER {
                return Err(Error::retry(trouble));
            }
            wait.fail(trouble);
            if !self.stop.sleep((since.elapsed() / 2).clamp(FIRST_RETRY, LONGEST_RETRY)) {
                return Err(Error::stopped());
            }
        };
        let segment = Segment::new(self.archive.cluster, name, file)?;
        self.check_history(name.timeline, &wait)?;
        segment.check_timelines(self.history)?;
        Ok(segment)
    }

    /// Two standbys that are both promoted take the same number, and may share an archive.
    fn check_history(&mut self, timeline: Timeline, wait: &Wait) -> Result<()> {
        if !self.checked_timelines.insert(timeline) {
            return Ok(());
        }
        let (name, mut text) = (format!("{:08X}.history", timeline.0), Vec::new());
        let Ok(mut file) = self.restore(&name, wait)? else { return Ok(()) };
        file.read_to_end(&mut text)?;
        let ours = self.history.parents.iter().filter(|&&(parent, _)| parent < timeline);
        match History::parse(timeline, &text) {
            Ok(found) if found.parents.iter().eq(ours) => Ok(()),
            _ => Err(refusal(name, format!("the source has another timeline {timeline}"))),
        }
    }

    /// The inner error says that the archive lacks the file, or cannot be reached.
    fn restore(&self, name: &str, wait: &Wait) -> Result<Result<File, Failure>> {
        let watch = |elapsed: Duration| {
            if elapsed > STUCK_AFTER {
                let seconds = elapsed.as_secs();
                wait.fail(format_args!("the restore command has run for {seconds} s on {name}"));
            }
            if self.stop.requested() { Err(Error::stopped()) } else { Ok(()) }
        };
        let failure = match self.restorer.restore(name, watch)? {
            Err(failure) if failure.is_abnormal() => failure,
            outcome => return Ok(outcome),
        };
        let (class, remedy) = match failure.is_bad_command() {
            true => (Class::Permanent, "The shell cannot run it. Correct --restore-command"),
            false if self.stop.sleep(STOP_DELAY) => (Class::Retry, "Start walpump again"),
            false => return Err(Error::stopped()),
        };
        let log = self.restorer.log.display();
        let failed = format!("the restore command has failed on {name} ({failure}");
        Err(Error::new(class, format!("{failed}; its output is in {log}). {remedy}")))
    }
}
