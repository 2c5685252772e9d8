//! One pass: the stages, running from the checkpoint until something ends them.

use std::sync::Arc;
use std::time::Duration;

use crossbeam::channel::unbounded;
use crossbeam::queue::SegQueue;

use super::checkpointer::Checkpointer;
use super::decoding::{Decoding, Handover, Requests};
use super::keeper::Keeper;
use super::last_error::LastError;
use super::pumping::pump_chunks;
use super::reached::Reached;
use super::run::Run;
use super::setup::Setup;
use super::start_up::StartUp;
use super::state::StateDir;
use super::{
    CAPTURE_SLOT, CORES_FOR_ALL_STAGES, DECODER_SLOT, INTAKE_SLOT, Observed, PUBLISHER_SLOT,
    PUMP_SLOT, join,
};
use crate::deliver::Deliverer;
use crate::error::{Class, Error, Result};
use crate::pump::{CatalogWatch, Chunk, Feed, Mark, Queue};
use crate::reorder::Reorder;
use crate::runtime::{Cores, Position, Stop};
use crate::shadow::wal::{Compactor, ShadowWal};
use crate::shadow::{Holds, Publisher, Walsender};
use crate::source::stream::Stream;
use crate::wal::frame::Invalid;
use crate::wal::{History, Limits, Lsn, SegmentName};

const TICK: Duration = Duration::from_millis(50);
/// While start-up or an exit is being waited for.
const QUICK_TICK: Duration = Duration::from_millis(2);

pub enum Ended {
    /// At `--until-lsn`.
    Arrived,
    Stopped,
    SourceLost(Error),
    Limits(Limits),
    /// A pending database now exists, or `lc_monetary` has changed.
    SetUpOutdated,
}

/// What outlives a pass, apart from the decoder's state.
pub struct Pass<'a> {
    pub run: &'a Run<'a>,
    pub state: &'a StateDir,
    pub setup: &'a Setup,
    pub walsender: &'a Walsender,
    pub wal: &'a ShadowWal,
    pub reached: &'a Reached,
    pub observed: &'a Observed,
    pub keeper: Keeper<'a>,
    pub checkpointer: Checkpointer<'a>,
    pub start_up: StartUp<'a>,
}

/// What the stages of one pass tell the thread that watches them.
struct News {
    history: History,
    marks: SegQueue<Mark>,
    handover: Handover,
    catalog: Arc<CatalogWatch>,
    /// Where the shadow's replay is waited for.
    awaited: Position,
}

fn source_error(error: Error) -> Result<Ended> {
    if error.class() == Class::Retry { Ok(Ended::SourceLost(error)) } else { Err(error) }
}

impl Pass<'_> {
    pub fn run(
        &mut self,
        deliverer: &mut Deliverer,
        compactor: &mut Compactor,
        requests: &mut Requests,
    ) -> Result<Ended> {
        let start = self.checkpointer.rewind();
        match self.run.open_stream(self.setup, self.reached, self.observed, &start) {
            Ok(stream) => self.run_stages(stream, start, deliverer, compactor, requests),
            Err(error) => source_error(error),
        }
    }

    fn run_stages(
        &mut self,
        stream: Stream<'_>,
        start: Mark,
        deliverer: &mut Deliverer,
        compactor: &mut Compactor,
        requests: &mut Requests,
    ) -> Result<Ended> {
        let Self { state, setup, wal, reached, observed, .. } = *self;
        let (cluster, stop) = (setup.origin.cluster, &Stop::default());
        let (marks, handover, catalog, awaited) = Default::default();
        let news = &News { history: stream.history.clone(), marks, handover, catalog, awaited };
        let attach_from = wal.closed_up_from.max(setup.flush);
        news.handover.set_until(self.start_up.until);
        news.awaited.advance(attach_from);
        news.catalog.set_database_pending(!setup.databases.pending.is_empty());
        let (feed, kept) = Feed::new(
            Arc::clone(&news.catalog),
            wal.closed_up_from,
            compactor.needs_empty_files_at(),
        );
        let (notices, noticed) = unbounded();
        let publisher =
            Publisher { compactor, replay: &setup.access.replay, notices, awaited: &news.awaited };
        let holds = Holds {
            log: &setup.log,
            access: &setup.access,
            wal,
            databases: &setup.databases.oids(),
            attach_from,
            limits: self.keeper.limits(),
            xid_ceiling: &|| observed.pump().xid_ceiling,
            times: &observed.holds,
            stop,
        };
        let reorder = Reorder::new(cluster.major, state.path.clone(), start.position());
        let (queue, batches) = Queue::new(&reorder);
        deliverer.pass_stop = stop.clone();
        let decoding = Decoding {
            deliverer,
            reorder,
            observed,
            handover: &news.handover,
            requests: Some(requests),
        };
        let (intake, chunks) = Chunk::ring(Chunk::PER_RING);
        observed.progress().begin_pass([chunks.occupancy(), kept.occupancy(), batches.occupancy()]);
        let cores = match Cores::allowed() {
            // A pinned stage would queue behind the shadow while another core stood idle.
            few if few.count() < CORES_FOR_ALL_STAGES => few.pinning_only(PUMP_SLOT),
            cores => cores,
        };
        std::thread::scope(|scope| {
            let read = cores
                .spawn(scope, &observed.stages, "intake", INTAKE_SLOT, || stream.run(intake, stop));
            let pumped = cores.spawn(scope, &observed.stages, "pump", PUMP_SLOT, || {
                let note = |marks: Vec<Mark>, walked, fingerprint| {
                    marks.into_iter().for_each(|mark| news.marks.push(mark));
                    reached.note(&news.history, walked, fingerprint);
                };
                let chunks = chunks;
                let (take, pass) = (|| chunks.take(), |chunk| chunks.pass(chunk));
                // The feed comes first: the decoder may be waiting for a boundary in the same chunk.
                pump_chunks(cluster, start, (feed, queue), take, pass, observed, note)
            });
            let published =
                cores.spawn(scope, &observed.stages, "publisher", PUBLISHER_SLOT, || {
                    publisher.run(kept)
                });
            let captured = cores
                .spawn(scope, &observed.stages, "capture", CAPTURE_SLOT, || holds.run(noticed));
            let decoded = cores
                .spawn(scope, &observed.stages, "decoder", DECODER_SLOT, || decoding.run(batches));
            let watched = self.watch(news, || captured.is_finished() || decoded.is_finished());
            stop.request();
            let (read, pumped, published, captured, decoded) =
                (join(read), join(pumped), join(published), join(captured), join(decoded));
            let saved = self.save(news, true);
            decoded.and(published)?;
            pumped.map_err(|invalid| self.damaged(&news.history, &invalid))?;
            match (watched?, captured, read) {
                (_, Err(error), _) if !error.is_stop() => Err(error),
                (Some(ended), ..) => saved.map(|()| ended),
                (_, Ok(Some(limits)), _) => saved.map(|()| Ended::Limits(limits)),
                (.., Err(error)) => saved.and(source_error(error)),
                _ => saved.map(|()| Ended::Stopped),
            }
        })
    }

    /// Saves checkpoints until the pass must end. `None`: a stage ended, and has the reason.
    fn watch(&mut self, news: &News, stage_ended: impl Fn() -> bool) -> Result<Option<Ended>> {
        while !stage_ended() {
            self.keeper.check()?;
            self.walsender.check()?;
            self.save(news, false)?;
            let applied = self.wal.source_position(self.setup.access.replay.applied());
            let proceeded = self.start_up.proceed(self.observed, applied);
            match proceeded.and_then(|()| {
                self.start_up.is_set_up_outdated(news.catalog.take_catalog_changed())
            }) {
                Ok(true) => return Ok(Some(Ended::SetUpOutdated)),
                Ok(false) => {}
                Err(error) => return source_error(error).map(Some),
            }
            self.start_up.stop_before_cut_record(&self.observed.progress());
            let StartUp { is_over, until, .. } = self.start_up;
            news.handover.set_until(until);
            news.awaited.advance(until.unwrap_or_default());
            self.publish(applied)?;
            if is_over && self.checkpointer.has_arrived && until.is_some_and(|it| applied >= it) {
                return Ok(Some(Ended::Arrived));
            } else if self.run.stop.requested() {
                return Ok(Some(Ended::Stopped));
            }
            std::thread::sleep(if is_over && until.is_none() { TICK } else { QUICK_TICK });
        }
        Ok(None)
    }

    fn publish(&self, replayed: Lsn) -> Result<()> {
        let shadow_problem = self.keeper.stall().or_else(|| self.blind_span());
        let captured = self.setup.log.head().covered();
        let mut progress = self.observed.progress();
        (progress.shadow_problem, progress.captured) = (shadow_problem, captured);
        progress.watched(&self.observed.stream, replayed, self.start_up.is_over);
        match progress.turns_healthy(self.setup.flush) {
            true => LastError::clear(&self.state.path),
            false => Ok(()),
        }
    }

    fn save(&mut self, news: &News, is_last: bool) -> Result<()> {
        let marks = std::iter::from_fn(|| news.marks.pop());
        self.checkpointer.advance(marks, news.handover.take(), &news.history, is_last)
    }

    fn blind_span(&self) -> Option<String> {
        self.setup.log.head().catalogs.databases.values().filter(|it| !it.dropped).find_map(|it| {
            let (name, cause) = (&it.catalog.database.name, &it.blindness.as_ref()?.cause);
            Some(format!("a change in database {name} is not captured yet, because {cause}"))
        })
    }

    fn damaged(&self, history: &History, Invalid { record, at, reason, .. }: &Invalid) -> Error {
        let size = self.setup.origin.cluster.segment_size;
        let segment = SegmentName::holding(*at, history.timeline_at(*at), size);
        Error::permanent(format!(
            "damaged WAL at {record} in the source's segment {segment}: {reason}. Restore that \
             segment from an archive or a replica, or run `walpump remove` and start afresh"
        ))
    }
}
