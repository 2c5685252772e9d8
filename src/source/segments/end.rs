//! Tells the true end of WAL, or of a segment, from damage.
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
use crate::wal::page::{self, CONTINUES, LONG_HEADER_BYTES, PAGE_BYTES, PageHeader};
use crate::wal::record::{HEADER_BYTES, Malformed, RecordHeader};

impl WalDir {
    /// Where records start, if the first segment holds only the tail of a segment switch.
    /// The next record's back-link then proves that it was one.
    pub fn first_cursor(&self) -> Result<Option<Cursor>> {
        let bytes = self.page(self.start)?;
        let Ok(header) = self.cluster.check_page(&bytes, self.start) else { return Ok(None) };
        let tail = header.remaining as usize;
        let is_switch = header.flags & CONTINUES != 0
            && matches!(tail, 8 | 16)
            && is_zero_from(&bytes, LONG_HEADER_BYTES + tail)
            && !self.has_later_page(self.start)?;
        Ok(is_switch.then(|| Cursor {
            next: self.start + self.cluster.segment_size.bytes(),
            previous: Lsn(self.start.0.saturating_sub((HEADER_BYTES - tail) as u64)),
        }))
    }

    /// The files ended at `end`. That is an error if WAL goes on in a later one.
    pub fn check_end_of_files(&self, end: Lsn) -> Result<()> {
        let Some(later) = self.later_segment(end)? else { return self.check_last_length(end) };
        let (name, later) = (self.name_at(end), self.name_at(later));
        let fault = if self.path_at(end).is_some() { "ends too early" } else { "is missing" };
        Err(Error::permanent(format!(
            "segment {name} {fault}: WAL stops at {end} and goes on in {later}. \
             Restore {name} from an archive, or drain the two runs of segments apart"
        )))
    }

    /// A record that runs past the files is cut short, unless its length is what is wrong.
    fn check_last_length(&self, end: Lsn) -> Result<()> {
        let page = page::floor(self.start + (end - self.start).saturating_sub(LONG_HEADER_BYTES));
        let mut framer = Framer::new(self.cluster, page, None);
        if framer.walk(&mut self.page(page)?, &mut Unchecked).is_err() {
            return Ok(());
        }
        let record = self.past_page_header(framer.done());
        match self.is_linked_to(record)? {
            true => Err(self.damaged(record, record, "bad record length, past the end of WAL")),
            false => Ok(()),
        }
    }

    /// The pump could not read on. That is an error unless nothing more was written.
    pub fn check_end_of_records(&self, invalid: &Invalid) -> Result<()> {
        let mut invalid = invalid.clone();
        // In a live directory, what was unwritten when the pump saw it may be there by now.
        while !invalid.intact {
            if self.is_unwritten(&invalid)? {
                return Ok(());
            }
            match self.read_again(&invalid)? {
                None => return Ok(()),
                Some(again) if again == invalid => break,
                Some(again) => invalid = again,
            }
        }
        Err(self.damaged(invalid.record, invalid.at, &invalid.reason))
    }

    fn damaged(&self, record: Lsn, at: Lsn, reason: &str) -> Error {
        let at = if page::offset(at) == 0 { at } else { record };
        let name = self.name_at(at);
        let within = match (at > record, self.name_at(record)) {
            (false, _) => String::new(),
            (true, first) if first == name => format!(", in the record at {record}"),
            (true, first) => format!(", in the record at {record} of {first}"),
        };
        Error::permanent(format!(
            "damaged WAL at {at} in {name}{within}: {reason}. \
             Restore the damaged segment from an archive or a replica"
        ))
    }

    fn is_unwritten(&self, &Invalid { record, at, .. }: &Invalid) -> Result<bool> {
        // A header is bad as a whole, so it was cut short only if it is blank at its end.
        let blank_from = if at == record && page::offset(at) != 0 {
            self.past_page_header(self.past_page_header(record + 8) + 8) + 7
        } else {
            self.past_page_header(at)
        };
        let page = page::floor(blank_from);
        let bytes = self.page(page)?;
        let is_blank = is_zero_from(&bytes, blank_from - page) || self.is_recycled(&bytes, page);
        Ok(is_blank
            && !self.is_linked_to(record)?
            && !self.has_later_page(page)?
            && self.later_segment(page)?.is_none())
    }

    fn past_page_header(&self, lsn: Lsn) -> Lsn {
        if page::offset(lsn) == 0 { lsn + self.cluster.header_bytes(lsn) } else { lsn }
    }

    fn is_recycled(&self, bytes: &[u8], page: Lsn) -> bool {
        let Ok((PageHeader { address, .. }, _)) = PageHeader::read_from_prefix(bytes) else {
            return false;
        };
        let size = self.cluster.segment_size;
        let is_older = address < page && size.offset(address) == size.offset(page);
        is_older && self.cluster.check_page(bytes, address).is_ok()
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
            let bytes = reader.take(PAGE_BYTES)?;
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

    /// `None` if the record is sound now, or is being written.
    fn read_again(&self, invalid: &Invalid) -> Result<Option<Invalid>> {
        let first_page = page::floor(invalid.record);
        let is_first = invalid.record <= first_page + self.cluster.header_bytes(first_page);
        let next = if is_first { first_page } else { invalid.record };
        let cursor = Cursor { next, previous: invalid.previous };
        let mut framer = Framer::new(self.cluster, first_page, Some(cursor));
        let (mut reader, mut bytes) = (self.reader(first_page), Vec::new());
        while let page @ [_, ..] = &*reader.take(PAGE_BYTES)? {
            bytes.extend_from_slice(page);
            let before = framer.done();
            if let Err(again) = framer.walk(&mut bytes, &mut FirstOnly) {
                return Ok((!again.intact).then_some(again));
            }
            bytes.drain(..framer.done() - before);
        }
        Ok(None)
    }

    fn page(&self, page: Lsn) -> Result<Vec<u8>> {
        self.read(page, PAGE_BYTES)
    }
}

/// Stops at the first record, which is `intact` if its CRC is right.
struct FirstOnly;

impl Records for FirstOnly {
    fn record(&mut self, bytes: &mut [u8], _span: Span) -> Result<(), Rejected> {
        let (stored, computed) = (RecordHeader::read(bytes)?.crc, Portable.record(bytes));
        if stored != computed {
            return Err(Rejected::Crc { stored, computed });
        }
        Err(Malformed("one record is enough").into())
    }
}

struct Unchecked;

impl Records for Unchecked {
    fn record(&mut self, _bytes: &mut [u8], _span: Span) -> Result<(), Rejected> {
        Ok(())
    }
}

fn is_zero_from(bytes: &[u8], offset: usize) -> bool {
    bytes.iter().skip(offset).all(|&byte| byte == 0)
}
