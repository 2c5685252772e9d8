//! Tells the true end of WAL in a directory from damage.
//!
//! WAL is written in order over zeros or over a recycled file. So at its true end the last page
//! is zero to its end, and no later page is valid.

use memchr::memmem;
use zerocopy::{FromBytes, IntoBytes};

use super::WalDir;
use crate::error::{Error, Result};
use crate::wal::Lsn;
use crate::wal::crc::{Crc, Portable};
use crate::wal::frame::{Cursor, Framer, Invalid, Records, Rejected, Span};
use crate::wal::page::{self, PAGE_BYTES, PageHeader};
use crate::wal::record::{HEADER_BYTES, Malformed, RecordHeader};

impl WalDir {
    /// The files ended at `end`. That is an error if WAL goes on in a later one.
    pub fn check_end_of_files(&self, end: Lsn) -> Result<()> {
        let Some(later) = self.later_segment(end)? else { return Ok(()) };
        let (name, later) = (self.name_at(end), self.name_at(later));
        let fault = if self.path_at(end).is_some() { "ends too early" } else { "is missing" };
        Err(Error::permanent(format!(
            "segment {name} {fault}: WAL stops at {end} and goes on in {later}. \
             Restore {name} from an archive, or drain the two runs of segments apart"
        )))
    }

    /// The pump could not read on. That is an error unless nothing more was written.
    pub fn check_end_of_records(&self, invalid: &Invalid) -> Result<()> {
        if !invalid.intact
            && (self.is_unwritten(invalid)? || self.was_written_meanwhile(invalid)?)
        {
            return Ok(());
        }
        let Invalid { record, at, reason, .. } = invalid;
        let is_page = page::offset(*at) == 0 && *at > *record;
        let (place, lsn) = match is_page {
            true => (format!("{at}, in the record at {record},"), *at),
            false => (record.to_string(), *record),
        };
        Err(Error::permanent(format!(
            "damaged WAL at {place} in {}: {reason}. Restore that segment from an archive or a replica",
            self.name_at(lsn)
        )))
    }

    fn is_unwritten(&self, &Invalid { record, at, .. }: &Invalid) -> Result<bool> {
        let page = page::floor(at);
        let bytes = self.page(page)?;
        let blank_here = if at == page {
            self.is_zeroed_or_recycled(&bytes, page)
        } else {
            // A header is bad as a whole, so it was cut short only if its last byte is blank.
            let from = if at == record { at + (HEADER_BYTES - 1) } else { at };
            is_zero(bytes.get(from - page..).unwrap_or_default()) && !self.is_linked_to(record)?
        };
        Ok(blank_here && !self.has_later_page(page)? && self.later_segment(page)?.is_none())
    }

    fn is_zeroed_or_recycled(&self, bytes: &[u8], page: Lsn) -> bool {
        let Ok((PageHeader { address, .. }, _)) = PageHeader::read_from_prefix(bytes) else {
            return true;
        };
        let size = self.cluster.segment_size;
        let is_older = address < page && size.offset(address) == size.offset(page);
        is_zero(bytes) || is_older && self.cluster.check_page(bytes, address).is_ok()
    }

    /// Whether another record on the same page links back to this one, whose length is then wrong.
    fn is_linked_to(&self, record: Lsn) -> Result<bool> {
        let bytes = self.page(page::floor(record))?;
        let after = bytes.get(page::offset(record) + HEADER_BYTES..).unwrap_or_default();
        Ok(memmem::find_iter(after, record.as_bytes()).any(|offset| offset % 8 == 0))
    }

    fn has_later_page(&self, page: Lsn) -> Result<bool> {
        let end = self.cluster.segment_size.ceil(page + 1);
        let mut reader = self.reader(page + PAGE_BYTES);
        while reader.position() < end {
            let page = reader.position();
            let bytes = read_page(&mut reader)?;
            if self.cluster.check_page(&bytes, page).is_ok() {
                return Ok(true);
            } else if bytes.len() < PAGE_BYTES {
                break;
            }
        }
        Ok(false)
    }

    fn later_segment(&self, lsn: Lsn) -> Result<Option<Lsn>> {
        for start in self.starts_after(lsn) {
            if self.cluster.check_page(&self.page(start)?, start).is_ok() {
                return Ok(Some(start));
            }
        }
        Ok(None)
    }

    /// In a live directory, WAL that was unwritten when the pump saw it may be there by now.
    fn was_written_meanwhile(&self, invalid: &Invalid) -> Result<bool> {
        let first_page = page::floor(invalid.record);
        let is_first = invalid.record <= first_page + self.cluster.header_bytes(first_page);
        let next = if is_first { first_page } else { invalid.record };
        let cursor = Cursor { next, previous: invalid.previous };
        let mut framer = Framer::new(self.cluster, first_page, Some(cursor));
        let (mut reader, mut bytes, mut found) =
            (self.reader(first_page), Vec::new(), Found(false));
        loop {
            let page = read_page(&mut reader)?;
            bytes.extend_from_slice(&page);
            let before = framer.done();
            if framer.walk(&mut bytes, &mut found).is_err() || page.is_empty() {
                break;
            }
            bytes.drain(..framer.done() - before);
        }
        Ok(found.0)
    }

    fn page(&self, page: Lsn) -> Result<Vec<u8>> {
        read_page(&mut self.reader(page))
    }
}

/// Whether the first record is sound.
struct Found(bool);

impl Records for Found {
    fn record(&mut self, bytes: &mut [u8], _span: Span) -> Result<(), Rejected> {
        self.0 = RecordHeader::read(bytes)?.crc == Portable.record(bytes);
        Err(Malformed("one record is enough").into())
    }
}

/// Shorter than a page only where the files end.
fn read_page(reader: &mut super::WalReader<'_>) -> Result<Vec<u8>> {
    let (mut bytes, mut filled) = (vec![0; PAGE_BYTES], 0);
    while let count @ 1.. = reader.fill(&mut bytes[filled..])? {
        filled += count;
        if filled == PAGE_BYTES {
            break;
        }
    }
    bytes.truncate(filled);
    Ok(bytes)
}

fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}
