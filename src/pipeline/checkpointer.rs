//! Moves the checkpoint on, as far as the sink, open transactions, the descriptor log and the
//! shadow's WAL all allow.

use std::collections::VecDeque;
use std::time::Duration;

use super::Observed;
use super::decoding::Delivery;
use super::reached::Reached;
use super::state::{Checkpoint, StateDir};
use crate::catalog::DescriptorLog;
use crate::deliver::Barrier;
use crate::error::Result;
use crate::pump::Mark;
use crate::shadow::wal::ShadowWal;
use crate::wal::{Fingerprint, History, Limits, Lsn};

pub struct Checkpointer<'a> {
    state: &'a StateDir,
    log: &'a DescriptorLog,
    wal: &'a ShadowWal,
    reached: &'a Reached,
    observed: &'a Observed,
    pub saved: Checkpoint,
    /// Newer than the saved one, oldest first.
    marks: VecDeque<Mark>,
    /// Not durable yet, oldest first.
    deliveries: VecDeque<Delivery>,
    needs_from: Lsn,
    /// All up to `--until-lsn` is durable in the sink.
    pub has_arrived: bool,
}

impl<'a> Checkpointer<'a> {
    pub fn new(
        state: &'a StateDir,
        log: &'a DescriptorLog,
        wal: &'a ShadowWal,
        reached: &'a Reached,
        observed: &'a Observed,
        saved: Checkpoint,
    ) -> Self {
        let (marks, deliveries, needs_from, has_arrived) = Default::default();
        Self {
            state,
            log,
            wal,
            reached,
            observed,
            saved,
            marks,
            deliveries,
            needs_from,
            has_arrived,
        }
    }

    /// Records where the sink starts, before anything is written to it.
    pub fn save_sink(&mut self, mut barrier: Barrier) -> Result<()> {
        let state = loop {
            match barrier()? {
                Some(state) if self.saved.sink.as_ref() == Some(&state) => return Ok(()),
                Some(state) => break state,
                None => std::thread::sleep(Duration::from_millis(1)),
            }
        };
        self.saved.sink = Some(state);
        self.state.save_checkpoint(&self.saved)
    }

    pub fn raise_limits(&mut self, limits: Limits) -> Result<Limits> {
        self.saved.limits = self.saved.limits.max(limits);
        self.state.save_checkpoint(&self.saved).map(|()| self.saved.limits)
    }

    /// Where a new pass starts. It makes its own marks.
    pub fn rewind(&mut self) -> Mark {
        self.marks.clear();
        self.saved.mark.clone()
    }

    /// Saves a checkpoint if there is news. `is_last`: also if the pump's position is all of it.
    pub fn advance(
        &mut self,
        marks: impl Iterator<Item = Mark>,
        delivery: Option<Delivery>,
        history: &History,
        is_last: bool,
    ) -> Result<()> {
        self.marks.extend(marks);
        if let Some(delivery) = delivery {
            // While the sink is stuck, the newest stands for all that came after the oldest.
            self.deliveries.truncate(1);
            self.deliveries.push_back(delivery);
        }
        let (mut next, mut answered, mut durable_at) = (self.saved.clone(), Vec::new(), 0);
        while let Some(delivery) = self.deliveries.front_mut()
            && let Some(state) = (delivery.barrier)()?
            && let Some(delivery) = self.deliveries.pop_front()
        {
            (next.resume, next.sink) = (delivery.resume, Some(state));
            (answered, durable_at) = (delivery.answered, delivery.complete_at);
            (self.needs_from, self.has_arrived) = (delivery.needs_from, delivery.has_arrived);
        }
        let latest = self.needs_from.min(self.log.head().covered()).min(self.wal.resumes_from());
        let is_usable = |mark: &Mark| mark.position() <= latest;
        if let Some(mark) = self.marks.drain(..self.marks.partition_point(is_usable)).next_back() {
            next.mark = mark;
        }
        if next == self.saved && !is_last && answered.is_empty() {
            self.observed.progress().saved(&self.saved, durable_at);
            return Ok(());
        }
        // A load hands on what its snapshot saw, which may lie ahead of the stream.
        let last_load = |it: &Checkpoint| it.resume.roster.loaded_at.values().max().copied();
        if let Some(loaded_at) = last_load(&next).filter(|&it| Some(it) > last_load(&self.saved)) {
            self.reached.note(history, loaded_at, Fingerprint::default());
        }
        let place = *self.reached.place();
        (next.reached, next.fingerprint) = ((place.timeline, place.lsn), place.fingerprint);
        next.xid_ceiling = next.xid_ceiling.later(self.observed.pump().xid_ceiling);
        self.wal.segments.sync()?;
        self.log.sync()?;
        self.state.save_checkpoint(&next)?;
        self.saved = next;
        self.observed.progress().saved(&self.saved, durable_at);
        // One that is already gone was answered by an earlier checkpoint too.
        answered.iter().for_each(|request| _ = std::fs::remove_file(request));
        self.observed.stream.released.advance(self.saved.mark.read_from());
        self.log.compact(self.saved.mark.position())
    }
}
