//! The decoder's thread: reorder, decode and sink.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crossbeam::channel::RecvTimeoutError;

use super::Observed;
use crate::deliver::{Deliverer, Resume};
use crate::error::Result;
use crate::pump::Batch;
use crate::reorder::Reorder;
use crate::runtime::Consumer;
use crate::sink::Barrier;
use crate::wal::Lsn;

const BARRIER_EVERY: Duration = Duration::from_secs(1);
const IDLE: Duration = Duration::from_millis(100);
/// While something is due that no batch will announce.
const IMPATIENT: Duration = Duration::from_millis(2);

/// What the decoder had done at a barrier. It may be saved once the barrier is durable.
pub struct Delivery {
    pub resume: Resume,
    /// Open transactions need WAL from here on.
    pub needs_from: Lsn,
    pub has_arrived: bool,
    pub barrier: Barrier,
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
}

impl Decoding<'_> {
    pub fn run(mut self, batches: Consumer<Batch>) -> Result<()> {
        let result = self.take_batches(&batches);
        // Lets the pump end while the sink finishes.
        drop(batches);
        let ended = if self.deliverer.is_between_transactions() {
            self.hand_over()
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
        let (mut handed, mut handed_at) = (Lsn::NONE, Instant::now());
        let mut is_taking = true;
        while is_taking && !self.deliverer.has_arrived() {
            let patience = if self.deliverer.is_settled() { IDLE } else { IMPATIENT };
            let batch = batches.take_within(patience);
            let until = *self.handover.until.lock().expect("no holder panics");
            self.deliverer.until = until.unwrap_or(Lsn::MAX);
            match batch {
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
            self.count_rows();
            if self.reorder.position() > handed && handed_at.elapsed() > BARRIER_EVERY {
                self.hand_over()?;
                (handed, handed_at) = (self.reorder.position(), Instant::now());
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
    }

    fn hand_over(&mut self) -> Result<()> {
        let position = self.reorder.position();
        let delivery = Delivery {
            barrier: self.deliverer.sink().barrier()?,
            resume: self.deliverer.resume(),
            needs_from: self.reorder.oldest().map_or(position, |(first, _)| first.min(position)),
            has_arrived: self.deliverer.has_arrived(),
        };
        *self.handover.delivery.lock().expect("no holder panics") = Some(delivery);
        Ok(())
    }
}
