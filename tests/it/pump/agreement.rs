//! Holds what walpump reads from the fixtures, and what it writes, to `pg_waldump`.

use walpump::wal::{Major, record};

use super::rig::{Spy, Wal};
use super::waldump::{between, drain, frames, holds, lines, waldump};
use crate::support::{each_major, fixture_dir, stdout_of, unpack_fixture};

#[test]
fn walker_parser_and_pg_waldump_agree_on_every_record() {
    each_major(|major| {
        let (records, dump) = (Wal::fixture(major).records(), lines(major, &unpack_fixture(major)));
        assert_eq!(records.len(), dump.len());
        for ((span, bytes), line) in records.iter().zip(&dump) {
            let (parsed, mut walked) = (record::parse(bytes).unwrap(), Vec::new());
            assert_eq!(record::walk(bytes, |block| walked.push(block)), Ok(parsed.layout));
            assert!(parsed.blocks.iter().map(|(block, ..)| block).eq(&walked));

            let header = parsed.header;
            assert_eq!((span.start, header.previous), (line.lsn, line.previous));
            assert_eq!((header.length, header.xid.0), (line.length, line.xid), "{line:?}");
            assert_eq!(header.rmgr.to_string(), line.rmgr);
            let blocks = walked.iter().map(|b| (b.id, b.locator.to_string(), b.number));
            assert_eq!(blocks.collect::<Vec<_>>(), line.blocks(), "{line:?}");
        }
    });
}

#[test]
fn the_report_counts_as_pg_waldump_does() {
    each_major(|major| {
        let drained = drain(&fixture_dir(major)).succeeds();
        drained.assert_report_is_complete();
        let stats = stdout_of(waldump(major, &unpack_fixture(major)).arg("--stats"));
        let stats = stats.replace(['(', ')'], " ");
        let mut total = (0, 0);
        for row in stats.lines().map(|row| row.split_whitespace().collect::<Vec<_>>()) {
            let [name, records, _, _, _, _, _, bytes, _] = row[..] else { continue };
            let (Ok(records), Ok(bytes)) = (records.parse(), bytes.parse()) else { continue };
            let ours = |key: &str| drained.report["rmgrs"][name][key].as_u64().unwrap_or(0);
            assert_eq!((ours("records"), ours("bytes")), (records, bytes), "{name}");
            total = (total.0 + records, total.1 + bytes);
        }
        let ours = |key: &str| drained.report[key].as_u64().unwrap();
        assert_eq!((ours("records"), ours("bytes")), total);
        assert_eq!(ours("to_shadow") + ours("to_decoder"), total.0);
    });
}

#[test]
fn pg_waldump_reads_all_output_and_finds_each_record_kept_or_a_noop() {
    each_major(|major| {
        let input = unpack_fixture(major);
        let drained = drain(&input).succeeds();
        stdout_of(waldump(major, &drained.out).arg("--quiet"));
        let (before, after) = (lines(major, &input), lines(major, &drained.out));
        assert!(frames(&before) == frames(&after));
        let mut noops = 0;
        for (before, after) in before.iter().zip(&after).filter(|(before, after)| before != after) {
            assert!(after.description.starts_with("NOOP"), "{before:?} became {after:?}");
            assert!(
                !["XLOG", "Transaction"].contains(&&*before.rmgr) || !before.blocks().is_empty()
            );
            noops += 1;
        }
        assert_eq!(drained.report["to_decoder"], noops);
    });
}

#[test]
fn the_ceiling_is_the_highest_xid_and_subtransactions_link_to_their_parents() {
    each_major(|major| {
        let dump = lines(major, &unpack_fixture(major));
        let (pumped, mut pump) = Wal::fixture(major).pump(Spy::full());
        assert_eq!(Some(pumped.tracker.xid_ceiling().0), dump.iter().map(|line| line.xid).max());
        let mut linked = 0;
        for commit in dump.iter().filter(|line| line.description.starts_with("COMMIT ")) {
            let subxids = between(&commit.description, "subxacts:", ';').unwrap_or_default();
            for subxid in subxids.split_whitespace().map(|xid| xid.parse::<u32>().unwrap()) {
                for (_, top, _) in pump.sink().records.iter().filter(|r| r.0.xid.0 == subxid) {
                    assert_eq!(top.0, commit.xid);
                    linked += 1;
                }
            }
        }
        assert!(linked > 70);
    });
}

#[test]
fn no_user_data_is_left_in_any_fixture_but_planner_statistics() {
    for major in Major::ALL {
        let input = unpack_fixture(major);
        let drained = drain(&input).succeeds();
        // ANALYZE copies common values to `pg_statistic`, which is a catalog.
        for (_, bytes) in Wal::read(&drained.out).records() {
            if memchr::memmem::find(&bytes, b"heap only").is_some() {
                assert_eq!(record::parse(&bytes).unwrap().blocks[0].0.locator.file.0, 2619);
            }
        }
        for text in ["from upstream", "then aborted", "a large object", "xxxxxxxx"] {
            assert!(holds(&input, text) && !holds(&drained.out, text), "{text} on {major}");
        }
    }
}
