//! Markers: NOOP records that tie a position in the shadow's WAL to one in the source's.

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use crate::wal::record::{self, Fields};
use crate::wal::{Fingerprint, Kind, Lsn, Xid};

/// The format's name and version. The source's position follows, and in a stop its fingerprint.
const MAGIC: &[u8] = b"walpump marker 1";

/// Every kept record that starts before `source` ends by `own`, and no other does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marker {
    pub source: Lsn,
    pub own: Lsn,
}

/// A marker with a fingerprint is a stop: replay may be parked there, and the writer can resume.
pub(super) fn record(source: Lsn, stop: Option<&Fingerprint>) -> Vec<u8> {
    let stop = postcard::to_stdvec(&stop).expect("a fingerprint is plain data");
    record::build(Kind::NOOP, Xid::NONE, &[MAGIC, source.as_bytes(), &stop])
}

/// Reads the main data of a NOOP.
pub(super) fn parse(main: &[u8]) -> Option<(Lsn, Option<Fingerprint>)> {
    let mut fields = Fields(main.strip_prefix(MAGIC)?);
    Some((fields.take().ok()?, postcard::from_bytes(fields.0).ok()?))
}

/// The markers since the last checkpoint, and those that the shadow has yet to pass.
#[derive(Default)]
pub(super) struct Markers {
    /// Both positions rise.
    all: VecDeque<Marker>,
    /// The source's position at the last stop.
    pub last_stop: Lsn,
}

impl Markers {
    pub fn push(&mut self, marker: Marker) {
        self.all.push_back(marker);
    }

    /// `is_before` must hold for all markers up to some point, and for none after it.
    pub fn last_where(&self, is_before: impl Fn(&Marker) -> bool) -> Option<Marker> {
        self.all.get(self.all.partition_point(is_before).checked_sub(1)?).copied()
    }

    pub fn at(&self, source: Lsn) -> Option<Marker> {
        self.last_where(|it| it.source <= source).filter(|it| it.source == source)
    }

    /// The first at or after `source`, if the markers reach back that far.
    pub fn first_from(&self, source: Lsn) -> Option<Marker> {
        self.all.front().filter(|first| first.source <= source)?;
        self.all.get(self.all.partition_point(|it| it.source < source)).copied()
    }

    /// Keeps the last one at or before `own`, and all later ones.
    pub fn forget_before(&mut self, own: Lsn) {
        self.all.drain(..self.all.partition_point(|it| it.own <= own).saturating_sub(1));
    }

    pub fn forget_after(&mut self, own: Lsn) {
        self.all.truncate(self.all.partition_point(|it| it.own <= own));
    }
}
