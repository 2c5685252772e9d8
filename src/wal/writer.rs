//! Lays records out in pages, as a server would. It is the inverse of `frame`.

use zerocopy::{FromZeros, IntoBytes};

use super::crc::{Crc, Portable};
use super::frame::{Cursor, Span};
use super::page::{self, CONTINUES, Cluster, LONG, LONG_HEADER_BYTES, LongHeader, PAGE_BYTES};
use super::record::{HEADER_BYTES, RecordHeader};
use super::{Kind, Lsn, Timeline, noop};

/// Padding is cut into records of about this size.
const PADDING_BYTES: usize = 1 << 20;

pub struct WalWriter {
    cluster: Cluster,
    timeline: Timeline,
    cursor: Cursor,
    /// What has been laid out and not yet taken. It ends at the cursor.
    pub bytes: Vec<u8>,
}

impl WalWriter {
    pub fn new(cluster: Cluster, timeline: Timeline, cursor: Cursor) -> Self {
        Self { cluster, timeline, cursor, bytes: Vec::new() }
    }

    pub fn end(&self) -> Lsn {
        self.cursor.next
    }

    /// Appends a whole record, with a new back-link and CRC.
    pub fn append(&mut self, record: &[u8]) -> Span {
        let mut header = RecordHeader::read(record).expect("a record has a header");
        header.previous = self.cursor.previous;
        Portable.seal(Portable.body(record), header.as_mut_bytes());
        let (start, mut remaining) = (self.cluster.record_start(self.end()), record.len());
        for mut part in [header.as_bytes(), &record[HEADER_BYTES..]] {
            while !part.is_empty() {
                if page::offset(self.end()) == 0 {
                    self.begin_page(if remaining < record.len() { remaining } else { 0 });
                }
                let piece;
                let room = PAGE_BYTES - page::offset(self.end());
                (piece, part) = part.split_at(part.len().min(room));
                self.push(piece);
                remaining -= piece.len();
            }
        }
        self.zero_until(match header.kind() {
            Kind::SWITCH => self.cluster.segment_size.ceil(self.end()),
            _ => Lsn(self.end().0.next_multiple_of(8)),
        });
        self.cursor.previous = start;
        Span { start, end: self.end() }
    }

    /// Fills a new segment up to `start` as if with the rest of a record, so that one can begin there.
    pub fn begin_at(&mut self, start: Lsn) {
        let (cluster, first) = (self.cluster, self.end());
        let pages = (first.0..start.0).step_by(PAGE_BYTES).map(Lsn);
        let rooms = pages.map(|page| start.min(page + PAGE_BYTES) - cluster.record_start(page));
        let mut remaining = rooms.clone().sum();
        for room in rooms {
            self.begin_page(remaining);
            self.zero_until(self.end() + room);
            remaining -= room;
        }
    }

    /// Appends one NOOP on the way to `target`. False: WAL is there already.
    ///
    /// The gap must be one that whole records once filled, so that the last NOOP fits exactly.
    pub fn pad_towards(&mut self, target: Lsn) -> bool {
        let (mut at, mut room) = (self.end(), 0);
        while at < target && room < 2 * PADDING_BYTES {
            let next = target.min(page::floor(at) + PAGE_BYTES);
            room += next - self.cluster.record_start(at);
            at = next;
        }
        if room > 0 {
            let mut padding = vec![0; if at < target { PADDING_BYTES } else { room }];
            RecordHeader::set_length(&mut padding);
            noop::blank(&mut padding);
            self.append(&padding);
        }
        room > 0
    }

    fn begin_page(&mut self, remaining: usize) {
        let (address, mut header) = (self.end(), LongHeader::new_zeroed());
        let length = self.cluster.header_bytes(address);
        let flag = |applies, flag| if applies { flag } else { 0 };
        header.page.magic = self.cluster.major.page_magic();
        header.page.flags =
            flag(remaining > 0, CONTINUES) | flag(length == LONG_HEADER_BYTES, LONG);
        (header.page.timeline, header.page.address) = (self.timeline, address);
        (header.page.remaining, header.system) = (remaining as u32, self.cluster.system);
        header.segment_bytes = self.cluster.segment_size.bytes() as u32;
        header.page_bytes = PAGE_BYTES as u32;
        self.push(&header.as_bytes()[..length]);
    }

    fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        self.cursor.next += bytes.len();
    }

    fn zero_until(&mut self, end: Lsn) {
        self.bytes.resize(self.bytes.len() + (end - self.end()), 0);
        self.cursor.next = end;
    }
}
