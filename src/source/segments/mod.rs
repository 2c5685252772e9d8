//! A directory of WAL: a live `pg_wal`, pg_receivewal's output or an archive. It is only read.

mod end;
mod file;
mod head;
mod listing;
mod reader;
#[cfg(test)]
mod tests;
mod timeline;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::path::Path;

use file::WalFile;
use listing::Listing;
pub use reader::WalReader;
use timeline::Ancestry;

use crate::error::{Error, Result};
use crate::wal::page::Cluster;
use crate::wal::{Lsn, SegmentName, SegmentSize, Timeline};

#[derive(Debug)]
pub struct WalDir {
    cluster: Cluster,
    start: Lsn,
    ancestry: Ancestry,
    /// One file for each segment on the newest timeline's path, by start.
    files: BTreeMap<Lsn, WalFile>,
}

impl WalDir {
    pub fn open(dir: &Path) -> Result<Self> {
        let Listing { segments, histories } = Listing::of(dir)?;
        let mut segments: Vec<_> =
            segments.into_iter().map(|(name, forms)| (name, fullest(name, forms))).collect();
        // Names give positions only once the segment size is known, but they sort alike.
        segments.sort_by_key(|&(mut name, _)| {
            name.timeline = Timeline::default();
            name
        });
        let (_, oldest) = first_written(dir, segments.iter().map(|(name, file)| (*name, file)))?;
        let size = oldest.segment_size;

        let mut first_segments = BTreeMap::new();
        let mut placed = Vec::new();
        for (name, file) in segments {
            let start = head::start_of(&file, name, size)?;
            first_segments.entry(name.timeline).or_insert(start);
            placed.push((start, name, file));
        }
        let ancestry = Ancestry::trace(&first_segments, &histories, size)?;
        placed.retain(|&(start, name, _)| ancestry.segment_holding(start) == name);

        let (first, cluster) = first_written(dir, placed.iter().map(|(_, name, f)| (*name, f)))?;
        check_same_size(dir, size, cluster.segment_size)?;
        let start = placed[first].0;
        let files = placed.into_iter().skip(first).map(|(start, _, file)| (start, file)).collect();
        Ok(Self { cluster, start, ancestry, files })
    }

    pub fn cluster(&self) -> Cluster {
        self.cluster
    }

    /// The start of the first segment.
    pub fn start(&self) -> Lsn {
        self.start
    }

    /// Whether the first segment is compressed, and so probably all.
    pub fn is_compressed(&self) -> bool {
        let first = self.file_at(self.start).map(|file| file.open_at(0));
        matches!(first, Some(Ok(contents)) if contents.plain_bytes.is_none())
    }

    /// The size of the segments up to the last one that is neither recycled nor zeroed.
    pub fn expected_bytes(&self) -> u64 {
        let is_unused = |&(&start, file): &(&Lsn, &WalFile)| {
            matches!(head::cluster_of(file, self.ancestry.segment_holding(start)), Ok(None))
        };
        let used = self.files.iter().rev().skip_while(is_unused).count();
        used as u64 * self.cluster.segment_size.bytes() as u64
    }

    /// The name that the segment holding `lsn` has, or would have, when not compressed.
    pub fn name_at(&self, lsn: Lsn) -> String {
        let is_partial = self.file_at(lsn).is_some_and(|file| file.partial);
        let suffix = if is_partial { ".partial" } else { "" };
        format!("{}{suffix}", self.ancestry.segment_holding(lsn))
    }

    pub fn path_at(&self, lsn: Lsn) -> Option<&Path> {
        self.file_at(lsn).map(|file| file.path.as_path())
    }

    /// The starts of the segment files after the one that holds `lsn`, recycled ones included.
    pub fn starts_after(&self, lsn: Lsn) -> impl Iterator<Item = Lsn> {
        self.files.range((Excluded(lsn), Unbounded)).map(|(&start, _)| start)
    }

    fn file_at(&self, lsn: Lsn) -> Option<&WalFile> {
        self.files.get(&self.cluster.segment_size.floor(lsn))
    }
}

/// Of the forms of one segment, the one with the most WAL: another may be a leftover, or a copy
/// in progress. Of equals, a complete one, and then the first by name, which is the plain one.
fn fullest(name: SegmentName, mut forms: Vec<WalFile>) -> WalFile {
    // Computes no key for a single form, so most files are not opened here.
    forms.sort_by_cached_key(|file| {
        let holds_wal = matches!(head::cluster_of(file, name), Ok(Some(_)));
        (Reverse(holds_wal.then(|| file.written_bytes().ok())), file.partial)
    });
    forms.swap_remove(0)
}

/// The index and cluster of the first segment that is neither recycled nor zeroed.
fn first_written<'a>(
    dir: &Path,
    segments: impl Iterator<Item = (SegmentName, &'a WalFile)>,
) -> Result<(usize, Cluster)> {
    for (index, (name, file)) in segments.enumerate() {
        if let Some(cluster) = head::cluster_of(file, name)? {
            return Ok((index, cluster));
        }
    }
    Err(Error::usage(format!(
        "{} holds no WAL segments that have been written to, only recycled or empty files. \
         Add the segments that come before them",
        dir.display()
    )))
}

fn check_same_size(dir: &Path, oldest: SegmentSize, first: SegmentSize) -> Result<()> {
    if oldest == first {
        return Ok(());
    }
    Err(Error::permanent(format!(
        "{} holds segments of both {} and {} MiB. Move other clusters' WAL out of it",
        dir.display(),
        oldest.bytes() >> 20,
        first.bytes() >> 20
    )))
}
