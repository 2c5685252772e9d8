//! The decoder's thread: reorder, decode and sink.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crossbeam::channel::RecvTimeoutError;

use super::Observed;
use super::requests::reload_requests;
use crate::deliver::{Barrier, Deliverer, Resume};
use crate::error::Result;
use crate::pump::Batch;
use crate::reorder::Reorder;
use crate::runtime::Consumer;
use crate::telemetry::Wait;
use crate::wal::Lsn;

const BARRIER_EVERY: Duration = Duration::from_secs(1);
/// A load that a crash cuts short starts again, so what it has written is best not kept.
const BARRIER_EVERY_IN_LOAD: Duration = Duration::from_secs(60);
const LOOK_FOR_REQUESTS_EVERY: Duration = Duration::from_millis(250);
const IDLE: Duration = Duration::from_millis(100);
/// While something is due that no batch will announce.
const IMPATIENT: Duration = Duration::from_millis(1);

/// What the decoder had done at a barrier. It may be saved once the barrier is durable.
pub struct Delivery {
    pub resume: Resume,
    /// Open transactions need WAL from here on.
    pub needs_from: Lsn,
    pub has_arrived: bool,
    pub barrier: Barrier,
    /// All that committed before this time came before the barrier.
    pub complete_at: i64,
    /// Lasts until the barrier is durable.
    _wait: Wait,
    /// The requests that `resume` has taken up.
    pub answered: Vec<PathBuf>,
}

/// Between the decoder and whoever saves checkpoints.
#[derive(Default)]
pub struct Handover {
    until: Mutex<Option<Lsn>>,
    delivery: Mutex<Option<Delivery>>,
}

impl Handover {
    pub fn set_until(&self, until: Option<Lsn>) {
        *self.until.lock().expect("no holder panics") = until;
    }

    pub fn take(&self) -> Option<Delivery> {
        self.delivery.lock().expect("no holder panics").take()
    }
}

pub struct Decoding<'a> {
    pub deliverer: &'a mut Deliverer,
    pub reorder: Reorder,
    pub observed: &'a Observed,
    pub handover: &'a Handover,
    pub requests: Option<&'a mut Requests>,
}

/// Watches the state directory for `walpump reload`.
pub struct Requests {
    dir: PathBuf,
    looked: Option<Instant>,
    taken: Vec<PathBuf>,
}

impl Requests {
    pub fn new(state_dir: &Path) -> Self {
        Self { dir: state_dir.into(), looked: None, taken: Vec::new() }
    }

    fn pass_to(&mut self, deliverer: &mut Deliverer) -> Result<()> {
        if self.looked.is_none_or(|looked| looked.elapsed() > LOOK_FOR_REQUESTS_EVERY) {
            let requests = reload_requests(&self.dir)?;
            for (_, id) in requests.iter().filter(|(path, _)| !self.taken.contains(path)) {
                deliverer.reload(*id);
            }
            self.taken = requests.into_iter().map(|(path, _)| path).collect();
            self.looked = Some(Instant::now());
        }
        Ok(())
    }
}

impl Decoding<'_> {
    pub fn run(mut self, batches: Consumer<Batch>) -> Result<()> {
        let result = self.take_batches(&batches);
        // Lets the pump end while the sink finishes.
        drop(batches);
        let ended = if self.deliverer.is_between_transactions() {
            self.deliverer.sink().drain().and_then(|()| self.hand_over())
        } else {
            result.clone()
        };
        if ended.is_err() {
            _ = self.deliverer.sink().abandon();
        }
        self.count_rows();
        result.and(ended)
    }

    fn take_batches(&mut self, batches: &Consumer<Batch>) -> Result<()> {
        let (mut handed_at, mut is_taking) = (Instant::now(), true);
        let mut was_settled = true;
        while is_taking {
            self.requests.iter_mut().try_for_each(|it| it.pass_to(self.deliverer))?;
            let until = *self.handover.until.lock().expect("no holder panics");
            self.deliverer.until = until.unwrap_or(Lsn::MAX);
            if self.deliverer.has_arrived() && self.deliverer.can_stop()? {
                break;
            }
            let (is_settled, is_copying) =
                (self.deliverer.is_settled(), self.deliverer.is_copying());
            if std::mem::replace(&mut was_settled, is_settled) && !is_settled {
                // So that the checkpoint shows a load as owed from its start.
                self.hand_over()?;
            }
            // Whichever of the load and the stream is the likelier to have news is waited on.
            let [for_load, for_batch] = match is_copying {
                true if batches.waiting() == 0 => [IMPATIENT, Duration::ZERO],
                _ => [Duration::ZERO, if is_settled { IDLE } else { IMPATIENT }],
            };
            if !is_settled {
                self.deliverer.load(&self.reorder, for_load)?;
            }
            let for_sink = self.deliverer.sink().patience().unwrap_or(IDLE);
            match batches.take_within(for_batch.min(for_sink)) {
                Ok(batch) => {
                    is_taking = self.reorder.take(&batch, self.deliverer)?;
                    batches.pass(batch);
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
            self.deliverer.reach(self.reorder.position())?;
            if batches.waiting() == 0 {
                self.deliverer.sink().flush()?;
            }
            self.deliverer.hear_sink()?;
            self.count_rows();
            if handed_at.elapsed() > if is_copying { BARRIER_EVERY_IN_LOAD } else { BARRIER_EVERY }
            {
                // A sink is also asked when idle: its file may have been rotated.
                self.hand_over()?;
                handed_at = Instant::now();
            }
        }
        // The shadow may have further to go, so the pump must not be held up.
        self.hand_over()?;
        while let Some(batch) = batches.take() {
            batches.pass(batch);
        }
        Ok(())
    }

    fn count_rows(&mut self) {
        self.observed.rows.fetch_add(self.deliverer.take_row_count(), Relaxed);
        self.observed.progress().decoded(&mut self.reorder, self.deliverer.skips());
    }

    fn hand_over(&mut self) -> Result<()> {
        let position = self.reorder.position();
        self.observed.progress().handed_over(self.reorder.oldest(), self.deliverer.is_settled());
        let complete_at = self.observed.progress().complete_at;
        let barrier = self.deliverer.sink().barrier()?;
        self.deliverer.hear_sink()?;
        let delivery = Delivery {
            barrier,
            complete_at,
            _wait: self.observed.sink.begin(),
            resume: self.deliverer.resume(),
            needs_from: self.reorder.oldest().map_or(position, |(first, _)| first.min(position)),
            has_arrived: self.deliverer.has_arrived(),
            answered: self.requests.as_ref().map(|it| it.taken.clone()).unwrap_or_default(),
        };
        *self.handover.delivery.lock().expect("no holder panics") = Some(delivery);
        Ok(())
    }
}
