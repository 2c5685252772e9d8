//! The hold's side of the pump: passes on the places where publication may have to stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crossbeam::queue::SegQueue;

use super::{Boundary, Record, RecordSink};
use crate::wal::record::Fields;
use crate::wal::{Kind, Limits};

pub enum Event {
    Boundary(Arc<Boundary>),
    /// The source restarted with these limits.
    Limits(Limits),
}

/// Shared by the pump and the publisher.
#[derive(Clone, Default)]
pub struct Hold(Arc<Shared>);

#[derive(Default)]
struct Shared {
    /// An event is queued before its chunk is, so the publisher cannot pass one unseen.
    events: SegQueue<Event>,
    database_pending: AtomicBool,
    catalog_changed: AtomicBool,
}

impl Hold {
    /// Says whether a followed database is named but not yet created.
    pub fn set_database_pending(&self, pending: bool) {
        self.0.database_pending.store(pending, Ordering::Relaxed);
    }

    /// Whether a commit has changed a catalog since the last call, as creating a database does.
    pub fn take_catalog_changed(&self) -> bool {
        self.0.catalog_changed.swap(false, Ordering::Relaxed)
    }

    pub fn next_event(&self) -> Option<Event> {
        self.0.events.pop()
    }
}

impl RecordSink for Hold {
    #[inline(always)]
    fn wants(&self, kind: Kind) -> bool {
        kind == Kind::PARAMETER_CHANGE
    }

    fn header_only(&self) -> bool {
        !self.0.database_pending.load(Ordering::Relaxed)
    }

    #[cold]
    fn record(&mut self, record: &Record<'_>) {
        if let Ok(limits) = Fields(record.main).take() {
            self.0.events.push(Event::Limits(limits));
        }
    }

    fn boundary(&mut self, boundary: &Arc<Boundary>) {
        self.0.catalog_changed.store(true, Ordering::Relaxed);
        self.0.events.push(Event::Boundary(Arc::clone(boundary)));
    }
}
