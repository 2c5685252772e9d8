//! Resource managers, and the record kinds that walpump tells apart.

use std::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub struct Rmgr(pub u8);

/// As `pg_waldump` prints them, by id.
const NAMES: [&str; 22] = [
    "XLOG",
    "Transaction",
    "Storage",
    "CLOG",
    "Database",
    "Tablespace",
    "MultiXact",
    "RelMap",
    "Standby",
    "Heap2",
    "Heap",
    "Btree",
    "Hash",
    "Gin",
    "Gist",
    "Sequence",
    "SPGist",
    "BRIN",
    "CommitTs",
    "ReplicationOrigin",
    "Generic",
    "LogicalMessage",
];

impl Rmgr {
    pub const XLOG: Self = Self(0);
    pub const TRANSACTION: Self = Self(1);
    pub const STORAGE: Self = Self(2);
    pub const CLOG: Self = Self(3);
    pub const DATABASE: Self = Self(4);
    pub const TABLESPACE: Self = Self(5);
    pub const MULTIXACT: Self = Self(6);
    pub const RELMAP: Self = Self(7);
    pub const STANDBY: Self = Self(8);
    pub const HEAP2: Self = Self(9);
    pub const HEAP: Self = Self(10);
    pub const BTREE: Self = Self(11);
    pub const HASH: Self = Self(12);
    pub const GIN: Self = Self(13);
    pub const GIST: Self = Self(14);
    pub const SEQUENCE: Self = Self(15);
    pub const SPGIST: Self = Self(16);
    pub const BRIN: Self = Self(17);
    pub const COMMIT_TS: Self = Self(18);
    pub const ORIGIN: Self = Self(19);
    pub const GENERIC: Self = Self(20);
    pub const MESSAGE: Self = Self(21);
    const FIRST_CUSTOM: Self = Self(128);

    pub fn all() -> impl Iterator<Item = Self> {
        (0..=u8::MAX).map(Self).filter(|rmgr| rmgr.is_valid())
    }

    #[inline(always)]
    pub fn is_valid(self) -> bool {
        self <= Self::MESSAGE || self >= Self::FIRST_CUSTOM
    }
}

impl fmt::Display for Rmgr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match NAMES.get(usize::from(self.0)) {
            Some(name) => f.pad(name),
            None => f.pad(&format!("custom{:03}", self.0)),
        }
    }
}

/// For three resource managers the top bit of `info` is a flag. A table needs no branch.
const OPERATION_MASKS: [u8; 256] = {
    let mut masks = [0xF; 256];
    masks[Rmgr::TRANSACTION.0 as usize] = 0x7;
    masks[Rmgr::HEAP.0 as usize] = 0x7;
    masks[Rmgr::HEAP2.0 as usize] = 0x7;
    masks
};

/// A resource manager and one of its operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub struct Kind(u16);

impl Kind {
    pub const SHUTDOWN_CHECKPOINT: Self = Self::new(Rmgr::XLOG, 0x00);
    pub const ONLINE_CHECKPOINT: Self = Self::new(Rmgr::XLOG, 0x10);
    pub const NOOP: Self = Self::new(Rmgr::XLOG, 0x20);
    pub const SWITCH: Self = Self::new(Rmgr::XLOG, 0x40);
    pub const BACKUP_END: Self = Self::new(Rmgr::XLOG, 0x50);
    pub const PARAMETER_CHANGE: Self = Self::new(Rmgr::XLOG, 0x60);
    pub const RESTORE_POINT: Self = Self::new(Rmgr::XLOG, 0x70);
    pub const END_OF_RECOVERY: Self = Self::new(Rmgr::XLOG, 0x90);
    pub const HINT_IMAGE: Self = Self::new(Rmgr::XLOG, 0xA0);
    pub const IMAGE: Self = Self::new(Rmgr::XLOG, 0xB0);
    pub const OVERWRITE_CONTRECORD: Self = Self::new(Rmgr::XLOG, 0xD0);

    pub const COMMIT: Self = Self::new(Rmgr::TRANSACTION, 0x00);
    pub const ABORT: Self = Self::new(Rmgr::TRANSACTION, 0x20);
    pub const COMMIT_PREPARED: Self = Self::new(Rmgr::TRANSACTION, 0x30);
    pub const ABORT_PREPARED: Self = Self::new(Rmgr::TRANSACTION, 0x40);
    pub const ASSIGNMENT: Self = Self::new(Rmgr::TRANSACTION, 0x50);
    pub const INVALIDATIONS: Self = Self::new(Rmgr::TRANSACTION, 0x60);

    pub const CREATE_FILE: Self = Self::new(Rmgr::STORAGE, 0x10);
    pub const TRUNCATE_FILE: Self = Self::new(Rmgr::STORAGE, 0x20);

    pub const COPY_DATABASE: Self = Self::new(Rmgr::DATABASE, 0x00);
    pub const CREATE_DATABASE: Self = Self::new(Rmgr::DATABASE, 0x10);
    pub const DROP_DATABASE: Self = Self::new(Rmgr::DATABASE, 0x20);

    pub const CREATE_TABLESPACE: Self = Self::new(Rmgr::TABLESPACE, 0x00);

    pub const LOCKS: Self = Self::new(Rmgr::STANDBY, 0x00);
    pub const RUNNING_XACTS: Self = Self::new(Rmgr::STANDBY, 0x10);

    pub const MULTI_INSERT: Self = Self::new(Rmgr::HEAP2, 0x50);
    pub const NEW_CID: Self = Self::new(Rmgr::HEAP2, 0x70);

    pub const INSERT: Self = Self::new(Rmgr::HEAP, 0x00);
    pub const DELETE: Self = Self::new(Rmgr::HEAP, 0x10);
    pub const UPDATE: Self = Self::new(Rmgr::HEAP, 0x20);
    pub const TRUNCATE: Self = Self::new(Rmgr::HEAP, 0x30);
    pub const HOT_UPDATE: Self = Self::new(Rmgr::HEAP, 0x40);
    pub const CONFIRM: Self = Self::new(Rmgr::HEAP, 0x50);

    /// These name no block. They cancel readers who could still reach an index page that is reused.
    pub const BTREE_REUSE: Self = Self::new(Rmgr::BTREE, 0xD0);
    pub const GIST_REUSE: Self = Self::new(Rmgr::GIST, 0x20);

    pub const GIST_SPLIT: Self = Self::new(Rmgr::GIST, 0x30);

    pub const MESSAGE: Self = Self::new(Rmgr::MESSAGE, 0x00);

    /// The number of distinct values of [`Kind::index`].
    pub const COUNT: usize = 256 * 16;

    /// Drops the bits of `info` that are flags rather than part of the operation.
    #[inline(always)]
    pub const fn new(rmgr: Rmgr, info: u8) -> Self {
        Self((rmgr.0 as u16) << 4 | (info >> 4 & OPERATION_MASKS[rmgr.0 as usize]) as u16)
    }

    pub fn all() -> impl Iterator<Item = Self> {
        Rmgr::all().flat_map(|rmgr| (0..16).map(move |operation| Self::new(rmgr, operation << 4)))
    }

    #[inline(always)]
    pub fn rmgr(self) -> Rmgr {
        Rmgr((self.0 >> 4) as u8)
    }

    pub(super) fn info(self) -> u8 {
        (self.0 << 4) as u8
    }

    #[inline(always)]
    pub fn index(self) -> usize {
        usize::from(self.0) % Self::COUNT
    }
}
