//! One connection to the source, and the stages that all sinks share, from the checkpoint on.

use std::sync::{Arc, Mutex};
use std::thread::{Scope, ScopedJoinHandle};

use crossbeam::channel::{Sender, unbounded};

use super::event::Event;
use super::options::Run;
use super::setup::Setup;
use crate::error::{Class, Error, Result};
use crate::pump::{CatalogWatch, Chunk, Feed, Mark};
use crate::runtime::{Cores, Occupancy, Position, Stop};
use crate::shadow::wal::{Compactor, ShadowWal};
use crate::shadow::{Holds, Publisher};
use crate::source::stream::Stream;
use crate::stages::{
    CAPTURE_SLOT, INTAKE_SLOT, PUBLISHER_SLOT, PUMP_SLOT, Wiring, join, pump_chunks,
};
use crate::state::{Checkpoint, Reached};
use crate::wal::Limits;

/// What outlives a session.
#[derive(Clone, Copy)]
pub struct Shared<'a> {
    pub setup: &'a Setup,
    pub wiring: &'a Arc<Wiring>,
    pub wal: &'a ShadowWal,
    pub compactor: &'a Mutex<Compactor>,
    pub reached: &'a Reached,
    pub cores: &'a Cores,
    pub events: &'a Sender<Event>,
}

/// Opens a stream at the checkpoint, and makes sure that the slot keeps what every sink needs.
pub fn connect<'a>(
    run: &'a Run<'a>,
    shared: Shared<'a>,
    checkpoint: &Checkpoint,
) -> Result<Stream<'a>> {
    let (origin, positions) = (&shared.setup.origin, &shared.wiring.observed.stream);
    let (start, oldest) = (checkpoint.mark.read_from(), checkpoint.oldest_mark().read_from());
    *positions.fingerprint() = shared.reached.place().fingerprint;
    let mut stream =
        Stream::open(run.source, origin.cluster, Some(&origin.slot), positions, start)?
            .with_archive(shared.wiring.archive());
    shared.reached.check(&mut stream, origin.cluster)?;
    let Err(error) = stream.keep_wal(oldest) else { return Ok(stream) };
    let mut sinks = checkpoint.subscriptions.iter();
    match sinks.find(|(_, it)| it.mark.read_from() == oldest) {
        Some((name, _)) if error.class() != Class::Retry && oldest < start => {
            stream.keep_wal(start)?;
            Err(Error::permanent(format!(
                "the source no longer has the WAL from {oldest} on, which the sink {name} needs. It has \
                 what the sinks that kept up need. Start once without that sink, and then add it \
                 again, which loads it afresh. Or, if an archive has that WAL, give --restore-command"
            )))
        }
        _ => Err(error),
    }
}

/// Why a session has ended, if another may follow.
pub enum SessionEnd {
    Stopped,
    SourceLost(Error),
    /// The shadow must restart with these first.
    Limits(Limits),
}

impl SessionEnd {
    pub fn of_source_error(error: Error) -> Result<Self> {
        if error.allows_reconnecting() { Ok(Self::SourceLost(error)) } else { Err(error) }
    }
}

pub struct Session<'scope> {
    pub catalog: Arc<CatalogWatch>,
    /// Where the shadow's replay is waited for.
    pub awaited: Arc<Position>,
    stop: Stop,
    intake: ScopedJoinHandle<'scope, Result<()>>,
    pump: ScopedJoinHandle<'scope, Result<()>>,
    publisher: ScopedJoinHandle<'scope, Result<()>>,
    capture: ScopedJoinHandle<'scope, Result<Option<Limits>>>,
}

impl<'scope> Session<'scope> {
    /// `limits` are those that the shadow has.
    pub fn start<'env>(
        scope: &'scope Scope<'scope, 'env>,
        Shared { setup, wiring, wal, compactor, reached, cores, events }: Shared<'env>,
        stream: Stream<'env>,
        start: Mark,
        limits: Limits,
    ) -> Self {
        let (observed, cluster) = (&*wiring.observed, setup.origin.cluster);
        let (stop, catalog, awaited): (Stop, Arc<CatalogWatch>, Arc<Position>) = Default::default();
        let attach_from = wal.closed_up_from.max(setup.flush);
        awaited.advance(attach_from);
        catalog.set_database_pending(!setup.databases.pending.is_empty());
        let lock_compactor = || compactor.lock().expect("no holder panics");
        let empty_files_at = lock_compactor().needs_empty_files_at();
        let (feed, kept) = Feed::new(Arc::clone(&catalog), wal.closed_up_from, empty_files_at);
        let queue = wiring.queue(&start, &wiring.broadcast, &stop);
        let ((intake, chunks), (notices, noticed)) = (Chunk::ring(Chunk::PER_RING), unbounded());
        let broadcast = Arc::clone(&wiring.broadcast);
        let batches: Occupancy = Box::new(move || broadcast.occupancy());
        observed.progress().rings = vec![
            ("pump", chunks.occupancy()),
            ("publisher", kept.occupancy()),
            ("decoder", batches),
        ];

        let (history, stopped) = (stream.history.clone(), stop.clone());
        let read = move || stream.run(intake, &stopped);
        let pump = move || {
            let note = |marks: &[Mark], walked, fingerprint| {
                marks.iter().for_each(|mark| _ = events.send(Event::Mark(mark.clone())));
                reached.note(&history, walked, fingerprint);
                *observed.stream.fingerprint() = reached.place().fingerprint;
            };
            let (take, pass) = (|| chunks.take(), |chunk| chunks.pass(chunk));
            // The feed comes first: a decoder may be waiting for a boundary in the same chunk.
            pump_chunks(cluster, start, (feed, queue), take, pass, observed, note)
                .map_err(|invalid| Stream::damaged(cluster, &history, &observed.stream, &invalid))
        };
        let (replay, waited_for) = (&*setup.access.replay, Arc::clone(&awaited));
        let publish = move || {
            Publisher { compactor: &mut lock_compactor(), replay, notices, awaited: &waited_for }
                .run(kept)
        };
        let stopped = stop.clone();
        let capture = move || {
            let holds = Holds {
                log: &setup.log,
                access: &setup.access,
                wal,
                databases: &wiring.databases,
                attach_from,
                limits,
                xid_ceiling: &|| observed.pump().xid_ceiling,
                times: &observed.holds,
                stop: &stopped,
            };
            // Whichever stage ends first, this one follows.
            let captured = holds.run(noticed);
            stopped.request();
            _ = events.send(Event::SessionEnded);
            captured
        };
        let times = &observed.stages;
        Self {
            catalog,
            awaited,
            stop,
            intake: cores.spawn(scope, times, "intake", INTAKE_SLOT, read),
            pump: cores.spawn(scope, times, "pump", PUMP_SLOT, pump),
            publisher: cores.spawn(scope, times, "publisher", PUBLISHER_SLOT, publish),
            capture: cores.spawn(scope, times, "capture", CAPTURE_SLOT, capture),
        }
    }

    pub fn has_ended(&self) -> bool {
        self.stop.requested()
    }

    pub fn end(self) -> Result<SessionEnd> {
        self.stop.request();
        let (read, pumped) = (join(self.intake), join(self.pump));
        let (published, captured) = (join(self.publisher), join(self.capture));
        published.and(pumped)?;
        match (captured, read) {
            (Err(error), _) if !error.is_stop() => Err(error),
            (Ok(Some(limits)), _) => Ok(SessionEnd::Limits(limits)),
            (_, Err(error)) => SessionEnd::of_source_error(error),
            _ => Ok(SessionEnd::Stopped),
        }
    }
}
