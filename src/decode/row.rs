//! A row change, still in the form that it arrived in.

use std::ops::Range;

use foldhash::HashMap;

use crate::wal::{Lsn, Oid, Xid};

/// Where a streamed change stands in WAL. A row from an initial load has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// The top-level transaction.
    pub xid: Xid,
    pub lsn: Lsn,
    /// The start of the commit record.
    pub commit_lsn: Lsn,
    /// Microseconds since 2000-01-01 UTC.
    pub commit_time: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Insert,
    Load,
    Update,
    Delete,
}

/// A tuple is as WAL logs it: `t_infomask2`, `t_infomask` and `t_hoff`, then the tuple's bytes
/// from offset 23 on.
#[derive(Clone, Copy, Debug)]
pub enum NewRow<'a> {
    None,
    Tuple(&'a [u8]),
}

#[derive(Clone, Copy, Debug)]
pub enum OldRow<'a> {
    None,
    /// A tuple in which every column outside the key is null.
    Key(&'a [u8]),
    Full(&'a [u8]),
}

#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    pub op: Op,
    pub stamp: Option<Stamp>,
    pub new: NewRow<'a>,
    pub old: OldRow<'a>,
    pub toast: &'a Toast,
}

/// The out-of-line values that were logged just before a row, with their chunks joined.
#[derive(Clone, Debug, Default)]
pub struct Toast {
    bytes: Vec<u8>,
    values: HashMap<Oid, Range<usize>>,
}

impl Toast {
    /// A value as it was stored, so perhaps compressed.
    pub fn get(&self, id: Oid) -> Option<&[u8]> {
        self.values.get(&id).map(|range| &self.bytes[range.clone()])
    }
}
