//! A load stalls no other table, finishes under any writes, and leaves the application alone.

use std::collections::HashMap;
use std::fs;
use std::process::Stdio;
use std::thread;

use nix::sys::signal::Signal;
use serde_json::Value;

use super::{T, status, wait_for_log, wait_for_text};
use crate::load::reload;
use crate::load::writers::{TABLES, while_writing};
use crate::support::{Follower, Hold, Relay, Running, Scratch, Source, newest, wait_until};

const TWO: &str = "CREATE TABLE other (id int PRIMARY KEY); INSERT INTO t VALUES (1, 'loaded')";
const HOLDERS: &str = "SELECT count(*) FROM pg_locks WHERE relation = 't'::regclass";

/// Starts a run, and leaves a reload of `t` waiting for its rows.
fn with_held_load(follower: &Follower, relay: &Relay) -> Running {
    let mut running = follower.command().args(["--emit", "commit"]).spawn();
    wait_for_log(&mut running, "load done");
    relay.hold_next(Hold::Request("COPY ("));
    reload(follower, "t").succeeds();
    running.wait_until("the copy is held", |_| relay.held() == 1);
    running
}

/// Returns the lines as `op table`, or `commit changes`, after checking each commit line's promise.
#[track_caller]
fn check_commit_lines(follower: &Follower) -> Vec<String> {
    let (mut open, mut committed, mut summaries) = (HashMap::new(), HashMap::new(), Vec::new());
    for line in fs::read_to_string(follower.sink_file()).unwrap().lines() {
        let line: Value = serde_json::from_str(line).unwrap();
        let (op, xid) = (line["op"].as_str().unwrap(), line["xid"].as_u64());
        assert!(!committed.contains_key(&xid), "after its commit: {line}");
        if op == "commit" {
            assert_eq!(line["changes"], open.remove(&xid).expect("it has lines"), "{line}");
            committed.insert(xid, ());
            summaries.push(format!("commit {}", line["changes"]));
        } else if xid.is_some() {
            *open.entry(xid).or_insert(0) += u64::from(op != "schema");
        }
        summaries.extend(line["table"].as_str().map(|table| format!("{op} {table}")));
    }
    assert!(open.is_empty(), "these have no commit line: {open:?}");
    summaries
}

#[test]
fn other_tables_flow_during_a_load_and_a_commit_line_waits_for_its_spooled_rows() {
    let source = Source::new(newest());
    source.sql(&format!("{T} {TWO}"));
    let relay = Relay::new(&source);
    let follower = Follower::to_file(&source).with_load().with_url(relay.url());
    let mut running = with_held_load(&follower, &relay);
    source.sql("BEGIN; UPDATE t SET v = 'spooled'; INSERT INTO other VALUES (1); COMMIT");
    source.sql("INSERT INTO other VALUES (4321)");
    wait_for_text(&mut running, follower.sink_file(), r#"{"id":4321}"#);
    relay.release();
    wait_for_text(&mut running, follower.sink_file(), "spooled");
    running.terminate().succeeds().says("loading public.t, as a reload was requested");
    let expected = [
        "truncate t",
        "insert other",
        "insert other",
        "commit 1",
        "load t",
        "update t",
        "commit 2",
    ];
    let lines = check_commit_lines(&follower);
    assert_eq!(lines[lines.len() - expected.len()..], expected);
    follower.assert_equals_source();
}

#[test]
fn no_commit_line_is_lost_with_a_spool_at_a_stop_or_a_crash() {
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let source = Source::new(newest());
        source.sql(&format!("{T} {TWO}"));
        let relay = Relay::new(&source);
        let follower = Follower::to_file(&source).with_load().with_url(relay.url());
        let mut running = with_held_load(&follower, &relay);
        source.sql("BEGIN; UPDATE t SET v = 'spooled'; INSERT INTO other VALUES (4321); COMMIT");
        wait_for_text(&mut running, follower.sink_file(), r#"{"id":4321}"#);
        // Long enough for a checkpoint, if one were allowed.
        source.sql("SELECT pg_sleep(1.5)");
        running.signal(signal);
        running.wait();
        follower.command().args(["--emit", "commit", "--until-lsn", "current"]).run().succeeds();
        assert!(check_commit_lines(&follower).contains(&"commit 1".into()));
        follower.assert_equals_source();
    }
}

#[test]
fn commit_lines_are_truthful_through_reloads_under_continuous_writes() {
    let source = Source::new(newest());
    source.sql(TABLES);
    let follower = Follower::to_file(&source).with_load();
    let mut running = follower.command().args(["--emit", "commit"]).spawn();
    while_writing(&source, || {
        for (done, table) in (1..).zip(["keyed", "bare", "keyed", "bare"]) {
            running
                .wait_until("a load ends", |it| it.stderr().matches("load done").count() >= done);
            reload(&follower, table).succeeds();
        }
    });
    running.terminate().succeeds();
    follower.command().args(["--emit", "commit", "--until-lsn", "current"]).run().succeeds();
    check_commit_lines(&follower);
    follower.assert_equals_source();
}

#[test]
fn a_silent_load_shows_gives_way_to_ddl_and_is_given_up() {
    let source = Source::new(newest());
    source.sql(&format!("{T} {TWO}"));
    let relay = Relay::new(&source);
    let follower = Follower::to_file(&source).with_load().with_url(relay.url());
    let mut running = with_held_load(&follower, &relay);
    relay.hold_next(Hold::Request("COPY ("));
    assert_ne!(source.sql(HOLDERS), "0");
    source.sql("SET lock_timeout = '30s'; ALTER TABLE t ADD w int");
    running.wait_until("the next copy is held", |_| relay.held() == 2);

    running.wait_until("it shows", |_| status(&follower)["held_by"]["kind"] == "load");
    assert!(status(&follower)["problems"].to_string().contains("a load has made no progress"));
    source.sql("INSERT INTO other VALUES (4321)");
    wait_for_text(&mut running, follower.sink_file(), r#"{"id":4321}"#);
    wait_for_log(&mut running, "still, after 30 s: a load has made no progress");
    wait_for_log(&mut running, "the load has recovered");
    assert_eq!(source.sql(HOLDERS), "0");
    running.terminate().succeeds().says("gave way to process").says("cannot load public.t");
    follower.assert_equals_source();
}

#[test]
fn a_busy_table_is_loaded_beside_a_distant_synchronous_standby() {
    let source = Source::new(newest());
    source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t SELECT g, 0 FROM generate_series(1, 1000) g;
         CREATE UNLOGGED TABLE halt ()",
    );
    let follower = Follower::to_file(&source).with_load();
    follower.catch_up();
    // A standby that is stopped nearly all the time confirms each commit late, as a distant one does.
    let wal = Scratch::new();
    let mut standby = source.tool("pg_receivewal");
    standby
        .args(["--synchronous", "--no-loop", "--dbname=application_name=far", "-D"])
        .arg(wal.path());
    let mut standby = standby.stderr(Stdio::null()).spawn().unwrap();
    source.sql("ALTER SYSTEM SET synchronous_standby_names = 'far'; SELECT pg_reload_conf()");
    wait_until("it is synchronous", || {
        source.sql("SELECT sync_state FROM pg_stat_replication") == "sync"
    });
    let write = |first: u32| {
        source.sql(&format!(
            "SET statement_timeout = 0; DO $$ BEGIN WHILE NOT EXISTS (SELECT FROM halt) LOOP
                 UPDATE t SET n = n + 1 WHERE id = {first} + floor(random() * 100); COMMIT;
             END LOOP; END $$"
        ))
    };
    let pid = nix::unistd::Pid::from_raw(standby.id() as i32);
    let mut running = follower.spawn();
    thread::scope(|scope| {
        let writers = [1, 101, 201, 301].map(|first| scope.spawn(move || write(first)));
        scope.spawn(move || {
            while !writers.iter().all(|writer| writer.is_finished()) {
                for (signal, millis) in [(Signal::SIGSTOP, 20), (Signal::SIGCONT, 1)] {
                    nix::sys::signal::kill(pid, signal).unwrap();
                    thread::sleep(std::time::Duration::from_millis(millis));
                }
            }
        });
        let loaded = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            for done in 1..=3 {
                reload(&follower, "t").succeeds();
                running.wait_until("it is loaded", |it| {
                    it.stderr().matches("load done").count() >= done
                });
            }
        }));
        source.sql("INSERT INTO halt DEFAULT VALUES");
        loaded.unwrap();
    });
    let outcome = running.terminate().succeeds();
    assert!(!outcome.stderr.contains("will start again"), "{}", outcome.stderr);
    follower.catch_up();
    follower.assert_equals_source();
    standby.kill().unwrap();
    standby.wait().unwrap();
}
