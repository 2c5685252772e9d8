//! Page headers, and the facts about a cluster that they carry.

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{Lsn, Major, SegmentSize, SystemId, Timeline};

pub const PAGE_BYTES: usize = 8192;
pub const SHORT_HEADER_BYTES: usize = 24;
pub const LONG_HEADER_BYTES: usize = 40;

/// The page starts with the rest of a record from the page before.
pub const CONTINUES: u16 = 0x0001;
pub const LONG: u16 = 0x0002;
/// The record that should have continued here was cut short by a crash.
pub const OVERWRITES: u16 = 0x0008;
const ALL_FLAGS: u16 = 0x000F;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct PageHeader {
    pub magic: u16,
    pub flags: u16,
    pub timeline: Timeline,
    pub address: Lsn,
    /// Bytes still to come of the record that continues here.
    pub remaining: u32,
    _padding: u32,
}

/// The header of a segment's first page.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct LongHeader {
    pub page: PageHeader,
    pub system: SystemId,
    pub segment_bytes: u32,
    pub page_bytes: u32,
}

const _: () = assert!(size_of::<PageHeader>() == SHORT_HEADER_BYTES);
const _: () = assert!(size_of::<LongHeader>() == LONG_HEADER_BYTES);

/// The start of the page that holds `lsn`.
pub fn floor(lsn: Lsn) -> Lsn {
    Lsn(lsn.0 - offset(lsn) as u64)
}

pub fn offset(lsn: Lsn) -> usize {
    lsn.0 as usize % PAGE_BYTES
}

/// What all WAL of one cluster has in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cluster {
    pub major: Major,
    pub system: SystemId,
    pub segment_size: SegmentSize,
}

impl Cluster {
    /// Reads the cluster off the first bytes of a segment.
    pub fn from_segment_start(bytes: &[u8]) -> Result<Self, String> {
        let (header, _) = LongHeader::read_from_prefix(bytes).map_err(|_| "no page header")?;
        let magic = header.page.magic;
        let major = Major::from_page_magic(magic)
            .ok_or_else(|| format!("page magic {magic:04X} is not that of PostgreSQL 15 to 18"))?;
        let segment_size = SegmentSize::new(header.segment_bytes)
            .ok_or_else(|| format!("bad segment size {}", header.segment_bytes))?;
        Ok(Self { major, system: header.system, segment_size })
    }

    /// The size of the header of the page that starts at `page`.
    #[inline]
    pub fn header_bytes(&self, page: Lsn) -> usize {
        if self.segment_size.offset(page) == 0 { LONG_HEADER_BYTES } else { SHORT_HEADER_BYTES }
    }

    /// Where the record after one that ends at `end` starts.
    pub fn record_start(&self, end: Lsn) -> Lsn {
        if offset(end) == 0 { end + self.header_bytes(end) } else { end }
    }

    /// Checks that `bytes` start with the header of this cluster's page at `page`.
    #[inline]
    pub fn check_page(&self, bytes: &[u8], page: Lsn) -> Result<PageHeader, String> {
        let (header, _) = PageHeader::read_from_prefix(bytes).map_err(|_| "no page header")?;
        let (magic, long) = (self.major.page_magic(), self.segment_size.offset(page) == 0);
        if header.magic != magic {
            return Err(format!("bad page magic {:04X}, expected {magic:04X}", header.magic));
        }
        if header.flags & !ALL_FLAGS != 0 || (header.flags & LONG != 0) != long {
            return Err(format!("bad page header flags {:04X}", header.flags));
        }
        if long {
            self.check_long(bytes)?;
        }
        if header.address != page {
            return Err(format!("bad page address {}, expected {page}", header.address));
        }
        Ok(header)
    }

    #[cold]
    fn check_long(&self, bytes: &[u8]) -> Result<(), String> {
        let (header, _) = LongHeader::read_from_prefix(bytes).map_err(|_| "no page header")?;
        let segment_bytes = self.segment_size.bytes();
        if header.system != self.system {
            let (found, ours) = (header.system, self.system);
            Err(format!("WAL of another cluster: system identifier {found}, expected {ours}"))
        } else if header.segment_bytes as usize != segment_bytes {
            Err(format!("bad segment size {}, expected {segment_bytes}", header.segment_bytes))
        } else if header.page_bytes as usize != PAGE_BYTES {
            Err(format!("WAL page size {}, but only {PAGE_BYTES} is supported", header.page_bytes))
        } else {
            Ok(())
        }
    }
}
