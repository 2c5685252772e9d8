//! The threads that encode rows for all sinks, and each sink's lane, which keeps its rows in order.

use std::collections::VecDeque;

use crossbeam::channel::{self, Receiver, Sender};

use super::batch::{RowBatch, row_bytes};
use crate::decode::{Row, Table};
use crate::runtime::Cores;

const JOBS_PER_THREAD: usize = 2;
/// The most that a lane has on its way, counted in rows before they are encoded.
const LANE_BYTES: usize = 8 << 20;
/// A larger row would have the lane almost to itself, so it is not worth a copy.
const LARGEST_ROW_BYTES: usize = LANE_BYTES / 2;

type Task = Box<dyn FnOnce() + Send>;

/// The threads end when the last handle and the last lane are dropped.
#[derive(Clone)]
pub struct Encoders {
    tasks: Sender<Task>,
    threads: usize,
}

impl Encoders {
    /// By default there is one for each core that the other stages and the shadow leave. With fewer
    /// than two, each sink encodes on its own thread.
    pub fn start(count: Option<usize>) -> Self {
        let (cores, (tasks, queue)) = (Cores::allowed(), channel::unbounded::<Task>());
        let count = count.unwrap_or_else(|| cores.count().saturating_sub(4).min(8));
        let threads = if count > 1 { count } else { 0 };
        for number in 0..threads {
            let queue = queue.clone();
            let work = move || queue.iter().for_each(|task| task());
            cores.spawn_unpinned(&format!("encoder-{number}"), work);
        }
        Self { tasks, threads }
    }

    /// `None`: there are no threads.
    pub(super) fn lane<E: Encode>(&self) -> Option<Lane<E>> {
        let (filling, sent, sent_bytes, spare) = Default::default();
        (self.threads > 0).then(|| Lane { filling, pool: self.clone(), sent, sent_bytes, spare })
    }
}

/// A sink's part of a job: what it needs to encode a batch, and the result.
pub(super) trait Encode: Default + Send + 'static {
    type Tag: Send;
    /// A batch of this size is sent.
    const JOB_BYTES: usize;

    fn encode(&mut self, rows: &RowBatch<Self::Tag>);
}

pub(super) struct Job<E: Encode> {
    pub rows: RowBatch<E::Tag>,
    pub work: E,
}

impl<E: Encode> Default for Job<E> {
    fn default() -> Self {
        Self { rows: RowBatch::default(), work: E::default() }
    }
}

pub(super) struct Lane<E: Encode> {
    /// Takes rows until it is full.
    pub filling: Job<E>,
    pool: Encoders,
    /// Where each job comes back, oldest first.
    sent: VecDeque<Receiver<Job<E>>>,
    sent_bytes: usize,
    spare: Vec<Job<E>>,
}

impl<E: Encode> Lane<E> {
    /// If not, the sink empties the lane and encodes the row in place.
    #[inline]
    pub fn takes(&self, table: &Table, row: &Row<'_>) -> bool {
        row_bytes(table, row) <= LARGEST_ROW_BYTES
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.sent.is_empty() && self.filling.rows.is_empty()
    }

    /// Sends the filling job if it is full. Returns the oldest while the lane has too much on its way.
    #[inline]
    pub fn take_excess(&mut self) -> Option<Job<E>> {
        if self.filling.rows.size_bytes() >= E::JOB_BYTES {
            self.send();
        }
        let is_over =
            self.sent.len() > JOBS_PER_THREAD * self.pool.threads || self.sent_bytes > LANE_BYTES;
        if is_over { self.take_oldest() } else { None }
    }

    /// The filling job comes last and is encoded here, which spares a lone row the round trip.
    pub fn take_oldest(&mut self) -> Option<Job<E>> {
        if let Some(done) = self.sent.pop_front() {
            let job = done.recv().expect("an encoder does not panic");
            self.sent_bytes -= job.rows.size_bytes();
            return Some(job);
        } else if self.filling.rows.is_empty() {
            return None;
        }
        let mut job = self.take_filling();
        job.work.encode(&job.rows);
        Some(job)
    }

    /// Keeps the job's buffers for another, unless a large row has made them large.
    pub fn give_back(&mut self, mut job: Job<E>) {
        if job.rows.size_bytes() <= 2 * E::JOB_BYTES {
            job.rows.clear();
            self.spare.push(job);
        }
    }

    fn send(&mut self) {
        let (mut job, (finish, done)) = (self.take_filling(), channel::bounded(1));
        self.sent_bytes += job.rows.size_bytes();
        self.sent.push_back(done);
        let task = move || {
            job.work.encode(&job.rows);
            // The sink may have been closed meanwhile.
            _ = finish.send(job);
        };
        self.pool.tasks.send(Box::new(task)).expect("an encoder does not panic");
    }

    fn take_filling(&mut self) -> Job<E> {
        std::mem::replace(&mut self.filling, self.spare.pop().unwrap_or_default())
    }
}
