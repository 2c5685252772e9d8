//! Where a subscription's batches come from: the shared pump, or one of its own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam::channel::{TryRecvError, never};
use tracing::info;

use super::catch_up::CatchUp;
use super::wiring::Wiring;
use crate::error::Result;
use crate::pump::Batches;
use crate::subscribe::Worker;
use crate::telemetry::SinkProgress;

const CATCH_UP_AGAIN_AFTER: Duration = Duration::from_secs(1);

pub struct Feed<'a> {
    wiring: &'a Arc<Wiring>,
    progress: &'a SinkProgress,
    pub batches: Batches,
    /// The shared pump that was the newest when the last batch was made.
    pump_number: u64,
    /// It has had a pump's first batch. Any before that are of no use.
    is_placed: bool,
    catch_up: Option<CatchUp>,
    /// When to try a catch-up again that has failed.
    pub retry_at: Option<Instant>,
}

impl<'a> Feed<'a> {
    pub fn new(wiring: &'a Arc<Wiring>, progress: &'a SinkProgress, batches: Batches) -> Self {
        Self {
            wiring,
            progress,
            batches,
            pump_number: 0,
            is_placed: false,
            catch_up: None,
            retry_at: None,
        }
    }

    pub fn close(&mut self) {
        (self.batches, self.catch_up) = (never(), None);
        self.progress.positions().is_catching_up = false;
    }

    /// A worker that waits for the log inside an earlier pump's batch would block the new pump, which
    /// alone can bring the log that far. Returns whether it has been moved on.
    pub fn leave_ended_pump(&mut self, worker: &mut Worker) -> bool {
        if worker.wants_batch() || self.pump_number == self.wiring.broadcast.pump_number() {
            return false;
        }
        worker.drop_batch();
        self.is_placed = false;
        if self.catch_up.is_some() {
            self.fall_behind(worker);
        }
        true
    }

    /// Returns whether there was news.
    pub fn give_batch(&mut self, worker: &mut Worker, now: Instant) -> Result<bool> {
        match self.batches.try_recv() {
            Ok(batch) => {
                if self.catch_up.is_none() {
                    self.pump_number = batch.pump_number;
                }
                if batch.pump_start.is_some() {
                    (self.is_placed, self.progress.positions().catch_up_failure) = (true, None);
                }
                if self.is_placed && !worker.accept(batch) {
                    self.fall_behind(worker);
                }
            }
            Err(TryRecvError::Empty) if self.retry_at.take_if(|at| *at <= now).is_some() => {
                self.fall_behind(worker)
            }
            Err(TryRecvError::Empty) => return Ok(false),
            Err(TryRecvError::Disconnected) => match self.catch_up.take().map(CatchUp::end) {
                None => self.fall_behind(worker),
                Some(Ok(shared)) if self.is_placed => {
                    info!("the sink has caught up with the others");
                    (self.batches, self.progress.positions().is_catching_up) = (shared, false);
                }
                Some(Err(error)) if !error.allows_reconnecting() => return Err(error),
                Some(ended) => {
                    let failure = ended.err().map(|it| format!("the sink cannot catch up: {it}"));
                    self.progress.positions().catch_up_failure = failure;
                    (self.batches, self.retry_at) = (never(), Some(now + CATCH_UP_AGAIN_AFTER));
                }
            },
        }
        Ok(true)
    }

    fn fall_behind(&mut self, worker: &Worker) {
        let from = worker.mark().clone();
        self.pump_number = self.wiring.broadcast.pump_number();
        if !std::mem::replace(&mut self.progress.positions().is_catching_up, true) {
            info!(
                "the sink is behind the others, and reads WAL by itself from {}",
                from.position()
            );
        }
        let (catch_up, batches) = CatchUp::start(self.wiring, from);
        (self.catch_up, self.batches, self.is_placed) = (Some(catch_up), batches, false);
    }
}
