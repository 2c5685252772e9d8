//! Candidate boundaries: places in WAL where a descriptor or an origin's name may have changed.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::stored::since;
use crate::wal::{Lsn, Oid, Xid};

/// The catalog objects that a transaction may have changed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Changes {
    pub relations: BTreeSet<Oid>,
    pub types: BTreeSet<Oid>,
    pub schemas: BTreeSet<Oid>,
    pub labels: BTreeSet<Oid>,
    /// Some of the relations may be new and logged. Temporary tables never set this.
    pub created_file: bool,
    /// Some may have been unlogged for a while, and changed without a trace in WAL.
    pub created_unlogged_file: bool,
    /// Some are indexes that changed without their table being named, and may have become its key.
    #[serde(deserialize_with = "since::<2, _, _>")]
    pub edited_index: bool,
}

impl Changes {
    pub fn count(&self) -> usize {
        self.relations.len() + self.types.len() + self.schemas.len() + self.labels.len()
    }

    pub fn is_empty(&self) -> bool {
        self.count() == 0
    }

    pub fn merge(&mut self, other: &Self) {
        self.relations.extend(&other.relations);
        self.types.extend(&other.types);
        self.schemas.extend(&other.schemas);
        self.labels.extend(&other.labels);
        self.created_file |= other.created_file;
        self.created_unlogged_file |= other.created_unlogged_file;
        self.edited_index |= other.edited_index;
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BoundaryKind {
    /// A row of `xid` follows catalog changes of its own tree.
    Command {
        xid: Xid,
        /// The members of the tree that wrote to catalogs.
        writers: Vec<Xid>,
        /// The tree has moved a catalog to a file that the shadow will not read before commit.
        rewrote_catalog: bool,
    },
    /// `xid` and its subtransactions abort, after a command boundary of theirs.
    Abort { xid: Xid },
    /// `earlier` is what the tree's command boundaries have already named.
    Commit { earlier: Changes },
    /// The commit that gives the database another default tablespace.
    DatabaseMoved,
    /// Its directories in these tablespaces are removed: by a drop, or after a move.
    DatabaseDropped { tablespaces: Vec<Oid> },
    /// The commit that creates or drops a replication origin. It belongs to no database.
    OriginsChanged,
}

impl BoundaryKind {
    pub fn is_about_database(&self) -> bool {
        matches!(self, Self::DatabaseMoved | Self::DatabaseDropped { .. })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Boundary {
    pub kind: BoundaryKind,
    /// The end of a record: the one before a command boundary's row, or the commit or abort.
    pub at: Lsn,
    pub top: Xid,
    pub database: Oid,
    /// What changed since the tree's last boundary.
    pub changes: Changes,
    /// The tree's first write to a catalog.
    pub first_touch: Lsn,
    /// New files that were filled with page images, not rows, since the last boundary.
    pub copied_files: BTreeSet<Oid>,
}

impl Boundary {
    pub fn of_database(kind: BoundaryKind, database: Oid, at: Lsn) -> Self {
        let (top, changes, first_touch, copied_files) = Default::default();
        Self { kind, at, top, database, changes, first_touch, copied_files }
    }

    /// Its place among boundaries. A command boundary comes after a commit that ends where it is.
    pub fn order(&self) -> Lsn {
        self.at + usize::from(matches!(self.kind, BoundaryKind::Command { .. }))
    }
}
