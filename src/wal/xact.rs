//! Transaction records: commits, aborts and cache invalidations.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::record::{self, Fields, Malformed, RecordHeader, items};
use super::{Kind, Locator, Major, Oid, Xid};

const HAS_FLAGS: u8 = 0x80;

const DATABASE: u32 = 0x001;
const SUBXIDS: u32 = 0x002;
const DROPPED_FILES: u32 = 0x004;
const INVALIDATIONS: u32 = 0x008;
const PREPARED: u32 = 0x010;
const ORIGIN: u32 = 0x020;
const DROPPED_STATS: u32 = 0x100;
const APPLY_FEEDBACK: u32 = 1 << 29;
const FORCED_SYNC: u32 = 1 << 31;

const RELATION_CACHE: i8 = -2;

/// A commit or an abort.
#[derive(Clone, Copy, Debug)]
pub struct Outcome<'a> {
    /// The transaction that ends, which for a prepared one is not the record's own.
    pub xid: Xid,
    /// Microseconds since 2000-01-01 UTC.
    pub time: i64,
    pub database: Oid,
    /// It made, moved or removed the directory of a database or a tablespace.
    pub changed_directories: bool,
    /// It says no more than that its transactions have ended.
    pub is_plain: bool,
    subxids: &'a [u8],
    dropped_files: &'a [u8],
    dropped_stats: &'a [u8],
    pub invalidations: Invalidations<'a>,
}

impl<'a> Outcome<'a> {
    #[inline]
    pub fn parse(major: Major, xid: Xid, info: u8, main: &'a [u8]) -> Result<Self, Malformed> {
        let mut fields = Fields(main);
        let time = fields.take()?;
        let flags: u32 = if info & HAS_FLAGS != 0 { fields.take()? } else { 0 };
        let [database, _tablespace] =
            if flags & DATABASE != 0 { fields.take()? } else { [Oid::NONE; 2] };
        let mut list = |flag, item_bytes| match flags & flag {
            0 => Ok(&[][..]),
            _ => fields.counted(item_bytes),
        };
        let subxids = list(SUBXIDS, size_of::<Xid>())?;
        let dropped_files = list(DROPPED_FILES, size_of::<Locator>())?;
        let dropped_stats = list(DROPPED_STATS, major.stats_item_bytes())?;
        let invalidations = Invalidations(list(INVALIDATIONS, size_of::<Message>())?);
        let xid = if flags & PREPARED != 0 { fields.take()? } else { xid };
        let changed_directories = flags & FORCED_SYNC != 0;
        Ok(Self {
            xid,
            time,
            database,
            changed_directories,
            is_plain: flags & !(DATABASE | SUBXIDS | ORIGIN | APPLY_FEEDBACK) == 0,
            subxids,
            dropped_files,
            dropped_stats,
            invalidations,
        })
    }

    pub fn subxids(&self) -> impl Iterator<Item = Xid> + use<'a> {
        items(self.subxids)
    }

    pub fn dropped_files(&self) -> impl Iterator<Item = Locator> + use<'a> {
        items(self.dropped_files)
    }

    /// The relations that end here, each after its database. They show by losing their statistics.
    #[inline]
    pub fn dropped_relations(&self, major: Major) -> impl Iterator<Item = (Oid, Oid)> + use<'a> {
        const RELATION: u32 = 2;
        self.dropped_stats.chunks(major.stats_item_bytes()).filter_map(|item| {
            let [kind, database, object]: [u32; 3] = Fields(item).take().ok()?;
            (kind == RELATION).then_some((Oid(database), Oid(object)))
        })
    }
}

/// One commit or abort that ends all of `xids`, by listing the others as subtransactions.
pub fn outcome_of_many(kind: Kind, time: i64, first: Xid, others: &[Xid]) -> Vec<u8> {
    let counted = [SUBXIDS, others.len() as u32];
    let mut record =
        record::build(kind, first, &[time.as_bytes(), counted.as_bytes(), others.as_bytes()]);
    RecordHeader::set_flags(&mut record, HAS_FLAGS);
    record
}

/// A record that tells a standby whose subtransactions these are.
pub fn assignment(top: Xid, subxids: &[Xid]) -> Vec<u8> {
    let header = [top.0, subxids.len() as u32];
    record::build(Kind::ASSIGNMENT, Xid::NONE, &[header.as_bytes(), subxids.as_bytes()])
}

#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Message {
    cache: i8,
    _padding: [u8; 3],
    database: Oid,
    key: u32,
    _rest: u32,
}

/// A catalog object whose cached copies a transaction invalidated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invalidated {
    Relation(Oid),
    /// Its row in `pg_index`.
    Index(Oid),
    Type(Oid),
    Schema(Oid),
    EnumLabel(Oid),
    /// That of this partitioned table.
    PartitionKey(Oid),
}

#[derive(Clone, Copy, Debug)]
pub struct Invalidations<'a>(&'a [u8]);

impl<'a> Invalidations<'a> {
    pub fn parse(main: &'a [u8]) -> Result<Self, Malformed> {
        Fields(main).counted(size_of::<Message>()).map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether they name a row of `pg_statistic`.
    pub fn include_statistics(&self, major: Major) -> bool {
        items::<Message>(self.0).any(|message| message.cache == major.caches().statistics)
    }

    /// Whether they name a row of `pg_replication_origin`.
    pub fn include_origins(&self, major: Major) -> bool {
        items::<Message>(self.0).any(|message| message.cache == major.caches().origins)
    }

    /// Whether they name a catalog row that is cached under this hash.
    pub fn include_hash(&self, hash: u32) -> bool {
        items::<Message>(self.0).any(|message| message.cache >= 0 && message.key == hash)
    }

    /// The relations that they name, shared catalogs included.
    pub fn relations(&self) -> impl Iterator<Item = Oid> + use<'a> {
        items::<Message>(self.0).filter(|it| it.cache == RELATION_CACHE).map(|it| Oid(it.key))
    }

    /// The objects that walpump keeps track of, each with its database.
    pub fn objects(&self, major: Major) -> impl Iterator<Item = (Oid, Invalidated)> + use<'a> {
        let caches = major.caches();
        items::<Message>(self.0).filter_map(move |message| {
            let object = match message.cache {
                RELATION_CACHE => Invalidated::Relation(Oid(message.key)),
                cache if cache == caches.indexes => Invalidated::Index(unhash(message.key)),
                cache if cache == caches.types => Invalidated::Type(unhash(message.key)),
                cache if cache == caches.schemas => Invalidated::Schema(unhash(message.key)),
                cache if cache == caches.labels => Invalidated::EnumLabel(unhash(message.key)),
                cache if cache == caches.partition_keys => {
                    Invalidated::PartitionKey(unhash(message.key))
                }
                _ => return None,
            };
            message.database.is_some().then_some((message.database, object))
        })
    }
}

/// A cache keyed by one OID hashes it with the MurmurHash3 finalizer, which is a bijection.
fn unhash(mut hash: u32) -> Oid {
    hash ^= hash >> 16;
    hash = hash.wrapping_mul(0x7ED1_B41D);
    hash ^= hash >> 13 ^ hash >> 26;
    hash = hash.wrapping_mul(0xA5CB_9243);
    Oid(hash ^ hash >> 16)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cache_hash_gives_back_its_oid() {
        for oid in [1u32, 16384, 0x8000_0001, u32::MAX] {
            assert_eq!(unhash(crate::wal::name_hash::murmurhash32(oid)), Oid(oid));
        }
    }
}
