//! The files of the shadow's WAL, in the state directory. The shadow is sent a copy.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::error::{Context, Result};
use crate::runtime::Position;
use crate::wal::page::Cluster;
use crate::wal::{Lsn, SegmentName, Timeline};
use crate::{failpoint, stored};

/// Within the state directory.
pub const DIR: &str = "shadow-wal";

pub struct Segments {
    pub dir: PathBuf,
    pub cluster: Cluster,
    /// The shadow never leaves it.
    pub timeline: Timeline,
    /// The only segment that may have unsynced bytes, with its start.
    last: Mutex<Option<(Lsn, Arc<File>)>>,
    pub written: Position,
    synced: Position,
}

/// The segments in a directory, oldest first.
pub(super) fn list(dir: &Path) -> io::Result<Vec<(SegmentName, PathBuf)>> {
    let mut segments = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let name = entry.file_name().to_str().and_then(SegmentName::parse);
        segments.extend(name.map(|name| (name, entry.path())));
    }
    segments.sort();
    Ok(segments)
}

impl Segments {
    pub fn new(dir: PathBuf, cluster: Cluster, timeline: Timeline) -> Self {
        let (last, written, synced) = Default::default();
        Self { dir, cluster, timeline, last, written, synced }
    }

    fn name(&self, at: Lsn) -> SegmentName {
        SegmentName::holding(at, self.timeline, self.cluster.segment_size)
    }

    pub(super) fn path(&self, at: Lsn) -> PathBuf {
        self.dir.join(self.name(at).to_string())
    }

    fn last(&self) -> MutexGuard<'_, Option<(Lsn, Arc<File>)>> {
        self.last.lock().expect("no holder panics")
    }

    fn cannot(&self, action: &str) -> String {
        format!("cannot {action} the shadow's WAL in {}", self.dir.display())
    }

    /// Appends bytes, which are not durable before [`Self::sync`].
    pub(super) fn write(&self, mut at: Lsn, mut bytes: &[u8]) -> Result<()> {
        let size = self.cluster.segment_size;
        while !bytes.is_empty() {
            let piece;
            (piece, bytes) = bytes.split_at(bytes.len().min(size.bytes() - size.offset(at)));
            let written =
                self.file(at).and_then(|it| it.write_all_at(piece, size.offset(at) as u64));
            written.context(|| self.cannot("write"))?;
            at += piece.len();
            self.written.advance(at);
        }
        failpoint::reach("shadow WAL written");
        Ok(())
    }

    fn file(&self, at: Lsn) -> io::Result<Arc<File>> {
        let (start, mut last) = (self.cluster.segment_size.floor(at), self.last());
        match &*last {
            Some((open, file)) if *open == start => return Ok(Arc::clone(file)),
            Some((_, full)) => full.sync_data()?,
            None => {}
        }
        let path = self.path(at);
        let file =
            File::options().write(true).create(true).truncate(false).mode(0o600).open(&path)?;
        file.set_len(self.cluster.segment_size.bytes() as u64)?;
        stored::sync_parent(&path)?;
        Ok(Arc::clone(&last.insert((start, file.into())).1))
    }

    /// Makes all that has been written durable.
    pub fn sync(&self) -> Result<()> {
        let written = self.written.get();
        if self.synced.get() < written {
            let last = self.last().clone();
            last.map_or(Ok(()), |(_, file)| file.sync_data()).context(|| self.cannot("sync"))?;
            self.synced.advance(written);
            failpoint::reach("shadow WAL synced");
        }
        Ok(())
    }

    /// Fills `buffer`, which must lie within one segment.
    pub fn read(&self, at: Lsn, buffer: &mut [u8]) -> io::Result<()> {
        File::open(self.path(at))?
            .read_exact_at(buffer, self.cluster.segment_size.offset(at) as u64)
    }

    /// Durably erases all from `end` on, where writing then goes on.
    pub(super) fn cut(&self, end: Lsn) -> Result<()> {
        let (size, last_byte) = (self.cluster.segment_size, Lsn(end.0 - 1));
        let cut = || {
            self.remove(|name| name > self.name(last_byte))?;
            let file = self.file(last_byte)?;
            file.set_len(size.offset(last_byte) as u64 + 1)?;
            file.set_len(size.bytes() as u64)?;
            file.sync_data()
        };
        self.written.advance(end);
        cut().context(|| self.cannot("cut back"))
    }

    pub(super) fn remove_before(&self, lsn: Lsn) -> Result<()> {
        self.remove(|name| name < self.name(lsn)).context(|| self.cannot("remove from"))
    }

    fn remove(&self, is_unwanted: impl Fn(SegmentName) -> bool) -> io::Result<()> {
        let mut segments = list(&self.dir)?.into_iter();
        segments.try_for_each(
            |(name, path)| if is_unwanted(name) { fs::remove_file(path) } else { Ok(()) },
        )
    }
}
