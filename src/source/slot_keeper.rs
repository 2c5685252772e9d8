//! Moves a stream's slot behind the checkpoint, and makes it again when it is lost.

use std::time::{Duration, Instant};

use super::positions::StreamPositions;
use super::slot::{self, Slot};
use crate::error::{Error, Result};
use crate::pgwire::{ConnInfo, Connection};
use crate::telemetry::Wait;
use crate::wal::{Lsn, SegmentSize};

const MOVE_EVERY: Duration = Duration::from_secs(1);
/// A slot that is ahead does not move, so the source may give up on it again.
const LOOK_EVERY: Duration = Duration::from_secs(5);

pub(super) struct SlotKeeper<'a> {
    source: &'a ConnInfo,
    pub name: &'a str,
    positions: &'a StreamPositions,
    segment_size: SegmentSize,
    /// Where the slot was found or made, if that was well after the WAL that is needed.
    ahead_at: Lsn,
    tended: Option<Instant>,
    /// Why the slot did not move the last time.
    failure: Option<(Error, Wait)>,
}

impl<'a> SlotKeeper<'a> {
    pub fn new(
        source: &'a ConnInfo,
        name: &'a str,
        positions: &'a StreamPositions,
        segment_size: SegmentSize,
    ) -> Self {
        let (ahead_at, tended, failure) = (Lsn::NONE, None, None);
        Self { source, name, positions, segment_size, ahead_at, tended, failure }
    }

    /// Makes the slot if it is missing or invalidated. WAL is needed `from` on.
    pub fn renew(&mut self, connection: &mut Connection, from: Lsn) -> Result<()> {
        let mut found = slot::read(connection, self.name)?;
        if !matches!(found, Slot::Keeps { .. }) {
            slot::create(connection, self.name)?;
            tracing::info!("slot {} was missing or invalidated, and is made again", self.name);
            found = slot::read(connection, self.name)?;
        }
        if let Slot::Keeps { restart_lsn } = found
            && restart_lsn > from
        {
            self.ahead_at =
                if self.is_well_after(restart_lsn, from) { restart_lsn } else { Lsn::NONE };
            self.positions.slot.advance(restart_lsn);
        }
        Ok(())
    }

    /// A checkpoint that keeps up is about a segment behind.
    fn is_well_after(&self, slot: Lsn, needed: Lsn) -> bool {
        slot - needed > 2 * self.segment_size.bytes()
    }

    /// Whether the slot starts well after WAL that a restart would need, as a new one may.
    pub fn is_ahead(&self) -> bool {
        self.is_well_after(self.ahead_at, self.positions.released.get())
    }

    fn can_move(&self) -> bool {
        self.positions.released.get() > self.positions.slot.get()
    }

    pub fn is_due(&self) -> bool {
        let is_older = |interval| self.tended.is_none_or(|tended| tended.elapsed() > interval);
        self.can_move() && is_older(MOVE_EVERY) || self.is_ahead() && is_older(LOOK_EVERY)
    }

    /// `connection` must not be streaming. A failure is shown, and does not end the stream.
    pub fn tend(&mut self, connection: &mut Connection) {
        let (to, _silence) = (self.positions.released.get(), self.positions.silence.begin());
        let moved = self.renew(connection, to).and_then(|()| match self.can_move() {
            true => slot::advance(&connection.server_among(self.source), self.name, to),
            false => Ok(to),
        });
        match moved {
            Ok(moved) => {
                self.positions.slot.advance(moved);
                self.failure = None;
            }
            Err(error) if self.failure.as_ref().is_some_and(|(last, _)| *last == error) => {}
            Err(error) => {
                tracing::warn!("{error}. Trying again until it works");
                let wait = self.positions.slot_waits.begin();
                wait.fail(&error);
                self.failure = Some((error, wait));
            }
        }
        self.tended = Some(Instant::now());
    }
}
