//! Pumps a directory of segments, with no server.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use super::decoding::{Decoding, Handover};
use super::out_dir::OutDir;
use super::output::open_sink;
use super::pumping::pump_chunks;
use super::{
    CORES_FOR_ALL_STAGES, DECODER_SLOT, INTAKE_SLOT, Observed, PUBLISHER_SLOT, PUMP_SLOT, SinkName,
    join,
};
use crate::catalog::{DescriptorLog, LogContents};
use crate::deliver::{Deliverer, Resume, Roster, Scope, Selection};
use crate::error::{Context, Error, Result};
use crate::pump::{Chunk, Mark, Queue, Tracker};
use crate::reorder::{EarlierTransactions, Reorder};
use crate::runtime::{Consumer, Cores, Producer, Stop};
use crate::sink::clickhouse::Identity;
use crate::source::segments::{WalDir, WalReader};
use crate::telemetry::Waits;
use crate::wal::Lsn;

pub struct Drain<'a> {
    pub wal_dir: &'a Path,
    pub out: Option<&'a Path>,
    /// With a descriptor log, rows are decoded too.
    pub descriptors: Option<&'a Path>,
    pub sink: &'a SinkName,
    pub encoders: Option<usize>,
    pub selection: &'a Selection,
    /// Told the bytes read and the bytes expected.
    pub progress: &'a (dyn Fn(u64, u64) + Sync),
}

impl Drain<'_> {
    pub fn run(&self, observed: &Observed) -> Result<()> {
        let input = WalDir::open(self.wal_dir)?;
        let cluster = input.cluster();
        let decoder = self.descriptors.map(|path| self.decoder(path, &input)).transpose()?;
        let (mut deliverer, reorder) = decoder.unzip();
        let out = self.out.map(|out| OutDir::create(out, self.wal_dir, &input)).transpose()?;
        let (cursor, first_page) = (input.first_cursor()?, input.start());
        let start = Mark { cursor, first_page, tracker: Tracker::new([]) };
        let (cores, handover) = (Cores::allowed(), &Handover::default());
        // A chunk that the pump has just read itself is still in its core's cache.
        let pump_reads = cores.count() < CORES_FOR_ALL_STAGES && !input.is_compressed();
        let (free, chunks) =
            Chunk::ring(if pump_reads && out.is_none() { 1 } else { Chunk::PER_RING });
        let mut intake = Intake::new(self, &input, free);
        let (read, pumped) = std::thread::scope(|scope| {
            let (chunks, writer) = match out {
                None => (chunks, None),
                Some(out) => {
                    let (chunks, filtered) = chunks.then();
                    let write = || write_chunks(out, filtered);
                    (
                        chunks,
                        Some(cores.spawn(scope, &observed.stages, "writer", PUBLISHER_SLOT, write)),
                    )
                }
            };
            let decoding = deliverer.as_mut().zip(reorder).map(|(deliverer, reorder)| {
                let (queue, batches) = Queue::new(&reorder);
                let decoding = Decoding { deliverer, reorder, observed, handover, requests: None };
                (
                    queue,
                    cores.spawn(scope, &observed.stages, "decoder", DECODER_SLOT, || {
                        decoding.run(batches)
                    }),
                )
            });
            let (queue, decoder) = decoding.unzip();
            // With no decoder, the intake takes its core.
            let intake_slot = if decoder.is_some() { INTAKE_SLOT } else { DECODER_SLOT };
            let (mut own_intake, reading) = match pump_reads {
                true => (Some(intake), None),
                false => {
                    let read = move || {
                        while intake.step() {}
                        intake.end()
                    };
                    (None, Some(cores.spawn(scope, &observed.stages, "intake", intake_slot, read)))
                }
            };
            let pumping = cores.spawn(scope, &observed.stages, "pump", PUMP_SLOT, move || {
                let take =
                    || own_intake.as_mut().is_none_or(Intake::step).then(|| chunks.take())?;
                let pumped = pump_chunks(
                    cluster,
                    start,
                    queue,
                    take,
                    |it| chunks.pass(it),
                    observed,
                    |_, _, _| {},
                );
                (pumped, own_intake.map(Intake::end))
            });
            writer.into_iter().chain(decoder).try_for_each(join)?;
            let (pumped, read) = join(pumping);
            Ok::<_, Error>((read.or(reading.map(join)).expect("one of them read"), pumped))
        })?;
        match pumped {
            // The intake runs ahead, so what it met lies past this.
            Err(invalid) => input.check_end_of_records(&invalid),
            Ok(()) => input.check_end_of_files(read?),
        }
    }

    fn decoder(&self, path: &Path, input: &WalDir) -> Result<(Deliverer, Reorder)> {
        let contents = LogContents::read(path)?;
        let mut reorder = Reorder::new(input.cluster().major, std::env::temp_dir(), input.start());
        reorder.earlier = Some(EarlierTransactions::new(contents.open_at(input.start())));
        Ok((self.deliverer(DescriptorLog::of(path, contents), path, input)?, reorder))
    }

    fn deliverer(&self, log: DescriptorLog, path: &Path, input: &WalDir) -> Result<Deliverer> {
        let (name, start, covered) = (path.display(), input.start(), log.head().covered());
        if log.header.cluster != input.cluster() {
            return Err(Error::permanent(format!(
                "{name} is of another cluster than this WAL. Take the descriptor log of a run on this WAL's cluster"
            )));
        } else if start > covered {
            return Err(Error::permanent(format!(
                "{name} ends at {covered}, and the WAL starts at {start}: tables may have changed in \
                 between. Add the segments from {} on, or take the log of a later run",
                input.name_at(covered)
            )));
        } else if start + input.expected_bytes() as usize <= log.header.from {
            return Err(Error::permanent(format!(
                "{name} starts at {}, after this WAL ends. Give later segments, from {} on",
                log.header.from,
                input.name_at(log.header.from)
            )));
        }
        if let SinkName::File(sink) = self.sink {
            let segments = input.starts_after(Lsn::NONE).filter_map(|start| input.path_at(start));
            empty_sink(sink, segments.chain([path]))?;
        }
        let databases: Vec<_> = log.head().catalogs.databases.keys().copied().collect();
        let (system, home_database) =
            (input.cluster().system, databases.first().copied().unwrap_or_default());
        let identity = Identity { system, home_database, name: format!("walpump_drain_{system}") };
        self.sink.check()?;
        let resume = Resume { delivered: start.max(log.header.from), roster: Roster::default() };
        let (mut sink, selection) = (
            open_sink(
                self.sink,
                identity,
                self.encoders,
                None,
                None,
                &Stop::default(),
                &Waits::default(),
            )?,
            self.selection.clone(),
        );
        sink.is_saved = false;
        Deliverer::new(
            Arc::new(log),
            sink,
            Scope { databases, selection, load: None },
            resume,
            Stop::default(),
        )
    }
}

/// Reads the segments into chunks.
struct Intake<'a> {
    progress: &'a (dyn Fn(u64, u64) + Sync),
    input: &'a WalDir,
    expected_bytes: u64,
    reader: WalReader<'a>,
    free: Producer<Chunk>,
    failure: Option<Error>,
}

impl<'a> Intake<'a> {
    fn new(drain: &Drain<'a>, input: &'a WalDir, free: Producer<Chunk>) -> Self {
        let (reader, expected_bytes) = (input.reader(input.start()), input.expected_bytes());
        Self { progress: drain.progress, input, expected_bytes, reader, free, failure: None }
    }

    /// Sends one chunk. False: there are no more, or nobody takes them.
    fn step(&mut self) -> bool {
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
    fn end(self) -> Result<Lsn> {
        self.failure.map_or(Ok(self.reader.position()), Err)
    }
}

fn empty_sink<'a>(sink: &Path, mut inputs: impl Iterator<Item = &'a Path>) -> Result<()> {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    if let Some(existing) = identity(sink)
        && let Some(input) = inputs.find(|input| identity(input) == Some(existing))
    {
        let input = input.display();
        return Err(Error::usage(format!("--sink would replace {input}. Name another file")));
    }
    File::create(sink).map(drop).context(|| format!("cannot write {}", sink.display()))
}

fn write_chunks(mut out: OutDir<'_>, filtered: Consumer<Chunk>) -> Result<()> {
    while let Some(chunk) = filtered.take() {
        out.write(&chunk)?;
        filtered.pass(chunk);
    }
    Ok(())
}
