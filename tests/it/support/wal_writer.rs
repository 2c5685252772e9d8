//! Writes WAL that no server did: any records, in sound pages and under right CRCs.
//!
//! The fuzz targets share this file.

use walpump::wal::crc::{Crc, Portable};
use walpump::wal::page::{self, CONTINUES, Cluster, LONG, LONG_HEADER_BYTES, PAGE_BYTES};
use walpump::wal::record::HEADER_BYTES;
use walpump::wal::{Locator, Lsn, Rmgr, Xid};

pub struct WalWriter {
    pub cluster: Cluster,
    /// The start of a page.
    pub start: Lsn,
    pub bytes: Vec<u8>,
    previous: Lsn,
}

/// What follows a record's fixed header. A subtransaction's first record names its `top`.
pub fn record_body(top: Xid, block: Option<(Locator, &[u8])>, main: &[u8]) -> Vec<u8> {
    let (mut body, data) = (Vec::new(), block.map_or(&[][..], |(_, data)| data));
    if let Some((Locator { tablespace, database, file }, _)) = block {
        body.extend([0, if data.is_empty() { 0 } else { 0x20 }]);
        body.extend(u16::try_from(data.len()).unwrap().to_le_bytes());
        body.extend([tablespace.0, database.0, file.0, 0].map(u32::to_le_bytes).as_flattened());
    }
    if top.is_some() {
        body.push(252);
        body.extend(top.0.to_le_bytes());
    }
    body.push(254);
    [&body, &(main.len() as u32).to_le_bytes()[..], data, main].concat()
}

impl WalWriter {
    pub fn new(cluster: Cluster, start: Lsn) -> Self {
        Self { cluster, start, bytes: Vec::new(), previous: Lsn::NONE }
    }

    pub fn end(&self) -> Lsn {
        self.start + self.bytes.len()
    }

    pub fn record(&mut self, rmgr: Rmgr, info: u8, xid: Xid, body: &[u8]) {
        let mut record = self.header(HEADER_BYTES + body.len(), rmgr, info, xid);
        record.extend(body);
        Portable.seal(Portable.body(&record), &mut record);
        self.previous = self.lay(&record, record.len());
        self.pad_to(Lsn(self.end().0.next_multiple_of(8)));
    }

    /// Only the first `pages` of a record that says it has `length` bytes, which must fill them.
    pub fn unfinished(&mut self, length: usize, pages: usize) {
        let end = page::floor(self.end()) + pages * PAGE_BYTES;
        let mut record = self.header(length, Rmgr::MESSAGE, 0, Xid::NONE);
        record.resize(pages * PAGE_BYTES, 1);
        self.lay(&record, length);
        self.bytes.truncate(end - self.start);
    }

    pub fn pad_to(&mut self, end: Lsn) {
        self.bytes.resize(end - self.start, 0);
    }

    /// Call it only at the end of a page.
    pub fn page_header(&mut self, flags: u16, remaining: usize) {
        let (page, cluster) = (self.end(), self.cluster);
        let length = cluster.header_bytes(page);
        let fields: [&[u8]; 8] = [
            &cluster.major.page_magic().to_le_bytes(),
            &(flags | if length == LONG_HEADER_BYTES { LONG } else { 0 }).to_le_bytes(),
            &1u32.to_le_bytes(),
            &page.0.to_le_bytes(),
            &(remaining as u64).to_le_bytes(),
            &cluster.system.0.to_le_bytes(),
            &(cluster.segment_size.bytes() as u32).to_le_bytes(),
            &(PAGE_BYTES as u32).to_le_bytes(),
        ];
        self.bytes.extend(&fields.concat()[..length]);
    }

    fn header(&self, length: usize, rmgr: Rmgr, info: u8, xid: Xid) -> Vec<u8> {
        let words = [length as u32, xid.0].map(u32::to_le_bytes);
        [words.as_flattened(), &self.previous.0.to_le_bytes(), &[info, rmgr.0], &[0; 6]].concat()
    }

    /// Returns where the record starts.
    fn lay(&mut self, mut record: &[u8], mut remaining: usize) -> Lsn {
        if page::offset(self.end()) == 0 {
            self.page_header(0, 0);
        }
        let start = self.end();
        loop {
            let piece;
            (piece, record) =
                record.split_at(record.len().min(PAGE_BYTES - page::offset(self.end())));
            self.bytes.extend(piece);
            remaining -= piece.len();
            if record.is_empty() {
                return start;
            }
            self.page_header(CONTINUES, remaining);
        }
    }
}
