//! One pass: the stages, running from the checkpoint until something ends them.

use std::time::Duration;

use crossbeam::queue::SegQueue;

use super::checkpointer::Checkpointer;
use super::decoding::{Decoding, Handover, Requests};
use super::keeper::Keeper;
use super::last_error::LastError;
use super::pumping::pump_chunks;
use super::reached::{self, Reached};
use super::run::Run;
use super::setup::Setup;
use super::start_up::StartUp;
use super::state::StateDir;
use super::{
    CORES_FOR_ALL_STAGES, DECODER_SLOT, INTAKE_SLOT, Observed, PUBLISHER_SLOT, PUMP_SLOT, join,
};
use crate::deliver::Deliverer;
use crate::error::{Class, Error, Result};
use crate::pump::{Chunk, Hold, Mark, Queue};
use crate::reorder::Reorder;
use crate::runtime::{Cores, Stop};
use crate::shadow::{Holds, Interrupted, Publisher, Unsent, Walsender};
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
    /// The shadow has reconnected, and asks for WAL that this pass is beyond.
    ShadowBehind,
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
    hold: Hold,
}

fn source_error(error: Error) -> Result<Ended> {
    if error.class() == Class::Retry { Ok(Ended::SourceLost(error)) } else { Err(error) }
}

impl Pass<'_> {
    pub fn run(&mut self, deliverer: &mut Deliverer, requests: &mut Requests) -> Result<Ended> {
        let start = self.checkpointer.rewind();
        match self.run.open_stream(self.setup, self.reached, self.observed, &start) {
            Ok(stream) => {
                self.walsender.follow(stream.history.clone());
                self.run_stages(stream, start, deliverer, requests)
            }
            Err(error) => source_error(error),
        }
    }

    fn run_stages(
        &mut self,
        stream: Stream<'_>,
        start: Mark,
        deliverer: &mut Deliverer,
        requests: &mut Requests,
    ) -> Result<Ended> {
        let Self { state, setup, walsender, reached, observed, .. } = *self;
        let (cluster, stop, hold) = (setup.origin.cluster, &Stop::default(), Hold::default());
        let news = &News {
            history: stream.history.clone(),
            marks: SegQueue::new(),
            handover: Handover::default(),
            hold: hold.clone(),
        };
        news.handover.set_until(self.start_up.until);
        hold.set_database_pending(!setup.databases.pending.is_empty());
        let (limits, serves_from) = (self.keeper.limits(), start.serves_from);
        let publisher = Publisher { walsender, hold: hold.clone(), limits, serves_from, stop };
        let holds = Holds {
            log: &setup.log,
            access: &setup.access,
            databases: &setup.databases.oids(),
            attach_from: self.checkpointer.saved.whole_from.max(setup.flush),
            times: &observed.holds,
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
        let (chunks, filtered) = chunks.then();
        observed.progress().begin_pass([
            chunks.occupancy(),
            filtered.occupancy(),
            batches.occupancy(),
        ]);
        let cores = match Cores::allowed() {
            // A pinned stage would queue behind the shadow while another core stood idle.
            few if few.count() < CORES_FOR_ALL_STAGES => few.pinning_only(PUMP_SLOT),
            cores => cores,
        };
        std::thread::scope(|scope| {
            let read = cores
                .spawn(scope, &observed.stages, "intake", INTAKE_SLOT, || stream.run(intake, stop));
            let pumped = cores.spawn(scope, &observed.stages, "pump", PUMP_SLOT, || {
                let keep_mark = |mark| news.marks.push(mark);
                let chunks = chunks;
                let pass = |chunk: Chunk| {
                    reached.note(&news.history, chunk.filtered_end());
                    chunks.pass(chunk);
                };
                let take = || chunks.take();
                pump_chunks(cluster, start, (hold, queue), take, pass, observed, keep_mark)
            });
            let published =
                cores.spawn(scope, &observed.stages, "publisher", PUBLISHER_SLOT, || {
                    publisher.run(holds, filtered)
                });
            let decoded = cores
                .spawn(scope, &observed.stages, "decoder", DECODER_SLOT, || decoding.run(batches));
            let watched = self.watch(news, || published.is_finished() || decoded.is_finished());
            stop.request();
            let (read, pumped, published, decoded) =
                (join(read), join(pumped), join(published), join(decoded));
            let saved = self.save(news, true);
            decoded?;
            pumped.map_err(|invalid| self.damaged(&news.history, &invalid))?;
            match (watched?, published, read) {
                (_, Err(Interrupted::Failed(error)), _) => Err(error),
                (Some(ended), ..) => saved.map(|()| ended),
                (_, Err(Interrupted::Limits(limits)), _) => saved.map(|()| Ended::Limits(limits)),
                (_, Err(Interrupted::Unsent(Unsent::Behind(lsn))), _) => {
                    saved.and(self.behind(lsn))
                }
                (.., Err(error)) => saved.and(source_error(error)),
                _ => saved.map(|()| Ended::Stopped),
            }
        })
    }

    /// Saves checkpoints until the pass must end. `None`: a stage ended, and has the reason.
    fn watch(&mut self, news: &News, stage_ended: impl Fn() -> bool) -> Result<Option<Ended>> {
        while !stage_ended() {
            self.keeper.check(self.walsender)?;
            // After a loss of power, only the shadow knows how far it got.
            self.walsender.replayed().map_or(Ok(()), |it| reached::check_on(&news.history, it))?;
            self.save(news, false)?;
            let applied = self.walsender.applied();
            let proceeded = self.start_up.proceed(self.observed, applied);
            match proceeded
                .and_then(|()| self.start_up.is_set_up_outdated(news.hold.take_catalog_changed()))
            {
                Ok(true) => return Ok(Some(Ended::SetUpOutdated)),
                Ok(false) => {}
                Err(error) => return source_error(error).map(Some),
            }
            self.start_up.stop_before_cut_record(&self.observed.progress());
            let StartUp { is_over, until, .. } = self.start_up;
            news.handover.set_until(until);
            self.publish(applied)?;
            // The shadow skips a segment switch's padding, so it can be there before the log is.
            let reached = applied.min(self.setup.log.head().covered());
            if is_over && self.checkpointer.has_arrived && until.is_some_and(|it| reached >= it) {
                return Ok(Some(Ended::Arrived));
            } else if self.run.stop.requested() {
                return Ok(Some(Ended::Stopped));
            }
            std::thread::sleep(if is_over && until.is_none() { TICK } else { QUICK_TICK });
        }
        Ok(None)
    }

    fn publish(&self, replayed: Lsn) -> Result<()> {
        let (source, saved) = (self.observed.stream.source.get(), &self.checkpointer.saved);
        let mut progress = self.observed.progress();
        progress.watched(source, replayed, saved, self.start_up.is_over);
        match progress.turns_healthy(self.setup.flush) {
            true => LastError::clear(&self.state.path),
            false => Ok(()),
        }
    }

    fn save(&mut self, news: &News, is_last: bool) -> Result<()> {
        let marks = std::iter::from_fn(|| news.marks.pop());
        self.checkpointer.advance(marks, news.handover.take(), &news.history, is_last)
    }

    fn behind(&self, wanted: Lsn) -> Result<Ended> {
        let serves_from = self.checkpointer.saved.mark.serves_from;
        if wanted >= serves_from {
            return Ok(Ended::ShadowBehind);
        }
        Err(Error::permanent(format!(
            "the shadow asks for WAL from {wanted}, but had replayed past {serves_from}: it has \
             lost files. Run `walpump remove` and start afresh"
        )))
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
