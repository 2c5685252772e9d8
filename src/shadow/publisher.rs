//! The publisher: writes the shadow's WAL, and tells capture what is in it. It never waits for the
//! shadow.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam::channel::{RecvTimeoutError, Sender};

use super::Replay;
use super::wal::{Compactor, Marker};
use crate::error::Result;
use crate::pump::{Boundary, KeptBatch};
use crate::runtime::{Consumer, Position};
use crate::wal::record::{self, Fields, RecordHeader};
use crate::wal::{Kind, Limits, Lsn};

/// Each announcement costs a sync here and one in the shadow.
const ANNOUNCE_EVERY: Duration = Duration::from_millis(100);

/// What the shadow's WAL holds next. The shadow is sent nothing that capture has not passed.
pub enum Notice {
    /// Boundaries that share one place, and where that is in the shadow's WAL, if it is marked.
    Boundaries(Vec<Arc<Boundary>>, Option<Marker>),
    /// The source restarted with these limits.
    Limits(Limits),
    /// A list of running transactions, from which a closed shadow may open.
    Snapshot,
    /// No other boundary comes before `walked`, and no record ends between that and `received`.
    Progress { walked: Lsn, received: Lsn, marker: Marker },
}

pub struct Publisher<'a> {
    pub compactor: &'a mut Compactor,
    pub replay: &'a Replay,
    pub notices: Sender<Notice>,
    /// Somebody waits for replay to come this far.
    pub awaited: &'a Position,
}

impl Publisher<'_> {
    pub fn run(mut self, batches: Consumer<KeptBatch>) -> Result<()> {
        let mut reached = (Lsn::NONE, Lsn::NONE);
        let (mut announced, mut due) = (reached, Instant::now());
        loop {
            let patience = due.saturating_duration_since(Instant::now());
            let taken = match reached == announced {
                true => batches.take().ok_or(RecvTimeoutError::Disconnected),
                false => batches.take_within(patience),
            };
            let is_last = matches!(taken, Err(RecvTimeoutError::Disconnected));
            if let Ok(mut batch) = taken {
                self.replay.expect(batch.walked);
                self.take(&mut batch)?;
                reached = (batch.walked, batch.received);
                batches.pass(batch);
            }
            let is_awaited = (announced.1 + 1..=reached.1).contains(&self.awaited.get());
            if reached != announced && (is_last || is_awaited || Instant::now() >= due) {
                let (walked, received) = reached;
                let marker = self.compactor.stop_by(walked)?;
                self.notify(Notice::Progress { walked, received, marker });
                self.compactor.trim(self.replay.applied())?;
                (announced, due) = (reached, Instant::now() + ANNOUNCE_EVERY);
            }
            if is_last {
                return Ok(());
            }
        }
    }

    /// Capture reports its own failure, and the WAL is written all the same.
    fn notify(&self, notice: Notice) {
        _ = self.notices.send(notice);
    }

    fn take(&mut self, batch: &mut KeptBatch) -> Result<()> {
        self.compactor.fingerprint = self.compactor.fingerprint.merge(batch.fingerprint);
        if let Some(files) = batch.empty_files.take() {
            self.compactor.set_empty_files(files);
        }
        let mut places = batch.boundaries.chunk_by(|a, b| a.order() == b.order()).peekable();
        for (span, bytes) in batch.records() {
            while let Some(place) = places.next_if(|place| place[0].at <= span.start) {
                self.boundaries(place)?;
            }
            self.announce_record(bytes);
            self.compactor.record(span, bytes)?;
        }
        places.try_for_each(|place| self.boundaries(place))?;
        self.compactor.advance(batch.walked);
        self.compactor.write()
    }

    fn boundaries(&mut self, place: &[Arc<Boundary>]) -> Result<()> {
        let marker = self.compactor.stop_at(place[0].at)?;
        self.notify(Notice::Boundaries(place.to_vec(), marker));
        Ok(())
    }

    #[inline]
    fn announce_record(&self, bytes: &[u8]) {
        match RecordHeader::read(bytes).map(|header| header.kind()) {
            Ok(Kind::RUNNING_XACTS | Kind::SHUTDOWN_CHECKPOINT) => self.notify(Notice::Snapshot),
            Ok(Kind::PARAMETER_CHANGE) => {
                let limits = record::parse(bytes).and_then(|it| Fields(it.main).take());
                limits.into_iter().for_each(|limits| self.notify(Notice::Limits(limits)));
            }
            _ => {}
        }
    }
}
