//! Pumps a directory of segments, with no server.

mod intake;
mod out_dir;

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use crossbeam::channel::bounded;

use self::intake::Intake;
use self::out_dir::OutDir;
use crate::catalog::{DescriptorLog, LogContents};
use crate::error::{Context, Error, Result};
use crate::monitor::Observed;
use crate::pump::{Chunk, Mark, Queue, Tracker};
use crate::reorder::EarlierTransactions;
use crate::rules::review_log;
use crate::runtime::{Consumer, Cores, Stop};
use crate::sink::{Encoders, SinkName};
use crate::source::segments::WalDir;
use crate::stages::{
    CORES_FOR_ALL_STAGES, Command, DECODER_SLOT, Decoder, INTAKE_SLOT, PUBLISHER_SLOT, PUMP_SLOT,
    Report, Wiring, join, pump_chunks,
};
use crate::subscribe::{Options, Position};
use crate::wal::Lsn;

pub struct Drain<'a> {
    pub wal_dir: &'a Path,
    pub out: Option<&'a Path>,
    /// With a descriptor log, rows are decoded too.
    pub descriptors: Option<&'a Path>,
    pub sink: &'a SinkName,
    pub encoders: Option<usize>,
    pub options: &'a Options,
    /// Told the bytes read and the bytes expected.
    pub progress: &'a (dyn Fn(u64, u64) + Sync),
}

impl Drain<'_> {
    pub fn run(&self, observed: &Arc<Observed>) -> Result<()> {
        let (input, cores) = (&WalDir::open(self.wal_dir)?, &Cores::allowed());
        let start = Mark {
            cursor: input.first_cursor()?,
            first_page: input.start(),
            tracker: Tracker::new([]),
        };
        let wired = self.descriptors.map(|path| self.wire(path, input, observed)).transpose()?;
        let out = self.out.map(|out| OutDir::create(out, self.wal_dir, input)).transpose()?;
        let Some((wiring, earlier, options)) = wired else {
            return self.pump(input, start, None, out, observed);
        };

        let (mut reorder, (end, ended)) = (wiring.reorder(&start), bounded(1));
        reorder.earlier = Some(earlier);
        let (delivered, failed) = (input.start().max(wiring.log.header.from), Stop::default());
        let queue = wiring.queue(&start, &wiring.broadcast, &failed);
        let decoder = Decoder {
            sink: self.sink.clone(),
            progress: observed.sink(&self.sink.to_stored()?),
            options,
            position: Position::new(start.clone(), delivered),
            reorder,
            first_commands: Vec::new(),
            stop: Stop::default(),
            report: Box::new(move |report| {
                if let Report::Ended(ending) = report {
                    failed.request();
                    _ = end.send(ending);
                }
            }),
        };
        let commands = decoder.spawn(&wiring, cores, Some(DECODER_SLOT));
        let pumped = self.pump(input, start, Some(queue), out, observed);
        _ = commands.send(Command::Finish);
        ended.recv().expect("a decoder says how it ends").and(pumped)
    }

    fn pump(
        &self,
        input: &WalDir,
        start: Mark,
        queue: Option<Queue>,
        out: Option<OutDir<'_>>,
        observed: &Observed,
    ) -> Result<()> {
        let (cluster, cores, times) = (input.cluster(), Cores::allowed(), &observed.stages);
        // A chunk that the pump has just read itself is still in its core's cache.
        let pump_reads = cores.count() < CORES_FOR_ALL_STAGES && !input.is_compressed();
        let (free, chunks) =
            Chunk::ring(if pump_reads && out.is_none() { 1 } else { Chunk::PER_RING });
        let mut intake = Intake::new(self.progress, input, free);
        let (read, pumped) = std::thread::scope(|scope| {
            let (chunks, writer) = match out {
                None => (chunks, None),
                Some(out) => {
                    let (chunks, filtered) = chunks.then();
                    let write = || write_chunks(out, filtered);
                    (chunks, Some(cores.spawn(scope, times, "writer", PUBLISHER_SLOT, write)))
                }
            };
            // With no decoder, the intake takes its core.
            let intake_slot = if queue.is_some() { INTAKE_SLOT } else { DECODER_SLOT };
            let (mut own_intake, reading) = match pump_reads {
                true => (Some(intake), None),
                false => {
                    let read = move || {
                        while intake.step() {}
                        intake.end()
                    };
                    (None, Some(cores.spawn(scope, times, "intake", intake_slot, read)))
                }
            };
            let pumping = cores.spawn(scope, times, "pump", PUMP_SLOT, move || {
                let take =
                    || own_intake.as_mut().is_none_or(Intake::step).then(|| chunks.take())?;
                let pass = |chunk| chunks.pass(chunk);
                let pumped = pump_chunks(cluster, start, queue, take, pass, observed, |_, _, _| {});
                (pumped, own_intake.map(Intake::end))
            });
            writer.into_iter().try_for_each(join)?;
            let (pumped, read) = join(pumping);
            Ok::<_, Error>((read.or(reading.map(join)).expect("one of them read"), pumped))
        })?;
        match pumped {
            // The intake runs ahead, so what it met lies past this.
            Err(invalid) => input.check_end_of_records(&invalid),
            Ok(()) => input.check_end_of_files(read?),
        }
    }

    /// Refuses a descriptor log that does not fit the WAL or the rules, and empties a file that is the
    /// sink. The options come back with their rules matched.
    fn wire(
        &self,
        path: &Path,
        input: &WalDir,
        observed: &Arc<Observed>,
    ) -> Result<(Arc<Wiring>, EarlierTransactions, Options)> {
        let contents = LogContents::read(path)?;
        let earlier = EarlierTransactions::new(contents.open_at(input.start()));
        let mut options = self.options.clone();
        review_log(&mut options.rules, &contents.entries)?;
        let log = DescriptorLog::of(path, contents);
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
        self.sink.check()?;
        let wiring = Wiring {
            log: Arc::new(log),
            home_database: databases.first().copied().unwrap_or_default(),
            databases,
            name: format!("walpump_drain_{}", input.cluster().system),
            encoders: Encoders::start(self.encoders),
            spill_dir: std::env::temp_dir(),
            live: None,
            wants_messages: self.options.emits_messages.into(),
            broadcast: Arc::default(),
            observed: Arc::clone(observed),
        };
        Ok((Arc::new(wiring), earlier, options))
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
