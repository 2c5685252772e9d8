//! Fixture records with changed bytes under a right CRC.

use std::cell::Cell;
use std::iter::repeat;

use proptest::prelude::*;
use proptest::sample::Index;
use walpump::wal::crc::{Crc, Portable};
use walpump::wal::record::{self, HEADER_BYTES, RecordHeader};
use walpump::wal::{Kind, Major};

use super::rig::{Raw, Spy, Wal, seeded};
use crate::support::{each_major, pg_tool};

/// Records of one kind each, so that a rare kind is picked as often as a common one.
fn by_kind(wal: &Wal) -> Vec<Vec<Raw>> {
    let kind = |(_, bytes): &Raw| RecordHeader::read(bytes).unwrap().kind();
    let mut records = wal.records();
    records.retain(|raw| kind(raw) != Kind::SWITCH && raw.1.len() < 1 << 16);
    records.sort_by_key(|raw| kind(raw).index());
    records.chunk_by(|a, b| kind(a) == kind(b)).map(<[Raw]>::to_vec).collect()
}

fn mutants(kinds: &[Vec<Raw>]) -> impl Strategy<Value = Raw> {
    // The operation, the resource manager, and the headers and first fields after them.
    let offset = prop_oneof![1 => 16..18usize, 8 => HEADER_BYTES..HEADER_BYTES + 48];
    let flip = prop_oneof![(0..8u8).prop_map(|bit| 1 << bit), 1..=u8::MAX];
    let flips = prop::collection::vec((offset, flip), 1..3);
    (any::<[Index; 2]>(), flips).prop_map(|([kind, which], flips)| {
        let (span, mut bytes) = which.get(kind.get::<Vec<Raw>>(kinds)).clone();
        for (offset, flip) in flips {
            let offset = offset.min(bytes.len() - 1);
            bytes[offset] ^= flip;
        }
        Portable.seal(Portable.body(&bytes), &mut bytes);
        (span, bytes)
    })
}

#[test]
fn both_paths_treat_a_mutant_alike_and_reject_what_the_parser_rejects() {
    for wal in Major::ALL.map(Wal::fixture) {
        let (kinds, rejected) = (by_kind(&wal), Cell::new(0));
        let check = |mutant: Raw| {
            let parsed = record::parse(&mutant.1).map(|parsed| parsed.layout);
            prop_assert_eq!(record::walk(&mutant.1, drop), parsed);
            let (mut pages, mark) = wal.around(&mutant);
            pages.patch(mutant.0.start, &mutant.1);
            let [lean, full] = [Spy::lean(), Spy::full()]
                .map(|sink| pages.pump_from(mark.clone(), sink, repeat(usize::MAX)).0);
            prop_assert_eq!(&lean.result, &full.result);
            prop_assert!(lean.bytes == full.bytes && lean.tracker == full.tracker);
            if let Err(why) = parsed {
                let invalid = lean.result.unwrap_err();
                prop_assert_eq!(invalid.record, mutant.0.start);
                prop_assert!(invalid.reason.contains(why.0) || invalid.reason.contains("manager"));
                rejected.set(rejected.get() + 1);
            }
            Ok(())
        };
        seeded(1500).run(&mutants(&kinds), check).unwrap();
        assert!((150..1350).contains(&rejected.get()), "{rejected:?}");
    }
}

#[test]
fn the_parser_accepts_exactly_the_mutants_that_pg_waldump_accepts() {
    each_major(|major| {
        let wal = Wal::fixture(major);
        let (kinds, dir) = (by_kind(&wal), wal.write());
        let check = |mutant: Raw| {
            let (mut pages, _) = wal.around(&mutant);
            pages.patch(mutant.0.start, &mutant.1);
            pages.overwrite_in(&dir);
            let mut waldump = pg_tool(major, "pg_waldump");
            waldump.args(["--quiet", "--limit=1", "--path"]).arg(dir.path());
            let output = waldump.arg(format!("--start={}", mutant.0.start)).output().unwrap();
            wal.around(&mutant).0.overwrite_in(&dir);
            let parsed = record::parse(&mutant.1);
            let accepted = parsed.is_ok_and(|parsed| parsed.header.rmgr.is_valid());
            prop_assert_eq!(accepted, output.status.success(), "{:?}", output);
            Ok(())
        };
        seeded(100).run(&mutants(&kinds), check).unwrap();
    });
}
