//! Moves the checkpoint on, as far as the sinks, the descriptor log and the shadow's WAL allow.

use std::collections::VecDeque;
use std::path::Path;

use super::session::Shared;
use crate::delta::changed_entries;
use crate::error::Result;
use crate::pump::Mark;
use crate::state::Checkpoint;
use crate::stored::Journal;
use crate::subscribe::Durable;
use crate::wal::{Fingerprint, History, Limits};

pub struct Checkpointer<'a> {
    journal: Journal,
    shared: Shared<'a>,
    pub saved: Checkpoint,
    /// The source's, as of the last connection.
    history: History,
    /// The shared pump's that are newer than the saved one, oldest first.
    marks: VecDeque<Mark>,
    is_closing: bool,
}

impl<'a> Checkpointer<'a> {
    pub fn new(state_dir: &Path, shared: Shared<'a>, saved: Checkpoint, history: History) -> Self {
        Self {
            journal: Checkpoint::journal(state_dir),
            shared,
            saved,
            history,
            marks: VecDeque::new(),
            is_closing: false,
        }
    }

    /// Where a new session starts. It makes its own marks.
    pub fn rewind(&mut self, history: History) -> Mark {
        self.marks.clear();
        self.history = history;
        self.saved.mark.clone()
    }

    pub fn note_mark(&mut self, mark: Mark) {
        // One of a session that has ended may come late.
        if mark.position() > self.marks.back().unwrap_or(&self.saved.mark).position() {
            self.marks.push_back(mark);
        }
    }

    pub fn raise_limits(&mut self, limits: Limits) -> Result<Limits> {
        self.save(|next| next.limits = next.limits.max(limits)).map(|()| self.saved.limits)
    }

    pub fn set_sinks(&mut self, names: &[String]) -> Result<()> {
        let mut forgotten = Vec::new();
        self.save(|next| forgotten = next.set_sinks(names))?;
        for name in forgotten {
            tracing::warn!("the sink {name} is no longer given, so its position is forgotten");
        }
        Ok(())
    }

    pub fn save_position(
        &mut self,
        sink: &str,
        Durable { position, complete_at, .. }: Durable,
    ) -> Result<()> {
        // A load hands on what its snapshot saw, which may lie ahead of the stream.
        let saved = &self.saved.subscriptions[sink].resume.roster.loaded_at;
        let loads = changed_entries(saved, &position.resume.roster.loaded_at);
        if let Some(&latest) = loads.filter_map(|(_, at)| at).max() {
            self.shared.reached.note(&self.history, latest, Fingerprint::default());
        }
        self.save(|next| _ = next.subscriptions.insert(sink.into(), position))?;
        let progress = self.shared.wiring.observed.sink(sink);
        let mut positions = progress.positions();
        positions.durable_at = positions.durable_at.max(complete_at);
        Ok(())
    }

    /// Saves a checkpoint if the shadow or the descriptor log has let go of WAL.
    pub fn advance(&mut self) -> Result<()> {
        match self.usable_marks(&self.saved) {
            0 => Ok(()),
            _ => self.save(|_| {}),
        }
    }

    /// Saves one in any case, in one piece, with all that is known of the WAL that was handed on.
    pub fn close(&mut self) -> Result<()> {
        let (place, ceiling) =
            (*self.shared.reached.place(), self.shared.wiring.observed.pump().xid_ceiling);
        self.journal.start_over();
        self.is_closing = true;
        self.save(|next| {
            (next.reached, next.xid_ceiling) =
                ((place.timeline, place.lsn), next.xid_ceiling.later(ceiling))
        })
    }

    fn usable_marks(&self, checkpoint: &Checkpoint) -> usize {
        let covered = self.shared.setup.log.head().covered();
        checkpoint.usable_marks(&self.marks, covered.min(self.shared.wal.resumes_from()))
    }

    /// Writes nothing if neither `change` nor a new mark makes a difference, unless the run is ending.
    fn save(&mut self, change: impl FnOnce(&mut Checkpoint)) -> Result<()> {
        let (Shared { setup, wal, reached, wiring, .. }, mut next) =
            (self.shared, self.saved.clone());
        change(&mut next);
        if let Some(mark) = self.marks.drain(..self.usable_marks(&next)).next_back() {
            next.mark = mark;
        }
        let (observed, is_news) = (&wiring.observed, next != self.saved);
        if is_news || self.is_closing {
            let place = *reached.place();
            (next.reached, next.fingerprint) = ((place.timeline, place.lsn), place.fingerprint);
            next.xid_ceiling = next.xid_ceiling.later(observed.pump().xid_ceiling);
            wal.segments.sync()?;
            setup.log.sync()?;
            self.journal.save(&self.saved, &next)?;
            self.saved = next;
        }
        for (name, position) in &self.saved.subscriptions {
            let (progress, durable) = (observed.sink(name), position.resume.delivered);
            let mut positions = progress.positions();
            (positions.durable, positions.delivered) = (durable, positions.delivered.max(durable));
        }
        let oldest = self.saved.oldest_mark();
        observed.progress().checkpoint = oldest.read_from();
        if is_news {
            observed.stream.released.advance(oldest.read_from());
            setup.log.compact(oldest.position())?;
        }
        Ok(())
    }
}
