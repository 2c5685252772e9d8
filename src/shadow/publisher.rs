//! The publisher: sends filtered WAL to the shadow, and stops where the pump marked a reason to.

use std::time::Duration;

use crossbeam::channel::RecvTimeoutError;

use super::holds::{Holder, Holds};
use super::walsender::{Unsent, Walsender};
use crate::error::Error;
use crate::pump::{Chunk, Event, Hold};
use crate::runtime::{Consumer, Stop};
use crate::wal::{Limits, Lsn};

const IDLE: Duration = Duration::from_millis(100);
/// While a capture waits for the shadow to open, or replay for word of more WAL.
const IMPATIENT: Duration = Duration::from_millis(2);

/// Why publication ended before the chunks did.
#[derive(Debug)]
pub enum Interrupted {
    Unsent(Unsent),
    /// The shadow must restart with these limits before it replays more.
    Limits(Limits),
    Failed(Error),
}

impl From<Unsent> for Interrupted {
    fn from(unsent: Unsent) -> Self {
        Self::Unsent(unsent)
    }
}

impl From<Error> for Interrupted {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub struct Publisher<'a> {
    pub walsender: &'a Walsender,
    pub hold: Hold,
    pub limits: Limits,
    /// Earlier bytes of this pump are not the ones that the shadow had.
    pub serves_from: Lsn,
    pub stop: &'a Stop,
}

impl Publisher<'_> {
    pub fn run(self, holds: Holds<'_>, chunks: Consumer<Chunk>) -> Result<(), Interrupted> {
        let log = holds.log;
        let mut holder = Holder::new(holds, self.walsender, self.stop);
        let (mut published, mut is_record_end, mut later) = (Lsn::NONE, false, None);
        loop {
            let has_arrears = holder.has_arrears();
            if has_arrears && is_record_end {
                holder.settle(published)?;
            }
            let is_awaited = has_arrears || self.walsender.has_unannounced();
            let chunk = match chunks.take_within(if is_awaited { IMPATIENT } else { IDLE }) {
                Ok(chunk) => chunk,
                Err(RecvTimeoutError::Disconnected) => {
                    self.walsender.announce(self.stop);
                    return Ok(());
                }
                Err(RecvTimeoutError::Timeout) => {
                    self.walsender.announce(self.stop);
                    self.walsender.check_sent(published)?;
                    continue;
                }
            };
            let end = chunk.filtered_end();
            while let Some(event) = later.take().or_else(|| self.hold.next_event()) {
                match event {
                    Event::Limits(limits) if self.limits.max(limits) != self.limits => {
                        return Err(Interrupted::Limits(limits));
                    }
                    Event::Limits(_) => {}
                    Event::Boundary(ref boundary) if boundary.order() > end => {
                        later = Some(event);
                        break;
                    }
                    Event::Boundary(boundary) => {
                        holder.boundary(&boundary, || self.publish(&chunk, boundary.at))?;
                    }
                }
            }
            log.advance(end);
            self.publish(&chunk, end)?;
            (published, is_record_end) = (end, chunk.ends_record);
            chunks.pass(chunk);
        }
    }

    fn publish(&self, chunk: &Chunk, until: Lsn) -> Result<(), Unsent> {
        for (start, bytes) in chunk.filtered() {
            let (from, to) = (start.max(self.serves_from), until.min(start + bytes.len()));
            if from < to {
                self.walsender.send(from, &bytes[from - start..to - start], self.stop)?;
            }
        }
        Ok(())
    }
}
