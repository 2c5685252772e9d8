//! Which transactions are emitted, and when: savepoints, two-phase commit, crashes and spills.

use std::fs;

use super::attached;
use crate::support::{Follower, Line, Source, Stop, each_major, files_below, newest};

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, v text);";

const SAVEPOINTS: &str = "
BEGIN;
INSERT INTO t VALUES (1, 'a');
SAVEPOINT s; ALTER TABLE t ADD COLUMN w int; INSERT INTO t VALUES (2, 'no', 0); ROLLBACK TO s;
DO $$ BEGIN FOR i IN 1..100 LOOP
    BEGIN UPDATE t SET v = i::text; PERFORM 1 / (i % 10); EXCEPTION WHEN others THEN NULL; END;
END LOOP; END $$;
RELEASE s;
-- The outer savepoint writes nothing itself, so no record says whose it is.
SAVEPOINT silent; SAVEPOINT s; INSERT INTO t VALUES (3, 'no'); RELEASE s; ROLLBACK TO silent;
UPDATE t SET v = 'last';
COMMIT;";

#[test]
fn rolled_back_savepoints_vanish_and_prepared_rows_wait_for_their_commit() {
    each_major(|major| {
        let source = Source::builder(major).setting("track_commit_timestamp", "on").start();
        source.sql(TABLE);
        let follower = attached(&source);
        source.sql(SAVEPOINTS);
        source.sql(
            "CREATE TABLE gone (x int);
             BEGIN; INSERT INTO t VALUES (4, 'prepared'); DROP TABLE gone; PREPARE TRANSACTION 'a';
             BEGIN; INSERT INTO t VALUES (5, 'no'); PREPARE TRANSACTION 'b';",
        );
        let mut unfinished = source.session();
        unfinished.run("BEGIN; SAVEPOINT s; INSERT INTO t VALUES (6, 'no')");
        source.sql("SELECT pg_switch_wal(); CHECKPOINT; INSERT INTO t VALUES (7, 'before')");
        let until = source.flush_lsn();
        source.sql("INSERT INTO t VALUES (8, 'after')");

        follower.command().option("--until-lsn", until.to_string()).run().succeeds();
        let updates = (1..=100).filter(|i| i % 10 != 0).map(|i| format!("update t 1,{i}"));
        let mut expected = vec!["insert t 1,a".to_owned()];
        expected.extend(updates.chain(["update t 1,last", "insert t 7,before"].map(String::from)));
        assert_eq!(follower.changes().of("t").row_summaries(), expected);

        source.stop(Stop::Immediate);
        source.start();
        source.sql("CHECKPOINT; COMMIT PREPARED 'a'; ROLLBACK PREPARED 'b'");
        source.sql("INSERT INTO t VALUES (6, 'yes'); SELECT pg_switch_wal(); CHECKPOINT");
        source.sql("SELECT pg_switch_wal(); CHECKPOINT");
        follower.catch_up();
        expected.extend(["8,after", "4,prepared", "6,yes"].map(|row| format!("insert t {row}")));
        let changes = follower.changes().of("t");
        assert_eq!(changes.row_summaries(), expected);
        follower.assert_equals_source();

        let prepared = changes.lines.iter().find(|line| line["new"]["id"] == 4).unwrap();
        assert_eq!(
            source.sql("SELECT xmin, pg_xact_commit_timestamp(xmin) FROM t WHERE id = 4"),
            format!("{}|{}", prepared["xid"], prepared.text("commit_time"))
        );
        let slot = source.sql("SELECT restart_lsn FROM pg_replication_slots");
        assert!(until < slot.parse().unwrap(), "a lost transaction holds the slot at {slot}");
    });
}

#[test]
fn xids_and_oids_may_wrap() {
    each_major(|major| {
        let source = Source::builder(major).near_wraparound(26, 1, 26).start();
        source.sql(TABLE);
        let (follower, mut open) = (attached(&source), source.session());
        open.run("BEGIN; INSERT INTO t VALUES (1, 'kept'); SAVEPOINT s; INSERT INTO t VALUES (2)");
        for n in 0..15 {
            source.sql(&format!(
                "CREATE TABLE u{n} (id int PRIMARY KEY, v text);
                 INSERT INTO u{n} SELECT {n}, string_agg(md5(g::text), '') FROM generate_series(1, 200) g;
                 CHECKPOINT; {}",
                if n % 2 == 0 { format!("DROP TABLE u{n}") } else { String::new() }
            ));
        }
        open.run(
            "SAVEPOINT r; INSERT INTO t VALUES (3); ROLLBACK TO s; INSERT INTO t VALUES (4, 'kept');
             SAVEPOINT r; INSERT INTO t VALUES (5); ROLLBACK TO r; COMMIT",
        );
        follower.catch_up();
        let changes = follower.changes();
        assert_eq!(changes.of("t").row_summaries(), ["insert t 1,kept", "insert t 4,kept"]);
        for key in ["xid", "oid"] {
            let is_high = |line: &Line| line[key].as_u64().unwrap() > 1 << 31;
            assert!(changes.lines.iter().any(is_high) && !changes.lines.iter().all(is_high));
        }
        follower.assert_equals_source();
    });
}

#[test]
fn a_large_transaction_passes_in_bounded_memory_and_leaves_no_file() {
    let source = Source::new(newest());
    source.sql(TABLE);
    let follower = Follower::to_file(&source);
    let mut running = follower.spawn();
    let rows = |first: u32, count: u32| {
        let last = first + count - 1;
        format!(
            "INSERT INTO t SELECT g, repeat('x', 1900) FROM generate_series({first}, {last}) g;"
        )
    };
    let process = format!("/proc/{}", running.pid());
    let spill_files = || {
        let open = fs::read_dir(format!("{process}/fd")).unwrap();
        let paths = open.filter_map(|fd| fs::read_link(fd.ok()?.path()).ok());
        paths.filter(|path| path.to_string_lossy().ends_with("(deleted)")).count()
    };
    let mut session = source.session();
    session.run(&format!("BEGIN; {} SAVEPOINT a; {}", rows(0, 1000), rows(1000, 110_000)));
    running.wait_until("it spills", |_| spill_files() > 0);
    session.run(&format!(
        "ROLLBACK TO a; {} SAVEPOINT b; {} ROLLBACK TO b; {} SAVEPOINT c; {} ROLLBACK TO c; COMMIT",
        rows(1000, 500),
        rows(200_000, 30_000),
        rows(1500, 500),
        rows(300_000, 10),
    ));
    running.wait_until("the spill file is closed", |_| spill_files() == 0);
    assert!(running.peak_mib() < 190, "{} MiB", running.peak_mib());
    running.terminate().succeeds();

    follower.catch_up();
    assert_eq!(follower.changes().row_summaries().len(), 2000);
    follower.assert_equals_source();
    let is_temporary = |file: &std::path::PathBuf| file.to_string_lossy().contains("/.tmp");
    assert_eq!(files_below(&follower.state()).into_iter().find(is_temporary), None);
}
