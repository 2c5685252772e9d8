//! A restored segment, and the checks that it is what its name says. The pump checks its records.

use std::fs::File;
use std::os::unix::fs::FileExt;

use super::restorer::refusal;
use crate::error::{Context, Result};
use crate::wal::page::{Cluster, LONG_HEADER_BYTES, PAGE_BYTES};
use crate::wal::record::RecordHeader;
use crate::wal::{History, Kind, Landmark, Lsn, SegmentName};

/// What a server writes first once it is promoted.
const FIRST_OF_TIMELINE: [Kind; 3] =
    [Kind::END_OF_RECOVERY, Kind::SHUTDOWN_CHECKPOINT, Kind::OVERWRITE_CONTRECORD];

pub(super) struct Segment {
    cluster: Cluster,
    name: SegmentName,
    start: Lsn,
    file: File,
}

impl Segment {
    /// Refuses a file of another size, cluster or position.
    pub fn new(cluster: Cluster, name: SegmentName, file: File) -> Result<Self> {
        let start = name.start(cluster.segment_size).expect("it is named after a position");
        let (found, expected) = (file.metadata()?.len(), cluster.segment_size.bytes() as u64);
        if found != expected {
            let why = format!(
                "it has {found} bytes, and a segment has {expected}, whole and not compressed"
            );
            return Err(refusal(name, why));
        }
        let (segment, mut header) = (Self { cluster, name, start, file }, [0; LONG_HEADER_BYTES]);
        segment.read_at(start, &mut header)?;
        cluster.check_page(&header, start).map_err(|why| refusal(name, why))?;
        Ok(segment)
    }

    pub fn end(&self) -> Lsn {
        self.start + self.cluster.segment_size.bytes()
    }

    /// Fills `buffer`, or as much of it as the segment has from `at` on.
    pub fn read_at(&self, at: Lsn, buffer: &mut [u8]) -> Result<usize> {
        let count = buffer.len().min(self.end() - at);
        let read = self.file.read_exact_at(&mut buffer[..count], (at - self.start) as u64);
        read.map(|()| count).context(|| format!("cannot read the restored {}", self.name))
    }

    /// Refuses WAL of a timeline that the source had left by then, or never had.
    pub fn check_timelines(&self, history: &History) -> Result<()> {
        let mut bytes = [0; LONG_HEADER_BYTES];
        for page in (self.start.0..self.end().0).step_by(PAGE_BYTES).map(Lsn) {
            self.read_at(page, &mut bytes)?;
            // The pages after a segment switch have no headers. Any other fault, the pump finds.
            let Ok(header) = self.cluster.check_page(&bytes, page) else { break };
            let (found, expected) = (header.timeline, history.timeline_at(page));
            if found != expected {
                let why = format!("at {page} it has timeline {found}, and the source {expected}");
                return Err(refusal(self.name, why));
            }
        }
        // The page on which a timeline ends is marked as that timeline's in both files.
        for &(parent, end) in &history.parents {
            let first = self.header_at(self.cluster.record_start(end))?;
            if first.is_some_and(|it| !FIRST_OF_TIMELINE.contains(&it.kind())) {
                let why =
                    format!("it does not leave timeline {parent} at {end}, as the source did");
                return Err(refusal(self.name, why));
            }
        }
        Ok(())
    }

    /// Refuses WAL of another server that has had the same timeline.
    pub fn check_landmark(&self, Landmark { start, crc, .. }: Landmark) -> Result<()> {
        if self.header_at(start)?.is_some_and(|found| found.crc != crc) {
            let why = format!(
                "it has other WAL at {start} than walpump has read there, as the archive of a \
                 restored copy would"
            );
            return Err(refusal(self.name, why));
        }
        Ok(())
    }

    /// `None` unless all of the header is in this segment.
    fn header_at(&self, at: Lsn) -> Result<Option<RecordHeader>> {
        let mut bytes = vec![0; RecordHeader::span_at(self.cluster, at)];
        if at < self.start || at + bytes.len() > self.end() {
            return Ok(None);
        }
        self.read_at(at, &mut bytes)?;
        Ok(RecordHeader::from_wal(self.cluster, at, bytes))
    }
}
