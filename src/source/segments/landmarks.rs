//! Finds the records at the end of a directory's WAL that tell its history from any other.

use std::cmp::Reverse;

use super::WalDir;
use crate::error::Result;
use crate::wal::crc::{self, Crc, WithCrc};
use crate::wal::frame::{Cursor, Framer, Records, Rejected, Span};
use crate::wal::record::RecordHeader;
use crate::wal::{Kind, Lsn, page};

const STEP_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Landmark {
    pub at: Lsn,
    pub end: Lsn,
    header: RecordHeader,
}

impl Landmark {
    /// Whether a record with this header may be the one that the pump made the landmark from.
    pub fn fits(&self, raw: &RecordHeader) -> bool {
        let frame = |header: &RecordHeader| (header.length, header.xid, header.previous);
        if self.is_dated() { self.header == *raw } else { frame(&self.header) == frame(raw) }
    }

    /// These hold the time of day, so no other history has their CRC. The pump never changes them.
    fn is_dated(&self) -> bool {
        use Kind as K;
        matches!(
            self.header.kind(),
            K::COMMIT | K::COMMIT_PREPARED | K::ONLINE_CHECKPOINT | K::SHUTDOWN_CHECKPOINT
        )
    }
}

impl WalDir {
    /// The last dated record and the last of all. The WAL ends about at `near`, and may be torn
    /// there. `known` is a place between records, for a first segment that starts with blanks.
    pub fn landmarks(&self, near: Lsn, known: Option<Cursor>) -> Result<Vec<Landmark>> {
        let distances = std::iter::successors(Some(STEP_BYTES as u64), |it| it.checked_mul(8));
        let pages = distances.map(|distance| page::floor(Lsn(near.0.saturating_sub(distance))));
        let pages = pages.take_while(|&page| page > self.start).chain([self.start]);
        let known = known.map(|cursor| (page::floor(cursor.next), Some(cursor)));
        let mut starts: Vec<_> = pages.map(|page| (page, None)).chain(known).collect();
        starts.sort_by_key(|&(page, _)| Reverse(page));

        let mut found = Found::default();
        for (page, cursor) in starts {
            self.walk_to_end(Framer::new(self.cluster, page, cursor), &mut found)?;
            if found.dated.is_some() {
                break;
            }
        }
        let later = found.last.filter(|last| !last.is_dated());
        Ok(found.dated.into_iter().chain(later).collect())
    }

    fn walk_to_end(&self, mut framer: Framer, found: &mut Found) -> Result<()> {
        let (mut reader, mut bytes) = (self.reader(framer.done()), Vec::new());
        while let more @ [_, ..] = &*reader.take(STEP_BYTES)? {
            bytes.extend_from_slice(more);
            let before = framer.done();
            if framer.walk(&mut bytes, found).is_err() {
                break;
            }
            bytes.drain(..framer.done() - before);
        }
        Ok(())
    }
}

#[derive(Default)]
struct Found {
    dated: Option<Landmark>,
    last: Option<Landmark>,
}

impl Records for Found {
    fn record(&mut self, bytes: &mut [u8], span: Span) -> Result<(), Rejected> {
        let (header, computed) = (RecordHeader::read(bytes)?, crc::with_fastest(CrcOf(bytes)));
        if header.crc != computed {
            return Err(Rejected::Crc { stored: header.crc, computed });
        }
        let landmark = Landmark { at: span.start, end: span.end, header };
        self.dated = Some(landmark).filter(Landmark::is_dated).or(self.dated);
        self.last = self.last.filter(|last| last.at > landmark.at).or(Some(landmark));
        Ok(())
    }
}

struct CrcOf<'a>(&'a [u8]);

impl WithCrc for CrcOf<'_> {
    type Output = u32;

    #[inline(always)]
    fn run(self, crc: impl Crc) -> u32 {
        crc.record(self.0)
    }
}
