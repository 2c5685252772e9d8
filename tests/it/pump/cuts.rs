//! Where chunks end, and where a pump starts, change nothing.

use std::iter::{once, repeat, repeat_n};

use proptest::prelude::*;
use walpump::pump::Mark;
use walpump::wal::page::{self, PAGE_BYTES};
use walpump::wal::record::RecordHeader;
use walpump::wal::{Kind, Major};

use super::rig::{Spy, Wal, seeded};

/// A few pages each: a segment boundary, a switch, and records of many lengths.
fn stretches() -> [Wal; 3] {
    let wal = Wal::fixture(Major::V17);
    let records = wal.records();
    let is_switch = |bytes| RecordHeader::read(bytes).unwrap().kind() == Kind::SWITCH;
    let (switch, _) = records.iter().find(|(_, bytes)| is_switch(bytes)).unwrap();
    let (size, end) = (wal.cluster.segment_size.bytes(), switch.end + PAGE_BYTES);
    let pages = |from| wal.slice(wal.start + from, wal.start + from + 4 * PAGE_BYTES);
    [pages(0), pages(size - 2 * PAGE_BYTES), wal.slice(page::floor(switch.start), end)]
}

#[test]
fn chunks_of_every_small_size_change_nothing() {
    for wal in stretches() {
        let (whole, mut whole_pump) = wal.pump(Spy::full());
        assert!(whole.result.is_ok() && !whole.counters.is_empty());
        for size in 1..=100 {
            // The middle of a switch's padding is of no interest.
            let leap = wal.bytes.len().saturating_sub(4 * PAGE_BYTES) / PAGE_BYTES;
            let sizes = repeat_n(size, 2 * PAGE_BYTES / size);
            let sizes = sizes.chain(repeat_n(PAGE_BYTES, leap)).chain(repeat(size));
            let (cut, mut pump) = wal.pump_from(wal.first_mark(), Spy::full(), sizes);
            assert!(cut == whole && pump.sink() == whole_pump.sink(), "chunks of {size}");
        }
    }
}

#[test]
fn one_cut_at_any_byte_near_a_segment_boundary_changes_nothing() {
    let [_, wal, _] = stretches();
    let (whole, _) = wal.pump(Spy::lean());
    for first in 2 * PAGE_BYTES - 300..2 * PAGE_BYTES + 300 {
        let sizes = once(first).chain(repeat(usize::MAX));
        assert!(wal.pump_from(wal.first_mark(), Spy::lean(), sizes).0 == whole, "cut at {first}");
    }
}

#[test]
fn random_chunks_change_nothing() {
    for wal in Major::ALL.map(Wal::fixture) {
        let (whole, _) = wal.pump(Spy::lean());
        let size = prop_oneof![1..64usize, 1..3 * PAGE_BYTES, 1..1usize << 18];
        let check = |sizes: Vec<usize>| {
            let sizes = sizes.into_iter().cycle();
            prop_assert!(wal.pump_from(wal.first_mark(), Spy::lean(), sizes).0 == whole);
            Ok(())
        };
        seeded(4).run(&prop::collection::vec(size, 50), check).unwrap();
    }
}

#[test]
fn a_start_at_any_saved_mark_gives_the_same_bytes() {
    for wal in Major::ALL.map(Wal::fixture) {
        let (whole, _) = wal.pump(Spy::lean());
        assert!(whole.marks.len() >= 2);
        for mark in &whole.marks {
            let saved: Mark = postcard::from_bytes(&postcard::to_stdvec(mark).unwrap()).unwrap();
            let (resumed, _) = wal.pump_from(saved, Spy::lean(), repeat(usize::MAX));
            let from = wal.cluster.segment_size.ceil(mark.position());
            let filtered = &resumed.bytes[from - mark.read_from()..];
            assert!(filtered == &whole.bytes[from - wal.start..], "{:?}", mark.cursor);
            assert!(resumed.tracker == whole.tracker);
        }
    }
}
