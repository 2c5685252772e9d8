//! Encodes rows on several threads. Jobs go to the workers in turn and are taken back in the same
//! turn, which keeps their order.

use std::ops::Range;
use std::sync::Arc;

use crossbeam::channel::{Receiver, Sender, bounded};

use super::block::Block;
use super::encoder::Encoder;
use super::layout::Layout;
use crate::decode::{NewRow, OldRow, Op, Row, Stamp, Toast};
use crate::error::Error;
use crate::runtime::Cores;

const JOB_BYTES: usize = 32 << 10;
const JOBS_PER_WORKER: usize = 2;

struct Waiting {
    /// Its place in the job's layouts.
    layout: usize,
    op: Op,
    stamp: Option<Stamp>,
    /// Each says what kind of row its bytes are.
    new: (NewRow<'static>, Range<usize>),
    old: (OldRow<'static>, Range<usize>),
    follows_commit: bool,
}

#[derive(Default)]
pub(super) struct Job {
    layouts: Vec<Arc<Layout>>,
    rows: Vec<Waiting>,
    tuples: Vec<u8>,
    ends_in_commit: bool,
    /// The lines, up to the first row that failed.
    pub lines: Block,
    /// Where the last commit falls among them.
    pub commit: Option<usize>,
    pub error: Option<Error>,
}

impl Job {
    fn encode(&mut self, encoder: &mut Encoder) {
        let toast = &Toast::default();
        self.commit = None;
        self.lines.truncate(0);
        for Waiting { layout, op, stamp, new, old, follows_commit } in self.rows.drain(..) {
            if follows_commit {
                self.commit = Some(self.lines.bytes.len());
            }
            let (new, old) =
                (with_new(new.0, &self.tuples[new.1]), with_old(old.0, &self.tuples[old.1]));
            let row = Row { op, stamp, new, old, toast };
            if let Err(error) = encoder.row(&self.layouts[layout], &row, &mut self.lines) {
                self.error = Some(error);
                break;
            }
        }
        if std::mem::take(&mut self.ends_in_commit) && self.error.is_none() {
            self.commit = Some(self.lines.bytes.len());
        }
        self.layouts.clear();
        self.tuples.clear();
    }

    fn keep(&mut self, bytes: &[u8]) -> Range<usize> {
        self.tuples.extend_from_slice(bytes);
        self.tuples.len() - bytes.len()..self.tuples.len()
    }
}

fn with_new<'a>(kind: NewRow<'_>, bytes: &'a [u8]) -> NewRow<'a> {
    match kind {
        NewRow::None => NewRow::None,
        NewRow::Tuple(_) => NewRow::Tuple(bytes),
        NewRow::Text(_) => NewRow::Text(bytes),
    }
}

fn with_old<'a>(kind: OldRow<'_>, bytes: &'a [u8]) -> OldRow<'a> {
    match kind {
        OldRow::None => OldRow::None,
        OldRow::Key(_) => OldRow::Key(bytes),
        OldRow::Full(_) => OldRow::Full(bytes),
    }
}

fn bytes_of<'a>(row: &Row<'a>) -> [&'a [u8]; 2] {
    let new = if let NewRow::Tuple(bytes) | NewRow::Text(bytes) = row.new { bytes } else { &[] };
    [new, if let OldRow::Key(bytes) | OldRow::Full(bytes) = row.old { bytes } else { &[] }]
}

pub(super) struct Pool {
    workers: Vec<(Sender<Job>, Receiver<Job>)>,
    sent: usize,
    taken: usize,
    filling: Job,
    spare: Vec<Job>,
}

impl Pool {
    pub fn start(workers: usize) -> Self {
        let cores = Cores::allowed();
        let start = |number| {
            let ((jobs, todo), (finish, done)) =
                (bounded::<Job>(JOBS_PER_WORKER), bounded(JOBS_PER_WORKER));
            cores.spawn_unpinned(&format!("encoder-{number}"), move || {
                let mut encoder = Encoder::default();
                for mut job in todo {
                    job.encode(&mut encoder);
                    _ = finish.send(job);
                }
            });
            (jobs, done)
        };
        Self {
            workers: (0..workers).map(start).collect(),
            sent: 0,
            taken: 0,
            filling: Job::default(),
            spare: Vec::new(),
        }
    }

    /// Large values are not worth a copy, and foreign ones are batched on the caller's thread.
    #[inline]
    pub fn takes(layout: &Layout, row: &Row<'_>) -> bool {
        let [new, old] = bytes_of(row);
        !layout.has_foreign && row.toast.is_empty() && new.len() + old.len() < JOB_BYTES
    }

    /// Returns whether the job is full, and should be sent.
    #[inline]
    pub fn push(&mut self, layout: &Arc<Layout>, row: &Row<'_>) -> bool {
        let (job, [new, old]) = (&mut self.filling, bytes_of(row));
        if job.layouts.last().is_none_or(|last| !Arc::ptr_eq(last, layout)) {
            job.layouts.push(Arc::clone(layout));
        }
        let (new, old) =
            ((with_new(row.new, &[]), job.keep(new)), (with_old(row.old, &[]), job.keep(old)));
        let (layout, follows_commit) =
            (job.layouts.len() - 1, std::mem::take(&mut job.ends_in_commit));
        job.rows.push(Waiting { layout, op: row.op, stamp: row.stamp, new, old, follows_commit });
        job.tuples.len() + size_of_val(&job.rows[..]) >= JOB_BYTES
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.sent == self.taken && self.filling.rows.is_empty() && !self.filling.ends_in_commit
    }

    #[inline]
    pub fn commit(&mut self) {
        self.filling.ends_in_commit = true;
    }

    /// Returns the oldest job, if all workers have their fill.
    pub fn send(&mut self) -> Option<Job> {
        let oldest =
            (self.sent - self.taken == JOBS_PER_WORKER * self.workers.len()).then(|| self.oldest());
        let job = self.next_job();
        self.workers[self.sent % self.workers.len()]
            .0
            .send(job)
            .expect("an encoder does not panic");
        self.sent += 1;
        oldest
    }

    /// Returns the oldest job. The last is encoded here, which spares a lone row the round trip.
    pub fn take(&mut self, encoder: &mut Encoder) -> Job {
        if self.sent > self.taken {
            return self.oldest();
        }
        let mut job = self.next_job();
        job.encode(encoder);
        job
    }

    pub fn give_back(&mut self, job: Job) {
        self.spare.push(job);
    }

    fn next_job(&mut self) -> Job {
        std::mem::replace(&mut self.filling, self.spare.pop().unwrap_or_default())
    }

    fn oldest(&mut self) -> Job {
        self.taken += 1;
        self.workers[(self.taken - 1) % self.workers.len()]
            .1
            .recv()
            .expect("an encoder does not panic")
    }
}
