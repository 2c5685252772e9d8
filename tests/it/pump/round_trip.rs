//! The WAL writer against our reader. The fuzz target `writer` shares this.

use walpump::wal::crc::{Crc, Portable};
use walpump::wal::frame::{Cursor, Framer, Records, Rejected, Span};
use walpump::wal::page::Cluster;
use walpump::wal::writer::WalWriter;
use walpump::wal::{Kind, Lsn, Major, SegmentSize, SystemId, Timeline, Xid, record};

#[derive(Default)]
struct Found(Vec<(Span, Vec<u8>)>);

impl Records for Found {
    fn record(&mut self, bytes: &mut [u8], span: Span) -> Result<(), Rejected> {
        let parsed = record::parse(bytes)?;
        assert_eq!(parsed.header.crc, Portable.record(bytes));
        self.0.extend((parsed.header.kind() != Kind::NOOP).then(|| (span, parsed.main.to_vec())));
        Ok(())
    }
}

/// Each record is the length of its data and a choice. A choice of 1 makes it a SWITCH.
///
/// A second writer leaves out the odd choices, and pads so that the others keep their places.
pub fn check(major: Major, records: impl IntoIterator<Item = (usize, u8)>) {
    let segment_size = SegmentSize::new(1 << 20).unwrap();
    let cluster = Cluster { major, system: SystemId(7), segment_size };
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
            assert_eq!(writers[1].append(&record), span);
            expected[1].push((span, main));
        }
    }
    for (mut writer, expected) in writers.into_iter().zip(expected) {
        let mut found = Found::default();
        Framer::new(cluster, cursor.next, None).walk(&mut writer.bytes, &mut found).unwrap();
        assert!(found.0 == expected);
    }
}
