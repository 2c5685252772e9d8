//! When each table may next be loaded, so that one that needs load after load leaves the source in peace.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::decode::TableId;

const REST_PER_LOAD_TIME: u32 = 2;
const LONGEST_REST: Duration = Duration::from_secs(600);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
struct Rest {
    until: Instant,
    /// The wait after its last failure. Zero if its last load succeeded.
    retry: Duration,
    is_suspect: bool,
}

pub(super) struct Schedule {
    pub now: Instant,
    rests: BTreeMap<TableId, Rest>,
}

impl Schedule {
    pub fn new(now: Instant) -> Self {
        Self { now, rests: BTreeMap::new() }
    }

    pub fn due(&self, id: TableId) -> Instant {
        self.rests.get(&id).map_or(self.now, |rest| rest.until)
    }

    /// Whether its load may fail, and so should take no other table's with it.
    pub fn is_suspect(&self, id: TableId) -> bool {
        self.rests.get(&id).is_some_and(|rest| rest.is_suspect)
    }

    fn rest(&mut self, id: TableId) -> &mut Rest {
        let none = Rest { until: self.now, retry: Duration::ZERO, is_suspect: false };
        self.rests.entry(id).or_insert(none)
    }

    pub fn suspect(&mut self, id: TableId) {
        self.rest(id).is_suspect = true;
    }

    pub fn failed(&mut self, id: TableId) {
        let (now, rest) = (self.now, self.rest(id));
        rest.retry = (2 * rest.retry).clamp(FIRST_RETRY, LONGEST_RETRY);
        (rest.until, rest.is_suspect) = (rest.until.max(now + rest.retry), true);
    }

    /// The source has been read for these tables since `started`.
    pub fn were_read(&mut self, ids: impl Iterator<Item = TableId>, started: Instant) {
        let now = self.now;
        self.rests.retain(|_, rest| rest.is_suspect || rest.until > now);
        let until = now + (REST_PER_LOAD_TIME * (now - started)).min(LONGEST_REST);
        for id in ids {
            let rest = self.rest(id);
            rest.until = rest.until.max(until);
        }
    }

    /// Its load has succeeded, or the operator has asked for one, or it is gone.
    pub fn forgive(&mut self, id: TableId) {
        if self.is_suspect(id) {
            self.rests.remove(&id);
        }
    }
}
