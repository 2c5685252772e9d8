//! The thread that answers barriers, once their lines are on disk or a pipe's reader has taken them.

use std::time::Duration;

use crossbeam::channel::{self, Receiver, RecvTimeoutError, Sender};
use crossbeam::sync::WaitGroup;

use crate::error::Result;
use crate::runtime::Cores;
use crate::sink::interface::{Notice, Notices};

/// The kernel does not tell a writer when a pipe has been read, so it is asked.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// Makes what had been written at a barrier durable. False: a reader has yet to take it.
pub(super) type SyncLines = Box<dyn Fn() -> Result<bool> + Send>;

pub(super) struct Syncer {
    barriers: Sender<(Vec<u8>, SyncLines)>,
    /// Nothing is sent on this. Dropping it makes the thread give up its barriers.
    open: Option<Sender<()>>,
    thread: WaitGroup,
}

impl Syncer {
    pub fn start(notices: Notices) -> Self {
        let ((barriers, queue), (open, closed)) = (channel::unbounded(), channel::bounded(0));
        let thread = WaitGroup::new();
        let running = thread.clone();
        Cores::allowed().spawn_unpinned("syncer", move || {
            if let Err(error) = answer_all(&queue, &closed, &notices) {
                _ = notices.send(Notice::Failed(error));
            }
            drop((queue, notices));
            drop(running);
        });
        Self { barriers, open: Some(open), thread }
    }

    pub fn answer(&self, state: Vec<u8>, sync: SyncLines) {
        // If the thread has ended, it has sent `Failed`.
        _ = self.barriers.send((state, sync));
    }
}

impl Drop for Syncer {
    fn drop(&mut self) {
        self.open = None;
        std::mem::take(&mut self.thread).wait();
    }
}

fn answer_all(
    queue: &Receiver<(Vec<u8>, SyncLines)>,
    closed: &Receiver<()>,
    notices: &Notices,
) -> Result<()> {
    loop {
        let barrier = channel::select_biased! {
            recv(closed) -> _ => None,
            recv(queue) -> barrier => barrier.ok(),
        };
        let Some((state, sync)) = barrier else { return Ok(()) };
        let mut pause = FIRST_PAUSE;
        while !sync()? {
            if closed.recv_timeout(pause) == Err(RecvTimeoutError::Disconnected) {
                return Ok(());
            }
            pause = (2 * pause).min(LONGEST_PAUSE);
        }
        _ = notices.send(Notice::Durable(state));
    }
}
