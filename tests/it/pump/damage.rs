//! `walpump drain` tells the true end of WAL from damage.

use std::fs;

use walpump::source::segments::WalDir;
use walpump::wal::frame::Span;
use walpump::wal::page::{self, PAGE_BYTES};
use walpump::wal::{Lsn, Major};

use super::rig::{Spy, Wal};
use super::waldump::{drain, frames, holds, lines};
use crate::support::{Scratch, Walpump, each_major, fixture_dir, unpack_fixture};

const SEGMENT_BYTES: usize = 1 << 20;

/// Two full segments of short records.
fn busy() -> (Wal, Vec<Span>) {
    let wal = Wal::fixture(Major::V18);
    let wal = wal.slice(wal.start, wal.start + 2 * SEGMENT_BYTES);
    let spans = wal.records().into_iter().map(|(span, _)| span).collect();
    (wal, spans)
}

/// The first of three records that lie wholly in one page, at or after `from`.
fn followed_in_its_page(spans: &[Span], from: Lsn) -> Lsn {
    let fits = |run: &&[Span]| page::floor(run[0].start) == page::floor(run[2].end);
    spans.windows(3).filter(|run| run[0].start >= from).find(fits).unwrap()[0].start
}

/// `wal` must be refused at `at`, with the output up to there and no further.
#[track_caller]
fn assert_refused(wal: &Wal, at: Lsn, what: &str) {
    let dir = wal.write();
    let drained = drain(&dir);
    let error = &drained.outcome.stderr;
    assert_eq!(drained.outcome.status.code(), Some(3), "{what} at {at}: {error}");
    assert_eq!(error.lines().count(), 1, "{what}: {error}");
    assert!(error.contains(&at.to_string()) && error.contains(&wal.name_at(at)), "{what}: {error}");
    drained.assert_report_is_complete();
    assert!(drained.records() > 0);
    let out = Wal::read(&drained.out);
    assert!(out.bytes.iter().skip(at - out.start).all(|&byte| byte == 0), "{what}");
    assert_eq!(out.records().len(), drained.records(), "{what}");
    let input = WalDir::open(&dir).unwrap().read(wal.start, wal.bytes.len()).unwrap();
    assert!(input == wal.bytes, "{what}: the input was changed");
}

type Damage = (&'static str, fn(&mut [u8]));

const OF_RECORDS: [Damage; 9] = [
    ("CRC", |record| record[20] ^= 1),
    ("payload", |record| record[30] ^= 1),
    ("back-link", |record| record[8] ^= 8),
    ("resource manager", |record| record[17] = 100),
    ("zero length", |record| record[..4].fill(0)),
    ("longer length", |record| record[1] ^= 0x10),
    ("length past the page", |record| record[2] = 1),
    ("huge length", |record| record[3] = 0x3F),
    ("impossible length", |record| record[..4].fill(0xFF)),
];

const OF_PAGES: [Damage; 4] = [
    ("magic", |page| page[0] ^= 0x40),
    ("flags", |page| page[3] = 1),
    ("address", |page| page[9] ^= 0x20),
    ("continuation", |page| page[2] ^= 1),
];

#[test]
fn a_damaged_record_with_records_after_it_is_refused() {
    let (whole, spans) = busy();
    let last = followed_in_its_page(&spans, whole.start + SEGMENT_BYTES * 3 / 2);
    let written = spans.iter().rfind(|span| span.end <= page::floor(last) + PAGE_BYTES).unwrap();
    let truncated = whole.slice(whole.start, written.end);
    let mut zeroed = whole.clone();
    zeroed.tail(written.end).fill(0);
    let middle = followed_in_its_page(&spans, whole.start + SEGMENT_BYTES / 2);
    for (wal, at) in [(&whole, middle), (&whole, last), (&zeroed, last), (&truncated, last)] {
        for (what, damage) in OF_RECORDS {
            let mut wal = wal.clone();
            damage(wal.tail(at));
            assert_refused(&wal, at, what);
        }
    }
}

#[test]
fn a_damaged_page_is_refused() {
    let (whole, _) = busy();
    let pages = [40, 128, 200, 255].map(|number| whole.start + number * PAGE_BYTES);
    let zeroed: Damage = ("zeroed page", |page| page[..PAGE_BYTES].fill(0));
    let cases = pages.iter().flat_map(|&page| OF_PAGES.map(|damage| (page, damage)));
    for (page, (what, damage)) in cases.chain(pages[..3].iter().map(|&page| (page, zeroed))) {
        let mut wal = whole.clone();
        damage(wal.tail(page));
        assert_refused(&wal, page, what);
    }
}

#[test]
fn a_segment_of_another_cluster_is_refused() {
    let whole = Wal::fixture(Major::V18);
    for at in [whole.start + SEGMENT_BYTES, Lsn(whole.end().0 - SEGMENT_BYTES as u64)] {
        let mut wal = whole.clone();
        wal.tail(at)[24] ^= 1;
        assert_refused(&wal, at, "system identifier");
        wal.tail(at)[..SEGMENT_BYTES]
            .copy_from_slice(&Wal::fixture(Major::V15).bytes[..SEGMENT_BYTES]);
        assert_refused(&wal, at, "another major");
    }
}

#[test]
fn a_missing_or_short_segment_is_refused() {
    let wal = Wal::fixture(Major::V18);
    for (index, kept) in [(1, 0), (9, 0), (1, 100_000)] {
        let (dir, start) = (wal.write(), wal.start + index * SEGMENT_BYTES);
        let (name, end) = (wal.name_at(start), start + kept);
        match kept {
            0 => fs::remove_file(dir.join(&name)).unwrap(),
            _ => fs::write(dir.join(&name), wal.slice(start, end).bytes).unwrap(),
        }
        let drained = drain(&dir);
        assert_eq!(drained.records(), wal.slice(wal.start, end).records().len());
        drained.outcome.exits_with(3).says(&name).says(&end.to_string());
    }
}

#[test]
fn wal_may_end_at_any_byte_of_the_last_segment() {
    let (whole, spans) = busy();
    let filtered = whole.pump(Spy::lean()).0.bytes;
    let last_segment = whole.start + SEGMENT_BYTES;
    let splits_header = |span: &&Span| page::offset(span.start) == PAGE_BYTES - 8;
    let split = spans.iter().rfind(splits_header).unwrap().start;
    let plain = followed_in_its_page(&spans, last_segment + PAGE_BYTES);
    let around = [(last_segment, 50), (split, 60), (plain, 30)];
    let near = around.into_iter().flat_map(|(at, bytes)| (0..bytes).map(move |n| at + n));
    let dir = whole.write();
    for end in near.chain((0..SEGMENT_BYTES).step_by(99_991).map(|n| last_segment + n)) {
        assert!(end >= last_segment);
        for length in [end - last_segment, SEGMENT_BYTES] {
            let mut bytes = whole.slice(last_segment, end).bytes;
            bytes.resize(length, 0);
            fs::write(dir.join(whole.name_at(last_segment)), bytes).unwrap();
            let drained = drain(&dir);
            assert!(drained.outcome.status.success(), "{end}, {length}: {:?}", drained.outcome);
            // Zeros complete a record that ends in zeros.
            let complete = spans.partition_point(|span| span.end <= end);
            assert!((complete..=complete + 1).contains(&drained.records()), "{end}");
            let good = spans[drained.records() - 1].end - whole.start;
            assert!(Wal::read(&drained.out).bytes[..good] == filtered[..good], "{end}");
        }
    }
}

#[test]
fn wal_may_start_at_any_segment_and_the_leading_piece_is_blanked() {
    each_major(|major| {
        let (wal, dir) = (Wal::fixture(major), unpack_fixture(major));
        let (all, size) = (lines(major, &dir), wal.cluster.segment_size.bytes());
        for start in (size..wal.bytes.len()).step_by(size).map(|offset| wal.start + offset) {
            fs::remove_file(dir.join(wal.name_at(Lsn(start.0 - 1)))).unwrap();
            let drained = drain(&dir).succeeds();
            let expected = &all[all.partition_point(|line| line.lsn < start)..];
            assert!(frames(&lines(major, &drained.out)) == frames(expected), "from {start}");
            assert!(!holds(&drained.out, "xxxxxxxx"));
        }
    });
}

#[test]
fn stray_bytes_after_a_segment_switch_are_not_passed_on() {
    let mut wal = Wal::fixture(Major::V18);
    let last_page = page::floor(Lsn(wal.end().0 - 1));
    wal.tail(last_page)[..11].copy_from_slice(b"stray bytes");
    assert!(!holds(&drain(&wal.write()).succeeds().out, "stray bytes"));
}

#[test]
fn an_out_that_cannot_be_written_is_named() {
    let (input, out) = (fixture_dir(Major::V18), Scratch::new());
    let run = |out| Walpump::new("drain").arg(&input).option("--out", out).run();
    fs::write(out.join("file"), "").unwrap();
    run(out.join("file/out")).exits_with(1).says("file/out");

    let wal = Wal::fixture(Major::V18);
    let blocked = wal.name_at(wal.start + SEGMENT_BYTES);
    fs::create_dir(out.join(&blocked)).unwrap();
    run(out.to_path_buf()).exits_with(1).says("cannot write").says(&blocked);

    let copy = wal.write();
    Walpump::new("drain").arg(copy.path()).option("--out", copy.join(".")).run().exits_with(2);
    assert!(Wal::read(&copy).bytes == wal.bytes);
}
