//! What walpump is waiting for outside itself. Monitoring reads it, so a stuck stage need not report.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

/// A wait that lasts this long is a problem, even if nothing has failed.
pub const STUCK_AFTER: Duration = Duration::from_secs(10);
const BLOCKED_AFTER: Duration = Duration::from_secs(1);

/// The waits for one party, on any number of threads.
#[derive(Clone, Default)]
pub struct Waits(Arc<Mutex<BTreeMap<u64, State>>>);

struct State {
    since: Instant,
    failure: Option<String>,
}

/// Ends when it is dropped.
pub struct Wait {
    waits: Waits,
    key: u64,
}

impl Waits {
    fn open(&self) -> MutexGuard<'_, BTreeMap<u64, State>> {
        self.0.lock().expect("no holder panics")
    }

    pub fn begin(&self) -> Wait {
        let mut open = self.open();
        let key = open.last_key_value().map_or(0, |(last, _)| last + 1);
        open.insert(key, State { since: Instant::now(), failure: None });
        Wait { waits: self.clone(), key }
    }

    pub fn longest(&self) -> Duration {
        self.open().values().map(|it| it.since.elapsed()).max().unwrap_or_default()
    }

    pub fn failure(&self) -> Option<String> {
        self.open().values().find_map(|it| it.failure.clone())
    }

    /// Whether a call has not come back for a while. One that fails and is repeated does come back.
    pub fn is_blocked(&self) -> bool {
        self.longest() > BLOCKED_AFTER && self.failure().is_none()
    }

    /// `what` is said of a party that has been waited for too long.
    pub fn stuck(&self, what: &str) -> Option<String> {
        let longest = self.longest();
        (longest > STUCK_AFTER).then(|| format!("{what} for {} s", longest.as_secs()))
    }
}

impl Wait {
    /// The party has got on.
    pub fn restart(&self) {
        self.waits.open().entry(self.key).and_modify(|it| it.since = Instant::now());
    }

    /// An attempt has failed, and the wait goes on.
    pub fn fail(&self, cause: impl Display) {
        self.waits.open().entry(self.key).and_modify(|it| it.failure = Some(cause.to_string()));
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        self.waits.open().remove(&self.key);
    }
}
