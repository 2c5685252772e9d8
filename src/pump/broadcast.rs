//! Gives each of the pump's batches to every subscription, and drops one that holds up the others.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, Sender, TrySendError, bounded, select};

use super::batch::Batch;
use crate::runtime::{Stop, blocked};
use crate::wal::Lsn;

/// How far a member may be behind the pump, in batches.
const QUEUE_LENGTH: usize = 32;
/// How long in all a member may keep another idle, before it has caught up once.
const MOST_DELAY: Duration = Duration::from_millis(500);
const LOOK_AT_OTHERS_EVERY: Duration = Duration::from_millis(20);

/// It is disconnected once its member has been dropped for being slow.
pub type Batches = Receiver<Arc<Batch>>;

struct Member {
    queue: Sender<Arc<Batch>>,
    delay: Mutex<Duration>,
}

#[derive(Default)]
struct Members {
    all: Vec<Arc<Member>>,
    /// Of the last batch.
    received: Lsn,
    pump_number: u64,
}

/// It outlasts any one pump. The last member is never dropped: the pump waits for it instead.
#[derive(Default)]
pub struct Broadcast(Mutex<Members>);

impl Broadcast {
    fn members(&self) -> MutexGuard<'_, Members> {
        self.0.lock().expect("no holder panics")
    }

    /// The end of the WAL that the pump has had.
    pub fn received(&self) -> Lsn {
        self.members().received
    }

    /// That of the newest pump's batches.
    pub fn pump_number(&self) -> u64 {
        self.members().pump_number
    }

    pub(super) fn begin_pump(&self) -> u64 {
        let mut members = self.members();
        members.pump_number += 1;
        members.pump_number
    }

    /// The batches to come, and the end of the WAL before the first of them.
    pub fn join(&self) -> (Batches, Lsn) {
        let ((queue, batches), mut members) = (bounded(QUEUE_LENGTH), self.members());
        members.all.push(Arc::new(Member { queue, delay: Mutex::default() }));
        (batches, members.received)
    }

    /// The share of the fullest queue that is in use.
    pub fn occupancy(&self) -> f64 {
        let longest = self.members().all.iter().map(|member| member.queue.len()).max();
        longest.unwrap_or(0) as f64 / QUEUE_LENGTH as f64
    }

    /// False: asked to stop while waiting, so that some member lacks the batch.
    pub(super) fn send(&self, batch: &Arc<Batch>, stop: &Stop) -> bool {
        let (mut members, mut full) = (self.members(), Vec::new());
        members.received = batch.received;
        members.all.retain(|member| {
            if member.queue.is_empty() {
                *member.delay() = Duration::ZERO;
            }
            let sent = member.queue.try_send(Arc::clone(batch));
            full.extend(
                sent.as_ref().is_err_and(TrySendError::is_full).then(|| Arc::clone(member)),
            );
            !sent.is_err_and(|error| error.is_disconnected())
        });
        drop(members);
        full.iter().all(|member| blocked(|| self.wait_for(member, batch, stop)))
    }

    fn wait_for(&self, member: &Arc<Member>, batch: &Arc<Batch>, stop: &Stop) -> bool {
        loop {
            let since = Instant::now();
            let is_sent = select! {
                send(member.queue, Arc::clone(batch)) -> _ => true,
                recv(stop.signal()) -> _ => return false,
                default(LOOK_AT_OTHERS_EVERY) => false,
            };
            let mut members = self.members();
            let is_other = |other: &Arc<Member>| !Arc::ptr_eq(other, member);
            if members.all.iter().any(|other| is_other(other) && other.queue.is_empty()) {
                *member.delay() += since.elapsed();
            }
            if *member.delay() > MOST_DELAY {
                members.all.retain(is_other);
                return true;
            } else if is_sent {
                return true;
            }
        }
    }
}

impl Member {
    fn delay(&self) -> MutexGuard<'_, Duration> {
        self.delay.lock().expect("no holder panics")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbered(number: u64) -> Arc<Batch> {
        let mut batch = Batch::default();
        batch.received = Lsn(number);
        Arc::new(batch)
    }

    #[test]
    fn a_member_that_takes_nothing_is_dropped_with_a_whole_prefix_and_the_other_gets_all() {
        let broadcast = Broadcast::default();
        let ((stuck, _), (quick, _)) = (broadcast.join(), broadcast.join());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                assert!((1..=500).all(|it| broadcast.send(&numbered(it), &Stop::default())))
            });
            assert!(quick.iter().take(500).map(|batch| batch.received.0).eq(1..=500));
        });
        assert!(stuck.iter().map(|batch| batch.received.0).eq(1..=QUEUE_LENGTH as u64));
        assert_eq!(broadcast.join().1, Lsn(500));
    }

    #[test]
    fn the_only_member_is_waited_for_until_a_stop() {
        let (broadcast, stop) = (Broadcast::default(), Stop::default());
        let (batches, _) = broadcast.join();
        stop.request();
        let sent = (1..).take_while(|&number| broadcast.send(&numbered(number), &stop));
        assert_eq!(sent.count(), QUEUE_LENGTH);
        assert_eq!(batches.try_iter().count(), QUEUE_LENGTH);
        assert!(batches.try_recv().is_err_and(|error| error.is_empty()));
    }
}
