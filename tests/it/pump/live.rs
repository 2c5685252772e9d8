//! `walpump drain` on WAL that a server has just written.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Stdio;

use walpump::source::segments::WalDir;
use walpump::wal::{Lsn, Major};

use super::rig::{Spy, Wal};
use super::waldump::{between, drain, frames, holds, lines};
use crate::support::{
    Scratch, Source, Stop, Walpump, each_major, files_in, newest, stdout_of, wait_until,
};

const SECRET: &str = "user-secret";
const SWITCH: &str = "SELECT pg_switch_wal();";

/// A source with 1 MiB segments that keeps them all.
fn keeping(major: Major) -> Source {
    let builder = Source::builder(major).initdb_arg("--wal-segsize=1");
    builder.setting("wal_keep_size", "1GB").setting("max_wal_size", "1GB").start()
}

fn next_segment(source: &Source) -> Lsn {
    let end: Lsn = source.sql(SWITCH).parse().unwrap();
    Lsn(end.0.next_multiple_of(1 << 20))
}

/// The WAL from `start` to a new segment switch.
fn wal_since(source: &Source, start: Lsn) -> Wal {
    let end = next_segment(source);
    Wal::read(&source.data_dir().join("pg_wal")).slice(start, end)
}

#[track_caller]
fn assert_filters(major: Major, input: &Path) {
    let drained = drain(input).succeeds();
    let expected = lines(major, input);
    assert!(!expected.is_empty() && frames(&lines(major, &drained.out)) == frames(&expected));
    assert!(!holds(&drained.out, SECRET));
}

#[test]
fn every_catalog_record_is_kept_and_no_other() {
    let rewrites = "VACUUM FULL pg_class; VACUUM FULL pg_attribute; REINDEX TABLE pg_index;
        CLUSTER pg_namespace USING pg_namespace_oid_index; VACUUM FULL pg_database;";
    let writes = |table: &str| {
        format!(
            "CREATE SCHEMA {table}; CREATE TABLE {table} (id serial PRIMARY KEY, v text);
            INSERT INTO {table} (v) SELECT '{SECRET}' FROM generate_series(1, 500);
            CREATE INDEX ON {table} (v); CHECKPOINT; UPDATE first SET v = v;"
        )
    };
    let files = "SELECT c.oid < 16384, CASE WHEN relisshared THEN '1664/0/' ELSE '1663/' || d.oid
        || '/' END || pg_relation_filenode(c.oid) FROM pg_class c, pg_database d
        WHERE datname = current_database() AND pg_relation_filenode(c.oid) IS NOT NULL
        AND c.oid NOT IN (2613, 2683)";
    // The planner's statistics count as user data.
    let statistics =
        "c.oid < 16384 AND c.oid NOT IN (2619, 2696, 2840, 2841, 3429, 3430, 3431, 3433)";
    let files = &files.replace("c.oid < 16384", statistics);
    each_major(|major| {
        let source = keeping(major);
        let start = next_segment(&source);
        source.sql(&format!("{rewrites} {} VACUUM FULL first;", writes("first")));
        let mut listed = source.sql(files);
        for strategy in ["wal_log", "file_copy"] {
            let create = format!("CREATE DATABASE {strategy} TEMPLATE app STRATEGY {strategy}");
            source.sql_in("postgres", &create);
            listed += &format!("\n{}", source.sql_in(strategy, &(writes("second") + files)));
        }
        let of = |kind| listed.lines().filter_map(|row| row.strip_prefix(kind)).collect();
        let (catalogs, tables): (BTreeSet<_>, BTreeSet<_>) = (of("t|"), of("f|"));

        let input = wal_since(&source, start).write();
        let drained = drain(&input).succeeds();
        let (before, after) = (lines(major, &input), lines(major, &drained.out));
        assert!(frames(&before) == frames(&after));
        let (mut moved, mut dropped) = (0, 0);
        for (before, after) in before.iter().zip(&after) {
            let Some((_, file, _)) = before.blocks().pop() else { continue };
            if catalogs.contains(&*file) {
                assert_eq!(before, after);
                let number: u32 = file.rsplit('/').next().unwrap().parse().unwrap();
                moved += u32::from(number >= 16384);
            } else if tables.contains(&*file) {
                assert!(after.description.starts_with("NOOP"), "{after:?}");
                dropped += 1;
            }
        }
        assert!(moved > 100 && dropped > 100, "{moved} and {dropped}");
        assert!(holds(&input, SECRET) && !holds(&drained.out, SECRET));
    });
}

#[test]
fn a_pg_wal_that_is_being_written_over_recycled_files_is_read_to_its_end() {
    let builder = Source::builder(newest()).initdb_arg("--wal-segsize=1");
    let source = builder.setting("max_wal_size", "1GB").setting("min_wal_size", "80MB").start();
    stdout_of(source.tool("pgbench").args(["--initialize", "--quiet"]));
    source.sql("CHECKPOINT");
    let script = source.socket_dir().join("long.sql");
    let message = format!("SELECT pg_logical_emit_message(true, '', repeat('{SECRET}', 3000))");
    fs::write(&script, message).unwrap();
    let mut pgbench = source.tool("pgbench");
    pgbench.args(["--no-vacuum", "--transactions=2000", "--builtin=tpcb-like@4", "--file"]);
    let mut pgbench = pgbench.arg(script).stdout(Stdio::null()).spawn().unwrap();
    let mut is_last = false;
    while !is_last {
        is_last = pgbench.try_wait().unwrap().is_some();
        let flushed = source.flush_lsn();
        let drained = drain(&source.data_dir().join("pg_wal")).succeeds();
        let (last, _) = Wal::read(&drained.out).records().pop().unwrap();
        assert!(last.end + 40_000 >= flushed && !holds(&drained.out, SECRET));
    }
    assert!(pgbench.wait().unwrap().success());
}

#[test]
fn pg_receivewal_output_is_read_to_the_end_of_its_partial_segment() {
    let source = keeping(newest());
    let methods = ["none", "gzip", "lz4"];
    for method in methods {
        source.sql(&format!("SELECT pg_create_physical_replication_slot('{method}', true)"));
    }
    source.sql(&format!("CREATE TABLE t AS SELECT '{SECRET}' FROM generate_series(1, 40000)"));
    let end = source.flush_lsn();
    source.sql("DROP TABLE t");
    let expected = lines(source.major(), &Wal::read(&source.data_dir().join("pg_wal")).write());
    for method in methods {
        let dir = Scratch::new();
        let mut receive = source.tool("pg_receivewal");
        receive.args(["--no-sync", "--slot", method, "--compress", method, "--directory"]);
        stdout_of(receive.arg(dir.path()).arg(format!("--endpos={end}")));
        assert!(files_in(&dir).pop().unwrap().extension().unwrap() == "partial");
        let drained = drain(&dir).succeeds();
        let records = Wal::read(&drained.out).records();
        assert!(records.len() > 40_000 && records[records.len() - 1].0.end > end);
        let from = expected.iter().skip_while(|line| line.lsn < records[0].0.start);
        assert!(from.zip(&records).all(|(line, (span, _))| line.lsn == span.start));
        assert!(!holds(&drained.out, SECRET));
    }
}

#[test]
fn wal_may_start_in_the_tail_of_a_segment_switch() {
    let source = keeping(newest());
    for bytes_before_boundary in [8, 16] {
        let mut start = Lsn::NONE;
        // A record of the server's own may get in between.
        wait_until("a switch straddles two segments", || {
            let end = source.sql(&format!(
                "DO $$ DECLARE room int; BEGIN LOOP
                    room := 1048576 - (pg_current_wal_insert_lsn() - '0/0') % 1048576;
                    EXIT WHEN room BETWEEN 1000 AND 3000;
                    PERFORM pg_logical_emit_message(false, 'p', repeat('x', 1000));
                END LOOP;
                PERFORM pg_logical_emit_message(false, 'p',
                    repeat('x', room - 55 - {bytes_before_boundary}));
                END $$; {SWITCH}"
            ));
            let end: Lsn = end.parse().unwrap();
            start = Lsn(end.0 >> 20 << 20);
            end - start == 40 + 24 - bytes_before_boundary
        });
        source.sql(&format!("SELECT pg_logical_emit_message(true, '', '{SECRET}')"));
        let wal = wal_since(&source, Lsn(start.0 - (1 << 20)));
        assert_filters(source.major(), &wal.write());

        let drained = drain(&wal.slice(start, wal.end()).write()).succeeds();
        let whole = Wal { bytes: wal.pump(Spy::lean()).0.bytes, ..wal };
        let [ours, expected] = [Wal::read(&drained.out), whole]
            .map(|filtered| filtered.slice(start + (1 << 20), wal.end()).bytes);
        assert!(ours == expected);
    }
}

#[test]
fn a_record_that_a_crash_abandoned_is_passed_over_and_blanked() {
    each_major(|major| {
        let source = keeping(major);
        let start = next_segment(&source);
        let message = format!("pg_logical_emit_message(true, '', repeat('{SECRET}', 300000))");
        let last = source.sql(&format!("CREATE TABLE t (); SELECT pg_walfile_name({message})"));
        source.stop(Stop::Immediate);
        let pg_wal = source.data_dir().join("pg_wal");
        fs::remove_file(pg_wal.join(last)).unwrap();
        assert!(!holds(&drain(&pg_wal).succeeds().out, SECRET));
        source.start();
        source.sql("INSERT INTO t DEFAULT VALUES");

        let wal = wal_since(&source, start);
        let input = wal.write();
        let dump = lines(major, &input);
        assert!(dump.iter().any(|line| line.description.starts_with("OVERWRITE_CONTRECORD")));
        assert_filters(major, &input);
        let (whole, _) = wal.pump(Spy::lean());
        for size in [7, 4099, 100_003] {
            let sizes = std::iter::repeat(size);
            assert!(wal.pump_from(wal.first_mark(), Spy::lean(), sizes).0 == whole, "{size}");
        }
        for mark in &whole.marks {
            let (resumed, _) = wal.pump_from(mark.clone(), Spy::lean(), std::iter::repeat(1 << 20));
            let from = wal.cluster.segment_size.ceil(mark.position());
            let filtered = &resumed.bytes[from - mark.read_from()..];
            assert!(filtered == &whole.bytes[from - wal.start..]);
        }
    });
}

#[test]
fn memory_stays_under_64_mib_plus_the_largest_record() {
    const RECORD_BYTES: usize = 150_000_000;
    let source = Source::builder(newest()).setting("wal_keep_size", "1GB").start();
    source.sql(&format!(
        "SELECT pg_logical_emit_message(true, '', repeat(repeat('x', 1000), {RECORD_BYTES} / 1000))
        FROM generate_series(1, 3)"
    ));
    // A crash abandons the last of them.
    source.stop(Stop::Immediate);
    let (pg_wal, out) = (source.data_dir().join("pg_wal"), Scratch::new());
    let last = WalDir::open(&pg_wal).unwrap();
    fs::remove_file(last.path_at(last.start() + (last.expected_bytes() as usize - 1)).unwrap())
        .unwrap();
    source.start();
    for arguments in [vec![], vec![Path::new("--out"), &out]] {
        let mut running = Walpump::new("drain").arg(&pg_wal).args(arguments).spawn();
        // `getrusage` would count the memory that this process had when it started the child.
        let (status, mut peak) = (format!("/proc/{}/status", running.pid()), 0);
        while running.is_running() {
            let status = fs::read_to_string(&status).unwrap_or_default();
            peak = between(&status, "VmHWM:", 'k').map_or(peak, |kib| kib.parse().unwrap());
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        running.wait().succeeds();
        assert!((RECORD_BYTES..RECORD_BYTES + (64 << 20)).contains(&(peak << 10)), "{peak} KiB");
    }
}
