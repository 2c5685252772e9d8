//! Whether a sink has a table's rows under the tuple ids that WAL will name them by.
//!
//! Ids count as stale unless something has shown them to be right. So no change of a table's file,
//! seen or unseen, can make an update find another row.

use std::hash::{BuildHasher, RandomState};

use serde::{Deserialize, Serialize};

use crate::wal::Oid;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum SinkTids {
    /// Some rows have no id, or an id in a file that the table has left.
    #[default]
    Stale,
    /// Some rows have none, as their load was not allowed to read `ctid`.
    Unreadable,
    /// Every row has the `ctid` that it has in `file`. The ids name that file as `alias`, which is the
    /// number that it had before any SET TABLESPACE.
    Exact { file: Oid, alias: Oid },
    /// Stale, and of another cluster, whose files may have had the numbers that this one's have. So
    /// the number in a new id has these bits flipped, and cannot be an older row's.
    Foreign { mask: u32 },
}

impl SinkTids {
    pub fn exact(file: Oid) -> Self {
        Self::Exact { file, alias: file }
    }

    pub fn foreign() -> Self {
        Self::Foreign { mask: RandomState::new().hash_one(()) as u32 | 1 << 31 }
    }

    /// The number that ids in this file are to have, if the sink's ids do not hold for it.
    pub fn stale_alias_of(self, file: Oid) -> Oid {
        if let Self::Foreign { mask } = self { Oid(file.0 ^ mask) } else { file }
    }

    /// The number that ids in this file are to have, if the sink's ids hold for it.
    #[inline]
    pub fn alias_of(self, wanted: Oid) -> Option<Oid> {
        match self {
            Self::Exact { file, alias } if file == wanted => Some(alias),
            _ => None,
        }
    }
}
