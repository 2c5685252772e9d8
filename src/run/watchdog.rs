//! Ends the process when it has been asked to stop, and the source or the sink does not let it.
//!
//! That is safe at any moment: the next start treats it as a crash.

use std::path::Path;
use std::time::Duration;

use crossbeam::channel::{Receiver, RecvTimeoutError, bounded};

use crate::runtime::Stop;
use crate::shadow::{self, DATA_DIR};

const POLL: Duration = Duration::from_millis(250);
const GRACE: Duration = Duration::from_secs(4);
/// For a run that only waited for the shadow to stop.
const LAST_CHANCE: Duration = Duration::from_secs(1);

/// Runs `work`, but calls `exit` if it goes on for long after `stop`.
pub fn watched<T>(
    stop: &Stop,
    state_dir: &Path,
    exit: impl FnOnce() + Send,
    work: impl FnOnce() -> T,
) -> T {
    std::thread::scope(|scope| {
        let (_working, done) = bounded::<()>(0);
        scope.spawn(move || watch(&done, stop, state_dir, exit));
        work()
    })
}

fn watch(done: &Receiver<()>, stop: &Stop, state_dir: &Path, exit: impl FnOnce()) {
    let outlasts = |wait| done.recv_timeout(wait) == Err(RecvTimeoutError::Timeout);
    while !stop.requested() && outlasts(POLL) {}
    if !outlasts(GRACE) {
        return;
    }
    // There is none yet if the first start hangs.
    _ = shadow::take_over(&state_dir.join(DATA_DIR));
    if outlasts(LAST_CHANCE) {
        tracing::info!(
            "the source or the sink does not answer; stopping without it. The next start \
             resumes from the last checkpoint"
        );
        exit();
    }
}
