//! Moves the checkpoint on, as far as the sink, open transactions and the shadow all allow.

use std::collections::VecDeque;
use std::time::Duration;

use super::Observed;
use super::decoding::Delivery;
use super::state::{Checkpoint, StateDir};
use crate::catalog::DescriptorLog;
use crate::error::Result;
use crate::pump::Mark;
use crate::shadow::Walsender;
use crate::sink::Barrier;
use crate::wal::{History, Limits, Lsn};

pub struct Checkpointer<'a> {
    state: &'a StateDir,
    log: &'a DescriptorLog,
    walsender: &'a Walsender,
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
        walsender: &'a Walsender,
        observed: &'a Observed,
        saved: Checkpoint,
    ) -> Self {
        let (marks, deliveries, needs_from, has_arrived) = Default::default();
        Self { state, log, walsender, observed, saved, marks, deliveries, needs_from, has_arrived }
    }

    /// Records where the sink starts, before anything is written to it.
    pub fn save_sink(&mut self, mut barrier: Barrier) -> Result<()> {
        if self.saved.sink.as_ref() == Some(&barrier.state) {
            return Ok(());
        }
        while !(barrier.is_durable)()? {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.saved.sink = Some(barrier.state);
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

    /// Saves a checkpoint if there is news. `is_last`: also if the shadow's position is all of it.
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
        let (mut next, mut answered) = (self.saved.clone(), Vec::new());
        while let Some(delivery) = self.deliveries.front_mut()
            && (delivery.barrier.is_durable)()?
            && let Some(delivery) = self.deliveries.pop_front()
        {
            (next.resume, next.sink) = (delivery.resume, Some(delivery.barrier.state));
            answered = delivery.answered;
            (self.needs_from, self.has_arrived) = (delivery.needs_from, delivery.has_arrived);
        }
        let (applied, furthest) = (self.walsender.applied(), self.walsender.furthest());
        // The shadow and the decoder can each be ahead of the log, over a segment switch's padding.
        let latest = self.needs_from.min(self.log.head().covered());
        let is_usable = |mark: &Mark| mark.serves_from <= applied && mark.position() <= latest;
        if let Some(mark) = self.marks.drain(..self.marks.partition_point(is_usable)).next_back() {
            next.mark = mark;
        }
        if next == self.saved && !is_last && answered.is_empty() {
            return Ok(());
        }
        if furthest > next.reached.1 {
            next.reached = (history.timeline_at(Lsn(furthest.0 - 1)), furthest);
        }
        self.log.sync()?;
        self.state.save_checkpoint(&next)?;
        self.saved = next;
        // One that is already gone was answered by an earlier checkpoint too.
        answered.iter().for_each(|request| _ = std::fs::remove_file(request));
        self.observed.stream.released.advance(self.saved.mark.read_from());
        self.log.compact(self.saved.mark.position())
    }
}
