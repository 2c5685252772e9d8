//! A bounded ring of batches that are made once and then go round.
//!
//! Both directions are crossbeam's array channel: lock-free while there is work, and parking
//! when there is none. The pool is the only bound, so a send never waits. Dropping either end
//! wakes the other.

use std::sync::Arc;
use std::time::Duration;

use crossbeam::channel::{Receiver, RecvTimeoutError, Sender, bounded, select};

use super::stage_times::blocked;
use super::stop::Stop;

/// Fills free batches and passes them on.
pub struct Producer<T> {
    free: Receiver<T>,
    full: Sender<T>,
}

/// Takes full batches, and gives them back or hands them to a further stage.
pub struct Consumer<T> {
    full: Arc<Receiver<T>>,
    next: Sender<T>,
    capacity: usize,
}

/// The share of a ring that waits for one stage. It does not keep the ring open.
pub type Occupancy = Box<dyn Fn() -> f64 + Send>;

pub fn ring<T>(batches: impl ExactSizeIterator<Item = T>) -> (Producer<T>, Consumer<T>) {
    let capacity = batches.len();
    let (give_back, free) = bounded(capacity);
    let (send, full) = bounded(capacity);
    for batch in batches {
        give_back.send(batch).expect("the receiver is alive");
    }
    (Producer { free, full: send }, Consumer { full: Arc::new(full), next: give_back, capacity })
}

impl<T> Producer<T> {
    /// Waits for a free batch. `None`: the consumer is gone.
    pub fn take(&self) -> Option<T> {
        blocked(|| self.free.recv().ok())
    }

    pub fn take_within(&self, timeout: Duration) -> Result<T, RecvTimeoutError> {
        blocked(|| self.free.recv_timeout(timeout))
    }

    /// False: the consumer is gone.
    pub fn send(&self, batch: T) -> bool {
        self.full.send(batch).is_ok()
    }
}

impl<T> Consumer<T> {
    /// Puts one more stage on the ring, after this one.
    pub fn then(self) -> (Self, Self) {
        let Self { full, next, capacity } = self;
        let (send, receive) = bounded(capacity);
        (Self { full, next: send, capacity }, Self { full: Arc::new(receive), next, capacity })
    }

    /// Waits for a full batch. `None`: the stage before is gone, and all it sent has been taken.
    pub fn take(&self) -> Option<T> {
        blocked(|| self.full.recv().ok())
    }

    pub fn take_within(&self, timeout: Duration) -> Result<T, RecvTimeoutError> {
        blocked(|| self.full.recv_timeout(timeout))
    }

    /// Like [`Consumer::take`], but also `None` at a stop.
    pub fn take_unless(&self, stop: &Stop) -> Option<T> {
        blocked(|| {
            select! {
                recv(self.full) -> batch => batch.ok(),
                recv(stop.signal()) -> _ => None,
            }
        })
    }

    /// Hands the batch to the next stage or the pool. If that is gone the batch is dropped, and
    /// the producer learns of it from the pool.
    pub fn pass(&self, batch: T) {
        _ = self.next.send(batch);
    }

    pub fn occupancy(&self) -> Occupancy
    where
        T: Send + 'static,
    {
        let (full, capacity) = (Arc::downgrade(&self.full), self.capacity as f64);
        Box::new(move || full.upgrade().map_or(0.0, |full| full.len() as f64 / capacity))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_go_round_in_order_and_the_ring_drains_after_its_producer_ends() {
        let (producer, consumer) = ring((0..3).map(|_| 0u32));
        let (middle, last) = consumer.then();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                for number in 0..10_000 {
                    producer.take().unwrap();
                    assert!(producer.send(number));
                }
            });
            scope.spawn(move || {
                while let Some(number) = middle.take() {
                    middle.pass(number * 2);
                }
            });
            let seen = std::iter::from_fn(|| last.take().inspect(|&number| last.pass(number)));
            assert!(seen.eq((0..10_000).map(|number| number * 2)));
        });
    }
}
