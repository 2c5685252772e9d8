//! A row change or a message, still in the form that it arrived in.

use serde::{Deserialize, Serialize};

use super::{Origin, Toast};
use crate::catalog::Database;
pub use crate::wal::heap::OldRow;
use crate::wal::{Ctid, Lsn, Oid, Xid};

/// Where a streamed change stands in WAL. A row from an initial load has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    /// The top-level transaction.
    pub xid: Xid,
    pub origin: Origin,
    pub lsn: Lsn,
    /// The start of the commit record.
    pub commit_lsn: Lsn,
    /// Microseconds since 2000-01-01 UTC.
    pub commit_time: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Op {
    Insert,
    Load,
    Update,
    Delete,
}

/// A tuple is as WAL logs it: `t_infomask2`, `t_infomask` and `t_hoff`, then the tuple's bytes
/// from offset 23 on.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum NewRow<'a> {
    None,
    Tuple(&'a [u8]),
    /// A line of COPY's text format in UTF-8, without its newline: the table's `columns`, in order.
    Text(&'a [u8]),
}

/// A change's tuple ids. An id is a `ctid` and a file's number, since a `ctid` means another row
/// once VACUUM FULL has given the table another file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tids {
    pub file: Oid,
    /// None in a delete, and in a load that did not read it.
    pub new: Ctid,
    /// Of the row that an update or a delete changes. A replica gets none if it may have that row
    /// under another id.
    pub old: Ctid,
}

#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    pub op: Op,
    pub stamp: Option<Stamp>,
    pub new: NewRow<'a>,
    pub old: OldRow<'a>,
    pub tids: Tids,
    pub toast: &'a Toast,
}

/// What `pg_logical_emit_message` wrote.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    pub database: &'a Database,
    pub place: MessagePlace,
    /// Text in the database's encoding.
    pub prefix: &'a [u8],
    pub content: &'a [u8],
}

/// Either position is the end of the record, which is what `pg_logical_emit_message` returns.
#[derive(Clone, Copy, Debug)]
pub enum MessagePlace {
    InTransaction(Stamp),
    Alone { lsn: Lsn, origin: Origin },
}
