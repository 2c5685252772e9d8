//! The entries of the descriptor log. These types are its format.

use serde::{Deserialize, Serialize};

use super::{Change, Database, OriginReading};
use crate::wal::{Lsn, Oid, Xid};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// The boundary's place in the order of boundaries: see `Boundary::order`.
    pub at: Lsn,
    pub database: Oid,
    pub event: Event,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    /// Every boundary up to here has been decided.
    Covered,
    /// The first capture of a database, or what compaction left of its history.
    Attach {
        database: Database,
        /// Transactions before this one may have been open, and are not seen whole.
        horizon: Xid,
        objects: Vec<Change>,
    },
    /// Those transactions have ended. Commits after `from` are emitted.
    Start {
        from: Lsn,
    },
    /// A timeline entry: what rows of `top`'s tree are written under from here on.
    Command {
        top: Xid,
        /// The row after the boundary belongs to this member of the tree.
        xid: Xid,
        own: Vec<Change>,
        /// Committed objects that the entry refers to, and that the log lacked.
        discovered: Vec<Change>,
    },
    /// The timeline has no answer from here on, so the fence decides.
    Fenced {
        top: Xid,
        xid: Xid,
        cause: String,
    },
    /// Takes back the timeline entries of `xid` and its subtransactions.
    Abort {
        top: Xid,
        xid: Xid,
    },
    /// The timeline of `top` takes effect, and then `changes`. With no `top`, ends a blind span.
    Commit {
        top: Xid,
        first_touch: Lsn,
        changes: Vec<Change>,
    },
    /// A commit could not be captured.
    Blind {
        top: Xid,
        blindness: Blindness,
    },
    /// The database has another default tablespace.
    Moved(Database),
    Dropped,
    /// The database is no longer followed.
    Detached,
    /// The transactions that had rows before a segment began, and had not ended. It belongs to no
    /// database, and only a drain that starts at that segment reads it.
    OpenAtSegment {
        start: Lsn,
        xids: Vec<Xid>,
    },
    /// The cluster's replication origins. It belongs to no database either.
    Origins(OriginReading),
}

/// What is unknown from an uncaptured commit until the next capture of everything.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blindness {
    pub cause: String,
    /// The relations that changed, or `None` if it may be any.
    pub relations: Option<Vec<Oid>>,
}
