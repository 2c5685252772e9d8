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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::wal::frame::{Framer, Records, Rejected};
    use crate::wal::{Major, SegmentSize, SystemId, Xid, record};

    impl Records for Vec<(Span, Vec<u8>)> {
        fn record(&mut self, bytes: &mut [u8], span: Span) -> Result<(), Rejected> {
            let parsed = record::parse(bytes)?;
            assert_eq!(parsed.header.crc, Portable.record(bytes));
            self.extend((parsed.header.kind() != Kind::NOOP).then(|| (span, parsed.main.to_vec())));
            Ok(())
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(48) })]

        /// The second writer leaves out some records, and pads so that the others keep their places.
        #[test]
        fn the_reader_finds_what_was_written_and_padding_keeps_positions(
            records in prop::collection::vec(
                (prop_oneof![30 => 0..300usize, 20 => 8000..8300usize, 1 => 0..3_000_000usize], 0..40u8),
                1..80,
            )
        ) {
            let segment_size = SegmentSize::new(1 << 20).unwrap();
            let cluster = Cluster { major: Major::V17, system: SystemId(7), segment_size };
            let cursor = Cursor { next: Lsn(1 << 20), previous: Lsn::NONE };
            let mut writers = [0; 2].map(|_| WalWriter::new(cluster, Timeline(1), cursor));
            let mut expected = [Vec::new(), Vec::new()];
            for (length, choice) in records {
                let (kind, length) = if choice == 1 { (Kind::SWITCH, 0) } else { (Kind::COMMIT, length) };
                let main = vec![choice; length];
                let record = record::build(kind, Xid(5), &[&main]);
                let span = writers[0].append(&record);
                expected[0].push((span, main.clone()));
                if choice % 2 == 0 {
                    while writers[1].pad_towards(span.start) {}
                    prop_assert_eq!(writers[1].append(&record), span);
                    expected[1].push((span, main));
                }
            }
            for (mut writer, expected) in writers.into_iter().zip(expected) {
                let mut found: Vec<(Span, Vec<u8>)> = Vec::new();
                Framer::new(cluster, cursor.next, None).walk(&mut writer.bytes, &mut found).unwrap();
                prop_assert!(found == expected);
            }
        }
    }
}
