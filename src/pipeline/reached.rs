//! How far WAL has been handed on, noted beforehand, so that a source that lacks it is refused.
//!
//! The checkpoint trails the sink and the shadow by up to a second. This note never does, unless
//! the machine loses power: it is not synced.
//!
//! A restored copy of the source keeps its timeline, so only the records themselves give it away.
//! The shadow has them.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};

use serde::{Deserialize, Serialize};

use super::state::{Checkpoint, StateDir};
use crate::error::{Context, Error, Result};
use crate::pump::Mark;
use crate::shadow::DATA_DIR;
use crate::source::segments::WalDir;
use crate::source::stream::Stream;
use crate::stored::{self, Format};
use crate::wal::page::Cluster;
use crate::wal::{History, Lsn, Timeline};

pub(super) const REACHED: Format = Format { name: "reached", version: 1 };
/// A running shadow may recycle a segment while it is being read.
const READ_ATTEMPTS: usize = 3;

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Place {
    timeline: Timeline,
    /// Two standbys that are both promoted take the same number, but seldom at the same position.
    forked_at: Option<Lsn>,
    lsn: Lsn,
}

pub struct Reached {
    file: File,
    place: Mutex<Place>,
    shadow_wal: PathBuf,
}

impl Reached {
    pub fn open(state: &StateDir, checkpoint: &Checkpoint) -> Result<Self> {
        let path = state.path.join(REACHED.name);
        let (timeline, lsn) = checkpoint.reached;
        // A loss of power may have left it torn, or older than the checkpoint.
        let noted = REACHED.load(&path).ok().flatten().filter(|noted: &Place| noted.lsn >= lsn);
        let place = Mutex::new(noted.unwrap_or(Place { timeline, forked_at: None, lsn }));
        let file = File::options().write(true).create(true).truncate(false).open(&path);
        let file = file.context(|| format!("cannot open {}", path.display()))?;
        Ok(Self { file, place, shadow_wal: state.path.join(DATA_DIR).join("pg_wal") })
    }

    fn place(&self) -> MutexGuard<'_, Place> {
        self.place.lock().expect("no holder panics")
    }

    /// `lsn` is the end of a record.
    pub fn note(&self, history: &History, lsn: Lsn) {
        let mut place = self.place();
        if lsn > place.lsn {
            let timeline = history.timeline_at(Lsn(lsn.0 - 1));
            *place = Place { timeline, forked_at: fork_of(history, timeline), lsn };
            let mut bytes = REACHED.header();
            stored::append_frame(&mut bytes, &*place);
            // A disk that refuses this refuses the next checkpoint too, which ends the run.
            _ = self.file.write_all_at(&bytes, 0);
        }
    }

    /// Fails unless the source has all that was handed on.
    pub fn check(&self, stream: &mut Stream<'_>, cluster: Cluster, start: &Mark) -> Result<()> {
        let place = *self.place();
        place.check(&stream.history, stream.flush)?;
        let read = |_| WalDir::open(&self.shadow_wal)?.landmarks(place.lsn, start.cursor);
        // A new shadow has no WAL yet, and one whose WAL is damaged says so itself.
        for landmark in (0..READ_ATTEMPTS).map(read).find_map(Result::ok).unwrap_or_default() {
            let (at, flush) = (landmark.at, stream.flush);
            if landmark.end > flush {
                return Err(place.diverged(&format!("the source's WAL ends at {flush}")));
            } else if stream.header_at(cluster, at)?.is_some_and(|raw| !landmark.fits(&raw)) {
                let fault = format!("the source has other WAL at {at}, as a restored copy would");
                return Err(place.diverged(&fault));
            }
        }
        Ok(())
    }
}

/// Fails unless `history` has `timeline` up to `lsn`.
pub fn check_on(history: &History, (timeline, lsn): (Timeline, Lsn)) -> Result<()> {
    Place { timeline, forked_at: None, lsn }.check(history, Lsn::MAX)
}

impl Place {
    fn check(self, history: &History, flush: Lsn) -> Result<()> {
        let (Self { timeline, forked_at, lsn }, newest) = (self, history.newest);
        let fault = match history.end_of(timeline) {
            None => format!("the source's timeline {newest} does not descend from it"),
            Some(_) if forked_at.is_some() && forked_at != fork_of(history, timeline) => {
                "the source has another timeline of that number".into()
            }
            Some(end) if end < lsn => format!("the source's timeline {newest} left it at {end}"),
            Some(_) if flush < lsn => format!("the source's WAL ends at {flush}"),
            Some(_) => return Ok(()),
        };
        Err(self.diverged(&fault))
    }

    fn diverged(self, fault: &str) -> Error {
        let Self { timeline, lsn, .. } = self;
        Error::permanent(format!(
            "the source has diverged: walpump has followed timeline {timeline} to {lsn}, but \
             {fault}. The sink may hold changes that this server never had. Point --source at a \
             server that has them, or run `walpump remove` and start afresh, which loads every \
             table again"
        ))
    }
}

fn fork_of(history: &History, timeline: Timeline) -> Option<Lsn> {
    history.parents.iter().rfind(|&&(parent, _)| parent < timeline).map(|&(_, end)| end)
}
