//! Pumps a directory of segments, with no server.

use std::path::Path;

use super::out_dir::OutDir;
use super::pumping::pump_chunks;
use super::{INTAKE_SLOT, Observed, PUBLISHER_SLOT, PUMP_SLOT, join};
use crate::error::Result;
use crate::pump::{Chunk, Hold, Mark, Tracker};
use crate::runtime::{Consumer, Cores, Producer};
use crate::source::segments::WalDir;
use crate::wal::Lsn;

pub struct Drain<'a> {
    pub wal_dir: &'a Path,
    pub out: Option<&'a Path>,
    /// Told the bytes read and the bytes expected.
    pub progress: &'a (dyn Fn(u64, u64) + Sync),
}

impl Drain<'_> {
    pub fn run(&self, observed: &Observed) -> Result<()> {
        let input = WalDir::open(self.wal_dir)?;
        let out = self.out.map(|out| OutDir::create(out, self.wal_dir, &input)).transpose()?;
        let start = Mark {
            cursor: input.first_cursor()?,
            serves_from: input.start(),
            tracker: Tracker::new([]),
        };
        let (intake, chunks) = Chunk::ring();
        let cores = Cores::allowed();
        let (read, pumped) = std::thread::scope(|scope| {
            let (chunks, writer) = match out {
                None => (chunks, None),
                Some(out) => {
                    let (chunks, filtered) = chunks.then();
                    let write = || write_chunks(out, filtered);
                    (chunks, Some(cores.spawn(scope, "writer", PUBLISHER_SLOT, write)))
                }
            };
            let read = cores.spawn(scope, "intake", INTAKE_SLOT, || self.read(&input, intake));
            let pumped = cores.spawn(scope, "pump", PUMP_SLOT, || {
                pump_chunks(input.cluster(), start, None::<Hold>, chunks, observed, drop)
            });
            writer.map(join).transpose().map(|_| (join(read), join(pumped)))
        })?;
        match pumped {
            // The intake runs ahead, so what it met lies past this.
            Err(invalid) => input.check_end_of_records(&invalid),
            Ok(()) => input.check_end_of_files(read?),
        }
    }

    /// Returns where the files end.
    fn read(&self, input: &WalDir, chunks: Producer<Chunk>) -> Result<Lsn> {
        let expected = input.expected_bytes();
        let mut reader = input.reader(input.start());
        while let Some(mut chunk) = chunks.take() {
            chunk.clear();
            let count = reader.fill(chunk.spare())?;
            chunk.advance(count);
            if count == 0 || !chunks.send(chunk) {
                break;
            }
            (self.progress)((reader.position() - input.start()) as u64, expected);
        }
        Ok(reader.position())
    }
}

fn write_chunks(mut out: OutDir<'_>, filtered: Consumer<Chunk>) -> Result<()> {
    while let Some(chunk) = filtered.take() {
        out.write(&chunk)?;
        filtered.pass(chunk);
    }
    Ok(())
}
