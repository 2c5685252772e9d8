//! WAL that lacks rows: written below `wal_level = logical`, or read from inside a transaction.

use std::fs;
use std::path::{Path, PathBuf};

use walpump::catalog::{DescriptorLog, Entry, Event, LOG_FILE, LogContents};
use walpump::wal::{Major, Oid};

use super::attached;
use crate::clickhouse::{follow, oracle};
use crate::support::{
    Changes, ClickHouse, Follower, Outcome, Scratch, Source, Stop, Walpump, each_major, files_in,
    newest,
};

const T: &str = "CREATE TABLE t (id int PRIMARY KEY, a text, b text);";
const RESYNC: &str = "run `walpump resync --state ";

fn keeping_wal(major: Major) -> Source {
    Source::builder(major).setting("wal_keep_size", "1GB").start()
}

fn restart_at(source: &Source, level: &str) {
    source.sql(&format!("ALTER SYSTEM SET wal_level = {level}"));
    source.restart();
}

/// Starts a new segment, and returns its name.
fn switch(source: &Source) -> String {
    source.sql(
        "SELECT pg_logical_emit_message(false, '', ''), pg_switch_wal() \\gset
         SELECT pg_walfile_name(pg_current_wal_insert_lsn())",
    )
}

fn log_of(follower: &Follower) -> PathBuf {
    follower.state().join(LOG_FILE)
}

fn edited_log(follower: &Follower, dir: &Path, edit: impl FnOnce(&mut Vec<Entry>)) -> PathBuf {
    let (path, mut contents) = (dir.join(LOG_FILE), LogContents::read(&log_of(follower)).unwrap());
    edit(&mut contents.entries);
    DescriptorLog::create(&path, contents.header).unwrap();
    DescriptorLog::open(&path).unwrap().head().append_together(contents.entries).unwrap();
    path
}

/// Drains the source's segments from the one named `first` on.
fn drain(source: &Source, first: &str, log: &Path) -> Outcome {
    let dir = Scratch::new();
    for segment in files_in(&source.data_dir().join("pg_wal")) {
        let name = segment.file_name().unwrap().to_str().unwrap();
        if name.len() == 24 && name >= first {
            fs::hard_link(&segment, dir.join(name)).unwrap();
        }
    }
    Walpump::new("drain").arg(&*dir).option("--descriptors", log).run()
}

fn rows(outcome: &Outcome) -> Vec<String> {
    Changes::parse(&outcome.stdout).row_summaries()
}

fn until_current(follower: &Follower) -> Outcome {
    follower.command().option("--until-lsn", "current").run()
}

fn resync(follower: &Follower) {
    Walpump::new("resync").option("--state", follower.state()).arg("--yes").run().succeeds();
    follower.catch_up();
}

#[test]
fn a_lowered_wal_level_stops_runs_and_drains_at_its_record() {
    each_major(|major| {
        let source = keeping_wal(major);
        source.sql(T);
        let follower = Follower::to_file(&source).with_load();
        follower.catch_up();
        source.sql("INSERT INTO t VALUES (1, 'a', 'b')");
        restart_at(&source, "replica");
        let deletes = switch(&source);
        source.sql("DELETE FROM t");
        let inserts = switch(&source);
        source.sql(
            "INSERT INTO t VALUES (2, 'a', 'b');
             ALTER TABLE t RENAME a TO c; ALTER TABLE t RENAME b TO a; ALTER TABLE t RENAME c TO b",
        );
        until_current(&follower).exits_with(3).says("SET wal_level = logical").says(RESYNC);
        restart_at(&source, "logical");
        source.sql("INSERT INTO t VALUES (3, 'b', 'a')");
        let streamed = || follower.changes().only(|line| !line["xid"].is_null()).row_summaries();
        for _ in 0..2 {
            until_current(&follower).exits_with(3).says("wal_level is replica at 0/").says(RESYNC);
            assert_eq!(streamed(), ["insert t 1,a,b"]);
        }
        let drained = drain(&source, "", &log_of(&follower)).exits_with(3).says("is replica at 0/");
        assert_eq!(rows(&drained), ["insert t 1,a,b"]);
        // The shadow can get ahead of the decoder. A drain may then start after that record.
        let (scratch, at) = (Scratch::new(), source.flush_lsn());
        let covered = Entry { at, database: Oid::NONE, event: Event::Covered };
        let ahead = edited_log(&follower, &scratch, |entries| entries.push(covered));
        drain(&source, &deletes, &ahead).exits_with(3).says("the commit at").says("below logical");
        drain(&source, &inserts, &ahead).exits_with(3).says("public.t but has no row");

        resync(&follower);
        source.sql("INSERT INTO t VALUES (4, 'b', 'a')");
        follower.catch_up();
        follower.assert_equals_source();
        assert_eq!(rows(&drain(&source, "", &log_of(&follower)).succeeds()), ["insert t 4,b,a"]);
    });
}

#[test]
fn a_run_stops_when_it_reconnects_to_a_lowered_source_and_clickhouse_recovers() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    source.sql(&format!("{T} INSERT INTO t VALUES (1), (2)"));
    let follower = follow(&source, &server);
    follower.catch_up();
    let running = follower.spawn();
    restart_at(&source, "replica");
    running.wait().exits_with(3).says("SET wal_level = logical").says(RESYNC);
    source.sql("DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (3)");
    restart_at(&source, "logical");
    resync(&follower);
    server.allow_reloads("public.t", 1);
    oracle::assert_equal(&source, &server);
}

#[test]
fn a_run_that_outlasts_a_minimal_wal_level_stops_at_its_record() {
    let source = keeping_wal(newest());
    source.sql(T);
    let follower = Follower::to_file(&source).with_load();
    follower.catch_up();
    let running = follower.spawn();
    source.sql("ALTER SYSTEM SET wal_level = minimal; ALTER SYSTEM SET max_wal_senders = 0");
    source.stop(Stop::Fast);
    // At that level the server does not start with a slot.
    for slot in fs::read_dir(source.data_dir().join("pg_replslot")).unwrap() {
        fs::remove_dir_all(slot.unwrap().path()).unwrap();
    }
    source.start();
    source.sql("INSERT INTO t VALUES (1); ALTER SYSTEM RESET max_wal_senders");
    restart_at(&source, "logical");
    running.wait().exits_with(3).says("wal_level is minimal").says(RESYNC);
    resync(&follower);
    follower.assert_equals_source();
}

#[test]
fn records_that_change_no_row_are_counted() {
    let source = Source::new(newest());
    source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, v text); ALTER TABLE t ALTER v SET STORAGE EXTERNAL;
         INSERT INTO t VALUES (1, repeat('x', 5000))",
    );
    let follower = attached(&source);
    // The value has three chunks, which are copied and then deleted.
    source.sql("VACUUM FULL t; DELETE FROM t");
    follower.catch_up();
    assert_eq!(follower.report()["rows_skipped"]["no_row"], 6, "{}", follower.report());
}

#[test]
fn a_drain_leaves_out_only_the_transactions_that_began_before_its_first_segment() {
    let source = keeping_wal(newest());
    source.sql(&format!("{T} CREATE TABLE u (id int); CREATE TABLE v (id int)"));
    let follower = attached(&source);
    let [mut rows_first, mut savepoint, mut only_ddl, mut only_xid, mut altering] =
        [(); 5].map(|()| source.session());
    rows_first.run("BEGIN; INSERT INTO t VALUES (1)");
    savepoint.run("BEGIN; SAVEPOINT s; COMMENT ON SCHEMA public IS ''");
    only_ddl.run("BEGIN; ALTER TABLE u RENAME id TO n");
    only_xid.run("BEGIN; SELECT txid_current()");
    altering.run("BEGIN; ALTER TABLE v ADD w int; INSERT INTO v VALUES (1, 1)");
    let first = switch(&source);
    source.sql("BEGIN; CREATE TABLE w (id int); INSERT INTO w VALUES (1); COMMIT");
    let xid = rows_first.run("INSERT INTO t VALUES (2); SELECT txid_current(); COMMIT");
    savepoint.run("INSERT INTO t VALUES (3); RELEASE s; INSERT INTO t VALUES (4); COMMIT");
    only_ddl.run("COMMIT");
    only_xid.run("INSERT INTO t VALUES (5); COMMIT");
    altering.run("INSERT INTO v VALUES (2, 2); COMMIT");
    source.sql("CHECKPOINT; INSERT INTO u VALUES (6); INSERT INTO v VALUES (3, 3)");
    follower.catch_up();

    let drained = drain(&source, &first, &log_of(&follower)).succeeds();
    let last = ["insert u 6", "insert v 3,3"];
    assert_eq!(rows(&drained), [&["insert w 1", "insert t 5,null,null"], &last[..]].concat());
    assert!(drained.stdout.contains(r#""new":{"n":6}"#), "{}", drained.stdout);
    assert_eq!(drained.stderr.matches("is left out").count(), 3, "{}", drained.stderr);
    drained.says(&format!("transaction {xid}, which commits at"));

    // A log of version 1 does not list open transactions.
    let scratch = Scratch::new();
    let older = edited_log(&follower, &scratch, |entries| {
        entries.retain(|entry| !matches!(entry.event, Event::OpenAtSegment { .. }));
    });
    let drained =
        drain(&source, &first, &older).succeeds().says("Those that may have are left out");
    assert!(rows(&drained).ends_with(&last.map(String::from)), "{}", drained.stdout);
    assert!(!rows(&drained).iter().any(|row| row.starts_with("insert t 2")), "{}", drained.stdout);
}

#[test]
fn a_drain_that_starts_inside_a_commit_record_has_that_commits_shape() {
    let source = keeping_wal(newest());
    source.sql(T);
    let follower = attached(&source);
    let first = source.sql(
        "BEGIN; ALTER TABLE t RENAME a TO c; ALTER TABLE t RENAME b TO a; ALTER TABLE t ADD d text;
         DO $$ DECLARE room int; BEGIN LOOP
             room := 16777216 - (pg_current_wal_insert_lsn() - '0/0') % 16777216;
             EXIT WHEN room < 200;
             PERFORM pg_logical_emit_message(false, '', repeat('x', greatest(room / 2 - 100, 0)));
         END LOOP; END $$;
         COMMIT; INSERT INTO t VALUES (1, 'c', 'a');
         SELECT pg_walfile_name(pg_current_wal_insert_lsn())",
    );
    follower.catch_up();
    let drained = drain(&source, &first, &log_of(&follower)).succeeds().stdout;
    assert!(drained.contains(r#""new":{"id":1,"c":"c","a":"a","d":null}"#), "{drained}");
}
