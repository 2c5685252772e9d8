//! The shadow's own WAL: the kept records, closed up. walpump is the primary of this WAL.
//!
//! Markers in it say how far the source's WAL has been taken. The shadow is sent only what is on
//! disk and ends with a marker, so after a crash the writer goes on from the last one.
//!
//! A base backup's pages carry the source's positions. So until the shadow is consistent, records
//! keep those positions, with NOOPs between them and no marker records.

mod compactor;
mod fold;
mod gist;
mod marker;
mod resume;
mod segments;

use std::sync::{Mutex, MutexGuard};

pub use compactor::Compactor;
pub use fold::MOST_FOLDED_XIDS;
pub use marker::Marker;
pub use resume::Origin;
pub use segments::{DIR, Segments};

use crate::wal::Lsn;
use marker::Markers;

/// What the writer shares with those who send the WAL, wait for it or report on it.
pub struct ShadowWal {
    pub segments: Segments,
    markers: Mutex<Markers>,
    /// The shadow is consistent from here on. Before it, its positions are the source's.
    pub closed_up_from: Lsn,
    /// Where the shadow's own copy ended, if this WAL has just been begun from that.
    pub adopted_at: Option<Marker>,
}

impl ShadowWal {
    fn markers(&self) -> MutexGuard<'_, Markers> {
        self.markers.lock().expect("no holder panics")
    }

    /// How far the source's WAL has been taken by a shadow that has replayed up to `own`.
    pub fn source_position(&self, own: Lsn) -> Lsn {
        let unmarked = if own < self.closed_up_from { own } else { Lsn::NONE };
        self.markers().last_where(|it| it.own <= own).map_or(unmarked, |it| it.source)
    }

    /// Once the segments are synced, a restart needs no WAL of the source from before this.
    pub fn resumes_from(&self) -> Lsn {
        self.markers().last_stop
    }
}
