//! Positions in WAL, and the segment files that hold them.

use std::fmt;
use std::ops::{Add, AddAssign, Sub};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Timeline;

/// A byte position in WAL.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[derive(Serialize, Deserialize, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub struct Lsn(pub u64);

impl Lsn {
    pub const NONE: Self = Self(0);
    pub const MAX: Self = Self(u64::MAX);
}

impl Add<usize> for Lsn {
    type Output = Self;

    fn add(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }
}

impl AddAssign<usize> for Lsn {
    fn add_assign(&mut self, bytes: usize) {
        *self = *self + bytes;
    }
}

/// The bytes from `earlier` to here, or zero if it is not earlier.
impl Sub for Lsn {
    type Output = usize;

    fn sub(self, earlier: Self) -> usize {
        self.0.saturating_sub(earlier.0) as usize
    }
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl fmt::Debug for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Lsn {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let half = |digits| u32::from_str_radix(digits, 16).ok().map(u64::from);
        let halves = text.trim().split_once('/').and_then(|(high, low)| half(high).zip(half(low)));
        halves
            .map(|(high, low)| Self(high << 32 | low))
            .ok_or_else(|| format!("{text:?} is not an LSN such as 0/16B3748"))
    }
}

/// A cluster's WAL segment size: a power of two from 1 MiB to 1 GiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "u32")]
pub struct SegmentSize(u32);

impl TryFrom<u32> for SegmentSize {
    type Error = &'static str;

    fn try_from(bytes: u32) -> Result<Self, Self::Error> {
        Self::new(bytes).ok_or("not a segment size")
    }
}

impl SegmentSize {
    pub fn new(bytes: u32) -> Option<Self> {
        (bytes.is_power_of_two() && (1 << 20..=1 << 30).contains(&bytes)).then_some(Self(bytes))
    }

    pub fn bytes(self) -> usize {
        self.0 as usize
    }

    pub fn offset(self, lsn: Lsn) -> usize {
        lsn.0 as usize & (self.bytes() - 1)
    }

    /// The start of the segment that holds `lsn`.
    pub fn floor(self, lsn: Lsn) -> Lsn {
        Lsn(lsn.0 - self.offset(lsn) as u64)
    }

    /// The first segment start at or after `lsn`.
    pub fn ceil(self, lsn: Lsn) -> Lsn {
        Lsn(lsn.0.next_multiple_of(self.0.into()))
    }
}

/// A segment's file name: 24 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SegmentName {
    pub timeline: Timeline,
    high: u32,
    index: u32,
}

impl SegmentName {
    pub fn holding(lsn: Lsn, timeline: Timeline, size: SegmentSize) -> Self {
        Self { timeline, high: (lsn.0 >> 32) as u32, index: lsn.0 as u32 / size.0 }
    }

    pub fn parse(name: &str) -> Option<Self> {
        if name.len() != 24 || !name.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return None;
        }
        let part = |at: usize| u32::from_str_radix(&name[at..at + 8], 16).ok();
        Some(Self { timeline: Timeline(part(0)?), high: part(8)?, index: part(16)? })
    }

    /// Where the segment starts, or `None` if no segment of this size has this name.
    pub fn start(self, size: SegmentSize) -> Option<Lsn> {
        let low = self.index.checked_mul(size.0)?;
        Some(Lsn(u64::from(self.high) << 32 | u64::from(low)))
    }
}

impl fmt::Display for SegmentName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08X}{:08X}{:08X}", self.timeline.0, self.high, self.index)
    }
}
