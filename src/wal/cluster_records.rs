//! The main data of records about files, databases, locks and running transactions.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::record::{self, Fields, Malformed, items};
use super::{Kind, Locator, Oid, Xid};

pub const MAIN_FORK: u32 = 0;
/// Only an unlogged relation has one.
pub const INIT_FORK: u32 = 3;

#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct CreateFile {
    pub locator: Locator,
    pub fork: u32,
}

#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct TruncateFile {
    pub blocks: u32,
    pub locator: Locator,
}

/// One database's directory in one tablespace.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Directory {
    pub database: Oid,
    pub tablespace: Oid,
}

impl Directory {
    pub fn of(locator: Locator) -> Self {
        Self { database: locator.database, tablespace: locator.tablespace }
    }
}

#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct CopyDatabase {
    pub target: Directory,
    pub source: Directory,
}

/// The database, and the tablespaces that it is removed from.
pub fn dropped_directories(main: &[u8]) -> Result<(Oid, Vec<Oid>), Malformed> {
    let mut fields = Fields(main);
    Ok((fields.take()?, items(fields.counted(size_of::<Oid>())?).collect()))
}

/// An AccessExclusiveLock, the only kind that is logged.
#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Lock {
    pub xid: Xid,
    pub database: Oid,
    pub relation: Oid,
}

pub fn locks(main: &[u8]) -> Result<impl Iterator<Item = Lock>, Malformed> {
    Fields(main).counted(size_of::<Lock>()).map(items)
}

/// Zeroes the other locks: replay skips one that has no xid.
pub fn retain_locks(main: &mut [u8], keep: impl Fn(&Lock) -> bool) {
    let locks = main.get_mut(size_of::<u32>()..).unwrap_or_default();
    for bytes in locks.chunks_exact_mut(size_of::<Lock>()) {
        if !Lock::read_from_bytes(bytes).is_ok_and(|lock| keep(&lock)) {
            bytes.fill(0);
        }
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct RunningXacts {
    top_count: u32,
    subxid_count: u32,
    has_overflowed: u8,
    _padding: [u8; 3],
    pub next: Xid,
    /// Every transaction before this one has ended.
    pub oldest: Xid,
    _latest_completed: Xid,
}

/// A list of running transactions.
pub struct Running<'a> {
    pub header: RunningXacts,
    tops: &'a [u8],
    subxids: &'a [u8],
}

impl<'a> Running<'a> {
    pub fn parse(main: &'a [u8]) -> Result<Self, Malformed> {
        let mut fields = Fields(main);
        let header: RunningXacts = fields.take()?;
        let mut xids = |count: u32| fields.bytes(count as usize * size_of::<Xid>());
        Ok(Self { header, tops: xids(header.top_count)?, subxids: xids(header.subxid_count)? })
    }

    /// Some transaction has over 64 subtransactions, and so none are listed.
    pub fn has_overflowed(&self) -> bool {
        self.header.has_overflowed != 0
    }

    pub fn subxids(&self) -> impl Iterator<Item = Xid> + use<'a> {
        items(self.subxids)
    }

    /// A record of the same transactions that lists `subxids`, and has not overflowed.
    pub fn completed(&self, subxids: &[Xid]) -> Vec<u8> {
        let subxid_count = subxids.len() as u32;
        let header = RunningXacts { subxid_count, has_overflowed: 0, ..self.header };
        let parts = [header.as_bytes(), self.tops, subxids.as_bytes()];
        record::build(Kind::RUNNING_XACTS, Xid::NONE, &parts)
    }
}

/// A record that makes a relation's file, unless it is there.
pub fn creation(locator: Locator) -> Vec<u8> {
    record::build(Kind::CREATE_FILE, Xid::NONE, &[locator.as_bytes(), MAIN_FORK.as_bytes()])
}

/// A record that cuts each of a relation's forks to no pages.
pub fn truncation(locator: Locator) -> Vec<u8> {
    const ALL_FORKS: u32 = 7;
    let parts = [0u32.as_bytes(), locator.as_bytes(), ALL_FORKS.as_bytes()];
    record::build(Kind::TRUNCATE_FILE, Xid::NONE, &parts)
}

/// The path in a tablespace's creation record.
pub fn tablespace_path(main: &mut [u8]) -> &mut [u8] {
    main.get_mut(size_of::<Oid>()..).unwrap_or_default()
}
