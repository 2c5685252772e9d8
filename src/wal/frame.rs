//! Finds records among pages. It never looks past a record's fixed header.
//!
//! A record that crosses pages is closed up in place, handed over contiguous, and spread out
//! again. So nothing above this module knows about page headers, and nothing is copied aside.

use serde::{Deserialize, Serialize};

use super::page::{self, CONTINUES, Cluster, OVERWRITES, PAGE_BYTES, PageHeader};
use super::record::{Fields, HEADER_BYTES, MAX_RECORD_BYTES, Malformed, RecordHeader};
use super::{Kind, Lsn, Rmgr};

/// A place between two records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    /// Where the next record, or the page header before it, starts.
    pub next: Lsn,
    /// Where the record before it starts, if that is known.
    pub previous: Lsn,
}

/// Where one record lies. `end` is aligned, and for a segment switch is the segment's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub start: Lsn,
    pub end: Lsn,
}

/// Why a well-framed record is not valid.
#[derive(Clone, Copy, Debug)]
pub enum Rejected {
    Crc { stored: u32, computed: u32 },
    Malformed(Malformed),
}

impl From<Malformed> for Rejected {
    fn from(why: Malformed) -> Self {
        Self::Malformed(why)
    }
}

pub trait Records {
    /// One whole record, which may be changed in place. Its length and back-link are checked.
    fn record(&mut self, bytes: &mut [u8], span: Span) -> Result<(), Rejected>;

    /// Reading from `cursor` would give every byte from the next segment start on.
    fn segment(&mut self, _cursor: Cursor) {}
}

/// Bytes that are not valid WAL: damage, or the end of what was written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Invalid {
    /// The record that could not be read.
    pub record: Lsn,
    /// Where it went wrong: the record's start, a page's start, or the record's last byte.
    pub at: Lsn,
    pub reason: String,
    /// The last record that was valid.
    pub previous: Lsn,
    /// The record's CRC is right, so it was written like this and not cut short.
    pub intact: bool,
}

/// How far the page headers of an unfinished record have been checked.
#[derive(Clone, Copy)]
struct Progress {
    page: Lsn,
    missing: usize,
}

enum Extent {
    Ends(Lsn),
    /// A crash cut the record short, and WAL goes on at this page.
    Abandoned(Lsn),
    Wants(Lsn),
}

pub struct Framer {
    cluster: Cluster,
    /// Everything before this is final.
    done: Lsn,
    cursor: Cursor,
    /// Bytes before this belong to records that are not read, and are zeroed.
    lead_in_until: Lsn,
    /// The first record has not been found yet.
    seeking: bool,
    announced_segment: Lsn,
    progress: Option<Progress>,
    lifted_headers: Vec<u8>,
}

impl Framer {
    /// Starts at the page `from`. Without a cursor, the first record is the first that starts there.
    pub fn new(cluster: Cluster, from: Lsn, cursor: Option<Cursor>) -> Self {
        let start = cursor.unwrap_or(Cursor { next: from, previous: Lsn::NONE });
        Self {
            cluster,
            done: from,
            cursor: start,
            lead_in_until: start.next,
            seeking: cursor.is_none(),
            announced_segment: from,
            progress: None,
            lifted_headers: Vec::new(),
        }
    }

    /// The end of the bytes that are final. The next call to `walk` starts here.
    pub fn done(&self) -> Lsn {
        self.done
    }

    /// The place after the last record.
    pub fn cursor(&self) -> Cursor {
        self.cursor
    }

    /// Hands over each whole record in `bytes`, which start at `self.done()`.
    /// Returns the position that the bytes must reach before there is more to do.
    #[inline(always)]
    pub fn walk(&mut self, bytes: &mut [u8], records: &mut impl Records) -> Result<Lsn, Invalid> {
        let base = self.done;
        let limit = base + bytes.len();
        loop {
            if self.seeking || self.done < self.lead_in_until {
                match self.lead_in(&mut bytes[self.done - base..])? {
                    Some(wanted) => return Ok(wanted),
                    None => continue,
                }
            }
            // The padding after a segment switch is not checked, so it must not pass.
            let padded = self.cursor.next.min(limit);
            if self.done < padded {
                bytes[self.done - base..padded - base].fill(0);
            }
            self.done = padded;
            let mut start = self.cursor.next;
            if page::offset(start) == 0 {
                self.announce(start, records);
                let page = start;
                start += self.cluster.header_bytes(page);
                if start > limit {
                    return Ok(start);
                }
                if self.page(&bytes[page - base..], start, page)?.flags & CONTINUES != 0 {
                    return Err(self.invalid(start, page, "the page continues no record"));
                }
            }
            let page_end = page::floor(start) + PAGE_BYTES;
            let mut rest = &mut bytes[start - base..page_end.min(limit) - base];
            let mut crossing = None;
            // One call of `deliver` serves both kinds of record, so the hot code is inlined once.
            loop {
                let (record, end) = match Self::within_page(&mut rest) {
                    Some(record) => {
                        let end = start + record.len().next_multiple_of(8);
                        (record, end)
                    }
                    None if start == page_end => break,
                    None => match self.extent(&mut bytes[start - base..], start, records)? {
                        Extent::Wants(wanted) => return Ok(wanted),
                        Extent::Abandoned(page) => {
                            (self.cursor.next, self.done) = (page, page);
                            break;
                        }
                        Extent::Ends(end) => {
                            crossing = Some(start - base..end - base);
                            rest = &mut [];
                            (self.close_up(&mut bytes[start - base..end - base], start), end)
                        }
                    },
                };
                let delivered = self.deliver(record, Span { start, end }, records);
                if let Some(range) = crossing {
                    self.spread(&mut bytes[range], start);
                    delivered?;
                    break;
                }
                delivered?;
                if self.cursor.next != end {
                    break;
                }
                start = end;
            }
        }
    }

    /// Splits off the record at the front of `rest`, if all of it is there.
    #[inline(always)]
    fn within_page<'a>(rest: &mut &'a mut [u8]) -> Option<&'a mut [u8]> {
        let length = Fields(rest).take::<u32>().ok()? as usize;
        let padded = length.next_multiple_of(8);
        if length < HEADER_BYTES || padded > rest.len() {
            return None;
        }
        Some(&mut rest.split_off_mut(..padded)?[..length])
    }

    #[inline(always)]
    fn deliver(
        &mut self,
        record: &mut [u8],
        mut span: Span,
        records: &mut impl Records,
    ) -> Result<(), Invalid> {
        let done = span.end;
        let header = self.check_header(record, span.start)?;
        if header.rmgr == Rmgr::XLOG && header.kind() == Kind::SWITCH {
            span.end = self.cluster.segment_size.ceil(span.end);
        }
        if let Err(why) = records.record(record, span) {
            let padding = record.len().wrapping_neg() as u64 % 8;
            return Err(self.rejected(span.start, Lsn(done.0 - padding - 1), why));
        }
        self.cursor = Cursor { next: span.end, previous: span.start };
        self.done = done;
        Ok(())
    }

    #[inline(always)]
    fn check_header(&self, record: &[u8], start: Lsn) -> Result<RecordHeader, Invalid> {
        let header = RecordHeader::read(record).map_err(|why| self.invalid(start, start, why))?;
        if header.previous != self.cursor.previous || !header.rmgr.is_valid() {
            self.check_odd_header(header, start)?;
        }
        Ok(header)
    }

    #[cold]
    fn check_odd_header(&self, header: RecordHeader, start: Lsn) -> Result<(), Invalid> {
        let (found, expected) = (header.previous, self.cursor.previous);
        let reason = if !header.rmgr.is_valid() {
            format!("bad resource manager id {}", header.rmgr.0)
        } else if expected != Lsn::NONE {
            format!("bad back-link {found}, expected {expected}")
        } else if found >= start {
            format!("bad back-link {found}, which is not earlier")
        } else {
            return Ok(());
        };
        Err(self.invalid(start, start, reason))
    }

    #[cold]
    fn invalid(&self, record: Lsn, at: Lsn, reason: impl ToString) -> Invalid {
        let (reason, previous) = (reason.to_string(), self.cursor.previous);
        Invalid { record, at, reason, previous, intact: false }
    }

    #[cold]
    fn rejected(&self, record: Lsn, last_byte: Lsn, why: Rejected) -> Invalid {
        match why {
            Rejected::Crc { stored, computed } => {
                let reason = format!("bad CRC: stored {stored:08x}, computed {computed:08x}");
                self.invalid(record, last_byte, reason)
            }
            Rejected::Malformed(why) => {
                let reason = format!("malformed record: {why}");
                Invalid { intact: true, ..self.invalid(record, last_byte, reason) }
            }
        }
    }

    fn page(&self, bytes: &[u8], record: Lsn, page: Lsn) -> Result<PageHeader, Invalid> {
        self.cluster.check_page(bytes, page).map_err(|why| self.invalid(record, page, why))
    }

    #[inline]
    fn announce(&mut self, page: Lsn, records: &mut impl Records) {
        if self.cluster.segment_size.offset(page) == 0 && page > self.announced_segment {
            self.announced_segment = page;
            records.segment(self.cursor);
        }
    }

    /// Zeroes the lead-in on one page. Returns the position it needs, if `bytes` end too early.
    #[cold]
    fn lead_in(&mut self, bytes: &mut [u8]) -> Result<Option<Lsn>, Invalid> {
        let (base, page) = (self.done, page::floor(self.done));
        let limit = base + bytes.len();
        let from = base.max(page + self.cluster.header_bytes(page));
        let mut until = self.lead_in_until;
        let mut seeking = false;
        if from > limit {
            return Ok(Some(from));
        }
        // The pages after a segment switch have no headers.
        let is_padding = !self.seeking && bytes[..from - base].iter().all(|&byte| byte == 0);
        if base == page && !(is_padding && until >= page + PAGE_BYTES) {
            let header = self.page(bytes, page, page)?;
            if self.seeking {
                let continues = header.flags & CONTINUES != 0;
                let remaining = (header.remaining as usize).next_multiple_of(8);
                until = if continues { from + remaining } else { page };
                seeking = until > page + PAGE_BYTES;
            }
        }
        let end = until.min(page + PAGE_BYTES);
        if end > limit {
            return Ok(Some(end));
        }
        bytes[from.min(end) - base..end - base].fill(0);
        if self.seeking {
            (self.cursor.next, self.seeking) = (end, seeking);
        }
        self.done = end;
        Ok(None)
    }

    /// Follows the record at the front of `bytes` through its pages.
    #[inline(never)]
    fn extent(
        &mut self,
        bytes: &mut [u8],
        start: Lsn,
        records: &mut impl Records,
    ) -> Result<Extent, Invalid> {
        let limit = start + bytes.len();
        let Ok(length) = Fields(bytes).take::<u32>() else { return Ok(Extent::Wants(start + 8)) };
        let length = length as usize;
        if !(HEADER_BYTES..=MAX_RECORD_BYTES).contains(&length) {
            return Err(self.invalid(start, start, format_args!("bad record length {length}")));
        }
        let first_page = page::floor(start) + PAGE_BYTES;
        let room = first_page - start;
        let fresh = Progress { page: first_page, missing: length.saturating_sub(room) };
        let Progress { mut page, mut missing } = self.progress.take().unwrap_or(fresh);
        let mut end = start + length;
        while missing > 0 {
            self.announce(page, records);
            let data = page + self.cluster.header_bytes(page);
            let here = missing.min(page + PAGE_BYTES - data);
            if data <= limit {
                let header = self.page(&bytes[page - start..], start, page)?;
                if header.flags & OVERWRITES != 0 {
                    self.blank_torn(&mut bytes[..page - start], start);
                    return Ok(Extent::Abandoned(page));
                }
                if header.flags & CONTINUES == 0 || header.remaining as usize != missing {
                    let found = header.remaining;
                    let why = format!("the page continues {found} bytes, expected {missing}");
                    return Err(self.invalid(start, page, why));
                }
            }
            if data + here.next_multiple_of(8) > limit {
                self.progress = Some(Progress { page, missing });
                // The length is not trusted with memory until a second page has confirmed it.
                let confirmed = page > first_page || data <= limit;
                let wanted = if confirmed { missing.next_multiple_of(8) } else { 0 };
                return Ok(Extent::Wants(data + wanted));
            }
            (end, missing, page) = (data + here, missing - here, page + PAGE_BYTES);
        }
        let end = Lsn(end.0.next_multiple_of(8));
        Ok(if end > limit { Extent::Wants(end) } else { Extent::Ends(end) })
    }

    /// The pages that start inside `raw`, which starts at `start`: offset and header size.
    fn pages(
        &self,
        raw: &[u8],
        start: Lsn,
    ) -> impl DoubleEndedIterator<Item = (usize, usize)> + use<> {
        let (first, cluster) = (PAGE_BYTES - page::offset(start), self.cluster);
        let offsets = (first..raw.len()).step_by(PAGE_BYTES);
        offsets.map(move |offset| (offset, cluster.header_bytes(start + offset)))
    }

    /// Lifts the page headers out of `raw`, and returns the record that is left.
    #[inline(never)]
    fn close_up<'a>(&mut self, raw: &'a mut [u8], start: Lsn) -> &'a mut [u8] {
        self.lifted_headers.clear();
        for (offset, header_bytes) in self.pages(raw, start) {
            let target = offset - self.lifted_headers.len();
            self.lifted_headers.extend_from_slice(&raw[offset..offset + header_bytes]);
            raw.copy_within(offset + header_bytes..raw.len().min(offset + PAGE_BYTES), target);
        }
        let length = u32::from_le_bytes(raw.as_chunks().0[0]);
        &mut raw[..length as usize]
    }

    #[inline(never)]
    fn spread(&mut self, raw: &mut [u8], start: Lsn) {
        let mut lifted = self.lifted_headers.len();
        for (offset, header_bytes) in self.pages(raw, start).rev() {
            let (data, end) = (offset + header_bytes, raw.len().min(offset + PAGE_BYTES));
            raw.copy_within(data - lifted..end - lifted, data);
            lifted -= header_bytes;
            raw[offset..data].copy_from_slice(&self.lifted_headers[lifted..][..header_bytes]);
        }
    }

    /// A torn record may hold user data. A reader of the filtered WAL needs only its fixed header.
    #[cold]
    fn blank_torn(&self, raw: &mut [u8], start: Lsn) {
        let first_piece = raw.len().min(PAGE_BYTES - page::offset(start));
        raw[HEADER_BYTES.min(first_piece)..first_piece].fill(0);
        let mut header_left = HEADER_BYTES.saturating_sub(first_piece);
        for (offset, header_bytes) in self.pages(raw, start) {
            let keep = header_bytes + std::mem::take(&mut header_left);
            raw[offset + keep..offset + PAGE_BYTES].fill(0);
        }
    }
}
