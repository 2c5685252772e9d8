//! The main data of records about files, databases, locks and running transactions.

use zerocopy::{FromBytes, Immutable, KnownLayout};

use super::record::{Fields, Malformed, items};
use super::{Locator, Oid, Xid};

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

#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct RunningXacts {
    _counts_and_overflow: [u32; 3],
    pub next: Xid,
    /// Every transaction before this one has ended.
    pub oldest: Xid,
}

/// The path in a tablespace's creation record.
pub fn tablespace_path(main: &mut [u8]) -> &mut [u8] {
    main.get_mut(size_of::<Oid>()..).unwrap_or_default()
}
