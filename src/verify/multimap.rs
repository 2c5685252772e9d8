//! Multimaps in temporary files, so that memory does not grow with a table.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use ring::digest::{SHA256, digest};
use serde::Serialize;
use serde::de::DeserializeOwned;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::{Context, Result};

const FIRST_BUCKETS: u64 = 1 << 10;
const LINK_BYTES: u64 = 8;
/// No entry is at this offset, so a sparse file of buckets is an empty one.
const NONE: u64 = 0;

/// One multimap. Dropping it empties it.
pub struct DiskMultimap {
    id: u64,
    newest: u64,
}

/// Comes before each value. `next` is first, so that an entry is relinked like a bucket.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Entry {
    /// In the same bucket.
    next: u64,
    /// In the same multimap.
    older: u64,
    key: [u64; 2],
    bytes: u64,
    is_taken: u64,
}

const ENTRY_BYTES: u64 = size_of::<Entry>() as u64;

/// The files that hold the entries of any number of multimaps.
pub struct MultimapStore {
    entries: File,
    end: u64,
    held: u64,
    buckets: File,
    bucket_count: u64,
    last_id: u64,
}

fn explained<T>(work: impl FnOnce() -> io::Result<T>) -> Result<T> {
    work().context(|| "cannot use a temporary file (TMPDIR says where they go)")
}

fn read<T: FromBytes + IntoBytes>(file: &File, at: u64) -> io::Result<T> {
    let mut value = T::new_zeroed();
    file.read_exact_at(value.as_mut_bytes(), at).map(|()| value)
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("rows are plain data")
}

impl DiskMultimap {
    fn digest(&self, key: &impl Serialize) -> [u64; 2] {
        let hash = digest(&SHA256, &encode(&(self.id, key)));
        FromBytes::read_from_prefix(hash.as_ref()).expect("SHA-256 has 32 bytes").0
    }
}

impl MultimapStore {
    pub fn new() -> Result<Self> {
        explained(|| {
            let (entries, buckets) = (tempfile::tempfile()?, tempfile::tempfile()?);
            buckets.set_len(FIRST_BUCKETS * LINK_BYTES)?;
            let (end, bucket_count) = (ENTRY_BYTES, FIRST_BUCKETS);
            Ok(Self { entries, end, held: 0, buckets, bucket_count, last_id: 0 })
        })
    }

    pub fn new_map(&mut self) -> DiskMultimap {
        self.last_id += 1;
        DiskMultimap { id: self.last_id, newest: NONE }
    }

    pub fn put(
        &mut self,
        map: &mut DiskMultimap,
        key: &impl Serialize,
        value: &impl Serialize,
    ) -> Result<()> {
        explained(|| {
            if self.held == self.bucket_count {
                self.grow()?;
            }
            let (key, value, at) = (map.digest(key), encode(value), self.end);
            let (next, bytes) = (self.link(key, at)?, value.len() as u64);
            let entry = Entry { next, older: map.newest, key, bytes, is_taken: 0 };
            self.entries.write_all_at(&[entry.as_bytes(), &value].concat(), at)?;
            (map.newest, self.end, self.held) = (at, at + ENTRY_BYTES + bytes, self.held + 1);
            Ok(())
        })
    }

    /// Removes one of the values that have this key.
    pub fn take<T: DeserializeOwned>(
        &mut self,
        map: &DiskMultimap,
        key: &impl Serialize,
    ) -> Result<Option<T>> {
        explained(|| {
            let key = map.digest(key);
            let (mut file, mut link) = (&self.buckets, self.bucket(key));
            let mut at = read(file, link)?;
            while at != NONE {
                let entry: Entry = read(&self.entries, at)?;
                if entry.key == key {
                    file.write_all_at(entry.next.as_bytes(), link)?;
                    self.entries.write_all_at(Entry { is_taken: 1, ..entry }.as_bytes(), at)?;
                    self.held -= 1;
                    return self.value(at, &entry).map(Some);
                }
                (file, link, at) = (&self.entries, at, entry.next);
            }
            Ok(None)
        })
    }

    /// Goes through a multimap that is no longer needed, from the newest value to the oldest.
    pub fn pop<T: DeserializeOwned>(&self, map: &mut DiskMultimap) -> Result<Option<T>> {
        explained(|| {
            while map.newest != NONE {
                let (at, entry) = (map.newest, read::<Entry>(&self.entries, map.newest)?);
                map.newest = entry.older;
                if entry.is_taken == 0 {
                    return self.value(at, &entry).map(Some);
                }
            }
            Ok(None)
        })
    }

    fn value<T: DeserializeOwned>(&self, at: u64, entry: &Entry) -> io::Result<T> {
        let mut bytes = vec![0; entry.bytes as usize];
        self.entries.read_exact_at(&mut bytes, at + ENTRY_BYTES)?;
        postcard::from_bytes(&bytes).map_err(io::Error::other)
    }

    fn bucket(&self, key: [u64; 2]) -> u64 {
        key[0] % self.bucket_count * LINK_BYTES
    }

    /// Makes the entry the first of its bucket, and returns the one that was.
    fn link(&self, key: [u64; 2], at: u64) -> io::Result<u64> {
        let next = read(&self.buckets, self.bucket(key))?;
        self.buckets.write_all_at(at.as_bytes(), self.bucket(key)).map(|()| next)
    }

    fn grow(&mut self) -> io::Result<()> {
        self.bucket_count *= 8;
        self.buckets.set_len(0)?;
        self.buckets.set_len(self.bucket_count * LINK_BYTES)?;
        let mut at = ENTRY_BYTES;
        while at < self.end {
            let entry: Entry = read(&self.entries, at)?;
            if entry.is_taken == 0 {
                self.entries.write_all_at(self.link(entry.key, at)?.as_bytes(), at)?;
            }
            at += ENTRY_BYTES + entry.bytes;
        }
        Ok(())
    }
}
