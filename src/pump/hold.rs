//! The hold's side of the pump: passes on the places where publication may have to stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crossbeam::queue::SegQueue;

use super::{Boundary, Record, RecordSink};
use crate::wal::Kind;

/// Shared by the pump and the publisher.
#[derive(Clone, Default)]
pub struct Hold(Arc<Shared>);

#[derive(Default)]
struct Shared {
    /// A boundary is queued before its chunk is, so the publisher cannot pass one unseen.
    boundaries: SegQueue<Arc<Boundary>>,
    database_pending: AtomicBool,
}

impl Hold {
    /// Says whether a followed database is named but not yet created.
    pub fn set_database_pending(&self, pending: bool) {
        self.0.database_pending.store(pending, Ordering::Relaxed);
    }

    pub fn next_boundary(&self) -> Option<Arc<Boundary>> {
        self.0.boundaries.pop()
    }
}

impl RecordSink for Hold {
    #[inline(always)]
    fn wants(&self, _kind: Kind) -> bool {
        false
    }

    fn header_only(&self) -> bool {
        !self.0.database_pending.load(Ordering::Relaxed)
    }

    fn record(&mut self, _record: &Record<'_>) {}

    fn boundary(&mut self, boundary: &Arc<Boundary>) {
        self.0.boundaries.push(Arc::clone(boundary));
    }
}
