//! Which timeline each segment is read from.

use std::collections::BTreeMap;

use super::file::WalFile;
use crate::error::{Error, Result};
use crate::wal::{History, Lsn, SegmentName, SegmentSize, Timeline};

/// Room for thousands of promotions.
const MAX_HISTORY_BYTES: usize = 1 << 20;

/// The newest timeline and its ancestors, newest first, each with the position where it begins.
#[derive(Debug)]
pub struct Ancestry {
    timelines: Vec<(Timeline, Lsn)>,
    size: SegmentSize,
}

impl Ancestry {
    /// `first_segments` has the start of each timeline's first file, and must not be empty.
    pub fn trace(
        first_segments: &BTreeMap<Timeline, Lsn>,
        histories: &BTreeMap<Timeline, WalFile>,
        size: SegmentSize,
    ) -> Result<Self> {
        let mut timelines = Vec::new();
        for (&newest, &first_segment) in first_segments.iter().rev() {
            let parents = histories.get(&newest).map(|file| read_history(file, newest));
            let parents = parents.transpose()?.unwrap_or_default();
            if parents.is_empty() {
                // Without a history, the best guess at the parent is the next older timeline.
                timelines.push((newest, first_segment));
                continue;
            }
            let mut child = newest;
            for (parent, switch) in parents.into_iter().rev() {
                timelines.push((child, switch));
                child = parent;
            }
            timelines.push((child, Lsn::NONE));
            break;
        }
        Ok(Self { timelines, size })
    }

    /// A timeline's first segment starts with a copy of its parent's bytes up to the switch.
    pub fn segment_holding(&self, lsn: Lsn) -> SegmentName {
        let begun = self.timelines.iter().find(|&&(_, begins)| self.size.floor(begins) <= lsn);
        let (timeline, _) = begun.unwrap_or(&self.timelines[self.timelines.len() - 1]);
        SegmentName::holding(lsn, *timeline, self.size)
    }
}

/// The ancestors of `timeline`, oldest first, each with the position where the next one left it.
fn read_history(file: &WalFile, timeline: Timeline) -> Result<Vec<(Timeline, Lsn)>> {
    let bytes = file.prefix(MAX_HISTORY_BYTES)?;
    History::parse(timeline, &bytes).map(|history| history.parents).map_err(|number| {
        Error::permanent(format!(
            "line {number} of {} is not the next parent timeline and its switch LSN. \
             Replace the file with a good copy",
            file.path.display()
        ))
    })
}
