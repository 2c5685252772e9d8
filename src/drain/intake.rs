//! Reads the segments into chunks.

use crate::error::{Error, Result};
use crate::pump::Chunk;
use crate::runtime::Producer;
use crate::source::segments::{WalDir, WalReader};
use crate::wal::Lsn;

pub struct Intake<'a> {
    progress: &'a (dyn Fn(u64, u64) + Sync),
    input: &'a WalDir,
    expected_bytes: u64,
    reader: WalReader<'a>,
    free: Producer<Chunk>,
    failure: Option<Error>,
}

impl<'a> Intake<'a> {
    pub fn new(
        progress: &'a (dyn Fn(u64, u64) + Sync),
        input: &'a WalDir,
        free: Producer<Chunk>,
    ) -> Self {
        let (reader, expected_bytes) = (input.reader(input.start()), input.expected_bytes());
        Self { progress, input, expected_bytes, reader, free, failure: None }
    }

    /// Sends one chunk. False: there are no more, or nobody takes them.
    pub fn step(&mut self) -> bool {
        let Some(mut chunk) = self.free.take() else { return false };
        chunk.clear();
        let count = self.reader.fill(chunk.spare()).unwrap_or_else(|error| {
            self.failure = Some(error);
            0
        });
        chunk.advance(count);
        (self.progress)((self.reader.position() - self.input.start()) as u64, self.expected_bytes);
        count > 0 && self.free.send(chunk)
    }

    /// Where the files end.
    pub fn end(self) -> Result<Lsn> {
        self.failure.map_or(Ok(self.reader.position()), Err)
    }
}
