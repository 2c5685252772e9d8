//! Whether a sink has a table's rows under the tuple ids that WAL will name them by.
//!
//! Ids count as stale unless something has shown them to be right. So no change of a table's file,
//! seen or unseen, can make an update find another row.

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
}

impl SinkTids {
    pub fn exact(file: Oid) -> Self {
        Self::Exact { file, alias: file }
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
