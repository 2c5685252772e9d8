//! pg_repack swaps a table's files for those of a copy that it has kept up to date.

use std::thread;

use walpump::wal::Major;

use super::oracle::assert_equal;
use super::{follow, tables};
use crate::support::{ClickHouse, Follower, Source, Walpump, newest, stdout_of, wait_until};

fn load_status(follower: &Follower) -> serde_json::Value {
    let status = Walpump::new("status").arg("--json").option("--state", follower.state()).run();
    serde_json::from_str::<serde_json::Value>(&status.stdout).unwrap()["load"].take()
}

#[test]
fn a_table_that_is_repacked_under_writes_stays_right_and_its_copy_is_not_sent() {
    let (source, server) = (Source::new(Major::V15), ClickHouse::new());
    // `gate` holds up the copy, which is sorted by it, while a session has the advisory lock.
    source.sql(
        "CREATE EXTENSION pg_repack;
         CREATE TABLE ledger (id int PRIMARY KEY, junk int, n int, memo text);
         ALTER TABLE ledger ALTER memo SET STORAGE EXTERNAL;
         INSERT INTO ledger SELECT g, 0, g, repeat(md5(g::text), 100) FROM generate_series(1, 20) g;
         CREATE TABLE secrets (id int PRIMARY KEY); INSERT INTO secrets VALUES (1);
         CREATE FUNCTION gate(int) RETURNS int LANGUAGE plpgsql
             AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN $1; END'",
    );
    let follower = follow(&source, &server);
    let run = || follower.command().option("--exclude-table", "public.secrets");
    let mut running = run().spawn().streaming();
    running.wait_until("the load is finished", |_| load_status(&follower)["finished"] == true);
    source.sql("ALTER TABLE ledger DROP junk, ADD state text DEFAULT 'new'");

    let mut gate = source.session();
    gate.run("SELECT pg_advisory_lock(1)");
    let mut repack = source.tool("pg_repack");
    repack.args([
        "--dbname=app",
        "--table=ledger",
        "--table=secrets",
        "--order-by=public.gate(id)",
    ]);
    thread::scope(|scope| {
        scope.spawn(|| stdout_of(&mut repack));
        let waiters = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted";
        wait_until("pg_repack copies", || source.sql(waiters) == "1");
        source.sql(
            "UPDATE ledger SET n = n + 1 WHERE id < 9; DELETE FROM ledger WHERE id > 17;
             INSERT INTO ledger VALUES (100, 1, repeat('m', 9000))",
        );
        gate.run("SELECT pg_advisory_unlock(1)");
    });
    assert_eq!(source.sql("SELECT pg_relation_filenode('ledger') = 'ledger'::regclass"), "f");
    source.sql(
        "UPDATE ledger SET n = -n WHERE id < 6; INSERT INTO ledger VALUES (101, 1, repeat('m', 9000));
         DROP TABLE secrets",
    );
    let verify = Walpump::new("verify").option("--state", follower.state());
    verify.env("CLICKHOUSE_PASSWORD", ClickHouse::PASSWORD).run().succeeds();
    assert_eq!(load_status(&follower)["finished"], true);
    running.terminate().succeeds();
    assert_eq!(tables(&server, "%"), "ledger");
    assert_equal(&source, &server);
}

#[test]
fn the_load_is_finished_when_the_last_table_that_waits_is_dropped() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    source.sql("CREATE TABLE t (id int)");
    let follower = follow(&source, &server);
    follower.catch_up();
    let mut session = source.session();
    session.run("BEGIN; LOCK t");
    Walpump::new("reload").arg("t").option("--state", follower.state()).run().succeeds();
    let mut running = follower.spawn();
    running
        .wait_until("the load waits", |_| load_status(&follower)["progress"]["tables_left"] == 1);
    session.run("DROP TABLE t; COMMIT");
    running.wait_until("the load is finished", |_| load_status(&follower)["finished"] == true);
}
