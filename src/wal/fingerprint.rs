//! What tells one history of WAL from another that has the same positions and timeline.

use serde::{Deserialize, Serialize};

use super::frame::Span;
use super::{Kind, Lsn};

/// One record of the source, by its place and the CRC that it was written with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Landmark {
    pub start: Lsn,
    pub end: Lsn,
    pub crc: u32,
}

impl Landmark {
    #[inline(always)]
    pub fn new(Span { start, end }: Span, crc: u32) -> Self {
        Self { start, end, crc }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    /// The last record that holds the time of day, so that no other history has its CRC.
    pub dated: Option<Landmark>,
    pub last: Option<Landmark>,
}

impl Fingerprint {
    #[inline(always)]
    pub fn is_dated(kind: Kind) -> bool {
        use Kind as K;
        matches!(
            kind,
            K::COMMIT | K::COMMIT_PREPARED | K::ONLINE_CHECKPOINT | K::SHUTDOWN_CHECKPOINT
        )
    }

    /// The later of each landmark.
    pub fn merge(self, other: Self) -> Self {
        let later = |one, another| {
            std::cmp::max_by_key(one, another, |it: &Option<Landmark>| it.map(|it| it.start))
        };
        Self { dated: later(self.dated, other.dated), last: later(self.last, other.last) }
    }

    pub fn landmarks(self) -> impl Iterator<Item = Landmark> {
        self.dated.into_iter().chain(self.last.filter(|&last| Some(last) != self.dated))
    }
}
