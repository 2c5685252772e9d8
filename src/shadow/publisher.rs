//! The publisher: sends filtered WAL to the shadow, and stops where the pump marked a reason to.

use super::walsender::{Unsent, Walsender};
use crate::pump::{Chunk, Event, Hold};
use crate::runtime::{Consumer, Stop};
use crate::wal::{Limits, Lsn};

/// Why publication ended before the chunks did.
#[derive(Debug)]
pub enum Interrupted {
    Unsent(Unsent),
    /// The shadow must restart with these limits before it replays more.
    Limits(Limits),
}

impl From<Unsent> for Interrupted {
    fn from(unsent: Unsent) -> Self {
        Self::Unsent(unsent)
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
    pub fn run(self, chunks: Consumer<Chunk>) -> Result<(), Interrupted> {
        while let Some(chunk) = chunks.take() {
            while let Some(event) = self.hold.next_event() {
                if let Event::Limits(limits) = event
                    && self.limits.max(limits) != self.limits
                {
                    return Err(Interrupted::Limits(limits));
                }
            }
            self.publish(&chunk, chunk.filtered_end())?;
            chunks.pass(chunk);
        }
        Ok(())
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
