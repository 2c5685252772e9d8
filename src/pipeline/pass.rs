//! One pass: the stages, running from the checkpoint until something ends them.

use std::collections::VecDeque;
use std::time::Duration;

use crossbeam::queue::SegQueue;

use super::pumping::pump_chunks;
use super::run::{Supervisor, Until};
use super::{INTAKE_SLOT, PUBLISHER_SLOT, PUMP_SLOT, join};
use crate::error::{Class, Error, Result};
use crate::pump::{Chunk, Hold, Mark};
use crate::runtime::{Cores, Stop};
use crate::shadow::{Interrupted, Publisher, Shadow, Unsent};
use crate::source::checks;
use crate::source::stream::Stream;
use crate::wal::frame::Invalid;
use crate::wal::{History, Limits, Lsn, SegmentName, page};

const TICK: Duration = Duration::from_millis(50);
/// While start-up or an exit is being waited for.
const QUICK_TICK: Duration = Duration::from_millis(2);

pub(super) enum Ended {
    Done,
    SourceLost(Error),
    ShadowLost(Error),
    /// The shadow has reconnected, and asks for WAL that this pass is beyond.
    ShadowBehind,
    Limits(Limits),
}

pub(super) struct Pass<'a, 'b> {
    supervisor: &'a mut Supervisor<'b>,
    history: History,
    /// Newer than the checkpoint's, oldest first.
    marks: VecDeque<Mark>,
}

fn source_error(error: Error) -> Result<Ended> {
    if error.class() == Class::Retry { Ok(Ended::SourceLost(error)) } else { Err(error) }
}

impl Pass<'_, '_> {
    pub fn run(supervisor: &mut Supervisor<'_>, shadow: &mut Shadow) -> Result<Ended> {
        let Supervisor { run, observed, origin, walsender, .. } = *supervisor;
        let start = supervisor.checkpoint.mark.clone();
        let (cluster, serves_from) = (origin.cluster, start.serves_from);
        let stream =
            Stream::open(run.source, cluster, &origin.slot, &observed.stream, start.read_from());
        let stream = match stream {
            Ok(stream) => stream,
            Err(error) => return source_error(error),
        };
        let mut pass = Pass { supervisor, history: stream.history.clone(), marks: VecDeque::new() };
        pass.check_history(stream.flush)?;
        walsender.follow(stream.history.clone());

        let (stop, hold, marks) = (&Stop::default(), Hold::default(), &SegQueue::new());
        let limits = pass.supervisor.checkpoint.limits;
        let publisher = Publisher { walsender, hold: hold.clone(), limits, serves_from, stop };
        let (intake, chunks) = Chunk::ring();
        let (chunks, filtered) = chunks.then();
        let cores = Cores::allowed();
        std::thread::scope(|scope| {
            let read = cores.spawn(scope, "intake", INTAKE_SLOT, || stream.run(intake, stop));
            let pumped = cores.spawn(scope, "pump", PUMP_SLOT, || {
                pump_chunks(cluster, start, hold, chunks, observed, |mark| marks.push(mark))
            });
            let published =
                cores.spawn(scope, "publisher", PUBLISHER_SLOT, || publisher.run(filtered));
            let watched = pass.watch(shadow, marks, || published.is_finished());
            stop.request();
            let (read, pumped, published) = (join(read), join(pumped), join(published));
            pumped.map_err(|invalid| pass.damaged(&invalid))?;
            pass.save(marks, true)?;
            match (watched?, published, read) {
                (Some(ended), ..) => Ok(ended),
                (_, Err(Interrupted::Limits(limits)), _) => Ok(Ended::Limits(limits)),
                (_, Err(Interrupted::Unsent(Unsent::Behind(lsn))), _) => pass.behind(lsn),
                (.., Err(error)) => source_error(error),
                _ => Ok(Ended::Done),
            }
        })
    }

    /// Saves checkpoints until the pass must end. `None`: a stage ended, and has the reason.
    fn watch(
        &mut self,
        shadow: &mut Shadow,
        marks: &SegQueue<Mark>,
        stage_ended: impl Fn() -> bool,
    ) -> Result<Option<Ended>> {
        while !stage_ended() {
            if let Some(error) = shadow.exited() {
                return Ok(Some(Ended::ShadowLost(error)));
            }
            self.save(marks, false)?;
            if let Err(error) = self.finish_start_up(shadow) {
                return source_error(error).map(Some);
            }
            let Supervisor { run, started, until, .. } = *self.supervisor;
            if run.stop.requested() || self.has_arrived() {
                return Ok(Some(Ended::Done));
            }
            std::thread::sleep(if started && until.is_none() { TICK } else { QUICK_TICK });
        }
        Ok(None)
    }

    fn finish_start_up(&mut self, shadow: &Shadow) -> Result<()> {
        let supervisor = &mut *self.supervisor;
        let applied = supervisor.walsender.applied();
        if supervisor.started || applied < supervisor.checkpoint.whole_from || !shadow.is_open() {
            return Ok(());
        }
        if supervisor.until == Some(Until::Current) {
            supervisor.until = Some(Until::Lsn(checks::flush_position(supervisor.run.source)?));
        }
        supervisor.started = true;
        eprintln!("walpump: streaming; the shadow is open at {applied}");
        Ok(())
    }

    fn has_arrived(&self) -> bool {
        let Supervisor { started, until, origin, walsender, .. } = *self.supervisor;
        let Some(Until::Lsn(until)) = until else { return false };
        // The insert position is past the page header when the last record ends with its page.
        let page = page::floor(until);
        let until = if until <= page + origin.cluster.header_bytes(page) { page } else { until };
        started && walsender.applied() >= until
    }

    /// Moves the checkpoint to the newest mark that nothing needs WAL from before.
    fn save(&mut self, marks: &SegQueue<Mark>, is_last: bool) -> Result<()> {
        self.marks.extend(std::iter::from_fn(|| marks.pop()));
        let Supervisor { state, observed, walsender, ref mut checkpoint, .. } = *self.supervisor;
        let (applied, furthest) = (walsender.applied(), walsender.furthest());
        let usable = self.marks.partition_point(|mark| mark.serves_from <= applied);
        if usable == 0 && !(is_last && furthest > checkpoint.reached.1) {
            return Ok(());
        }
        if let Some(mark) = self.marks.drain(..usable).next_back() {
            checkpoint.mark = mark;
        }
        if furthest > checkpoint.reached.1 {
            checkpoint.reached = (self.history.timeline_at(Lsn(furthest.0 - 1)), furthest);
        }
        state.save_checkpoint(checkpoint)?;
        observed.stream.released.advance(checkpoint.mark.read_from());
        Ok(())
    }

    fn check_history(&self, flush: Lsn) -> Result<()> {
        let (timeline, reached) = self.supervisor.checkpoint.reached;
        let newest = self.history.newest;
        let fault = match self.history.end_of(timeline) {
            None => format!("the source's timeline {newest} does not descend from it"),
            Some(end) if end < reached => {
                format!("the source's timeline {newest} left it at {end}")
            }
            Some(_) if flush < reached => format!("the source's WAL ends at {flush}"),
            Some(_) => return Ok(()),
        };
        Err(Error::permanent(format!(
            "the source has diverged: walpump has followed timeline {timeline} to {reached}, but \
             {fault}. The sink may hold changes that this server never had. Point --source at a \
             server that has them, or run `walpump remove` and start afresh, which loads every \
             table again"
        )))
    }

    fn behind(&self, wanted: Lsn) -> Result<Ended> {
        let serves_from = self.supervisor.checkpoint.mark.serves_from;
        if wanted >= serves_from {
            return Ok(Ended::ShadowBehind);
        }
        Err(Error::permanent(format!(
            "the shadow asks for WAL from {wanted}, but had replayed past {serves_from}: it has \
             lost files. Run `walpump remove` and start afresh"
        )))
    }

    fn damaged(&self, Invalid { record, at, reason, .. }: &Invalid) -> Error {
        let size = self.supervisor.origin.cluster.segment_size;
        let segment = SegmentName::holding(*at, self.history.timeline_at(*at), size);
        Error::permanent(format!(
            "damaged WAL at {record} in the source's segment {segment}: {reason}. Restore that \
             segment from an archive or a replica, or run `walpump remove` and start afresh"
        ))
    }
}
