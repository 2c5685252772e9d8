//! How far the shadow may replay, and how far it has. Positions are in the shadow's own WAL.

use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::wal::Marker;
use crate::error::{Error, Result};
use crate::runtime::Stop;
use crate::telemetry::Waits;
use crate::wal::Lsn;

/// How soon a wait notices a stop. Progress wakes it at once.
const POLL: Duration = Duration::from_millis(50);
/// An empty socket takes this much without blocking.
const AT_ONCE_BYTES: usize = 16 << 10;

/// Sends WAL to the shadow, or else ends the connection.
pub(super) type Sending = Arc<dyn Fn(Range<Lsn>) + Send + Sync>;

#[derive(Default)]
struct State {
    /// In the source's WAL: how far the pump has come.
    expected: Lsn,
    released: Marker,
    /// Zero while the shadow is not connected.
    applied: Lsn,
    furthest: Lsn,
    /// Counts the shadow's starts and its walreceiver's connections.
    connection: u64,
    /// Since when the shadow has had WAL to replay, and has replayed none.
    stalled_since: Option<Instant>,
    /// Sent during this connection, or being sent.
    sent: Lsn,
    /// `None` while the walsender is itself sending.
    send: Option<Sending>,
}

/// Shared by capture, which releases WAL, the walsender, and those who ask the shadow anything.
#[derive(Default)]
pub struct Replay {
    state: Mutex<State>,
    released: Condvar,
    applied: Condvar,
    /// For a login or a query. Nothing is released meanwhile, so replay would not show a stall.
    pub questions: Waits,
}

/// Replay stood still at a position, during one connection of the shadow.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Parked {
    pub at: Lsn,
    connection: u64,
}

impl State {
    fn parked(&self) -> Parked {
        Parked { at: self.applied, connection: self.connection }
    }

    fn note_stall(&mut self) {
        let is_behind = self.applied < self.released.own;
        self.stalled_since = is_behind.then(|| self.stalled_since.unwrap_or_else(Instant::now));
    }
}

impl Replay {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }

    pub fn applied(&self) -> Lsn {
        self.state().applied
    }

    /// The most that the shadow has ever reported as replayed, even if it has died since.
    pub fn furthest(&self) -> Lsn {
        self.state().furthest
    }

    pub fn stalled_for(&self) -> Duration {
        self.state().stalled_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub(super) fn expect(&self, walked: Lsn) {
        self.state().expected = walked;
    }

    /// Lets the shadow have WAL up to the marker, which must be on disk.
    pub(super) fn release(&self, marker: Marker) {
        let mut state = self.state();
        if marker.own <= state.released.own {
            return;
        }
        state.released = marker;
        state.note_stall();
        // A hold is quicker by the wake-up of a thread, where sending cannot block.
        let is_at_once = state.applied == state.sent
            && (state.sent + 1..state.sent + AT_ONCE_BYTES).contains(&marker.own);
        match state.send.clone().filter(|_| is_at_once) {
            Some(send) => send(take_unsent(state)),
            None => {
                drop(state);
                self.released.notify_all();
            }
        }
    }

    /// Waits until the shadow has replayed at least up to `own`.
    pub(super) fn wait_applied(&self, own: Lsn, stop: &Stop) -> Result<Parked> {
        let mut state = self.state();
        while state.applied < own {
            if stop.requested() {
                return Err(Error::stopped());
            }
            state = self.applied.wait_timeout(state, POLL).expect("no holder panics").0;
        }
        Ok(state.parked())
    }

    /// Whether the shadow has neither moved nor been restarted.
    pub fn is_still(&self, parked: Parked) -> bool {
        self.state().parked() == parked
    }

    /// Where replay stands, if it has had all that the pump has read.
    pub fn caught_up(&self) -> Option<Parked> {
        let state = self.state();
        let has_all =
            state.applied >= state.released.own && state.released.source >= state.expected;
        (has_all && state.applied != Lsn::NONE).then(|| state.parked())
    }

    /// What the shadow has reported no longer holds. Returns the number of the next connection.
    pub fn disconnect(&self) -> u64 {
        let mut state = self.state();
        (state.applied, state.connection) = (Lsn::NONE, state.connection + 1);
        state.send = None;
        state.note_stall();
        self.released.notify_all();
        state.connection
    }

    pub(super) fn report(&self, connection: u64, applied: Lsn) {
        let mut state = self.state();
        if connection == state.connection && applied != state.applied {
            (state.applied, state.furthest) = (applied, state.furthest.max(applied));
            state.stalled_since = None;
            state.note_stall();
            drop(state);
            self.applied.notify_all();
        }
    }

    /// Sends what is released after `start`, until the connection is over.
    pub(super) fn stream(&self, connection: u64, start: Lsn, send: &Sending) {
        let mut state = self.state();
        if state.connection == connection {
            state.sent = start;
        }
        let is_idle = |it: &mut State| it.connection == connection && it.released.own <= it.sent;
        while state.connection == connection {
            state.send = Some(Arc::clone(send));
            state = self.released.wait_while(state, is_idle).expect("no holder panics");
            if state.connection == connection {
                state.send = None;
                send(take_unsent(state));
                state = self.state();
            }
        }
    }
}

/// Whoever takes it must send it.
fn take_unsent(mut state: MutexGuard<'_, State>) -> Range<Lsn> {
    let released = state.released.own;
    std::mem::replace(&mut state.sent, released)..released
}
