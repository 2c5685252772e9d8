//! `--emit message`: what `pg_logical_emit_message` writes, in and outside transactions.

use std::os::unix::process::ExitStatusExt;

use walpump::catalog::LOG_FILE;

use super::attached;
use super::oracle::{self, CREATE_SLOT, is_message};
use crate::support::{Changes, ClickHouse, FLUSH, Follower, Source, Walpump, each_major, newest};
use crate::verify::shows;

/// `tx` and `now` emit a transactional message and one that is not.
const SET_UP: &str = "
CREATE TABLE t (id int PRIMARY KEY);
CREATE FUNCTION tx(v text) RETURNS pg_lsn RETURN pg_logical_emit_message(true, 'outbox', v);
CREATE FUNCTION now(v text) RETURNS pg_lsn RETURN pg_logical_emit_message(false, 'audit', v);";

const WORKLOAD: &str = r#"
SELECT tx('alone'); SELECT now('at once');
BEGIN; SELECT tx('first'); INSERT INTO t VALUES (1); SELECT now('ahead of its transaction');
SAVEPOINT s; SELECT tx('no'); INSERT INTO t VALUES (2); SELECT now('outlives a savepoint'); ROLLBACK TO s;
SELECT tx('s3c' || 'r3t'); RELEASE s;
SAVEPOINT silent; SAVEPOINT s; SELECT tx('no'); RELEASE s; ROLLBACK TO silent;
CREATE TABLE u (id int); SELECT tx('after DDL'); INSERT INTO u VALUES (3); TRUNCATE u; SELECT tx('last');
COMMIT;
BEGIN; SELECT tx('no'); SELECT now('s3c' || 'r3t outlives an abort'); ROLLBACK;
BEGIN; SELECT tx('prepared'); PREPARE TRANSACTION 'a';
BEGIN; SELECT tx('no'); PREPARE TRANSACTION 'b';
SELECT pg_logical_emit_message(b, p, c) FROM unnest('{t,f}'::bool[]) b,
    (VALUES ('', ''::bytea), (E'"é\n', convert_to(E'"\\é\n\t', 'UTF8')), ('nul', '\x610062'), ('raw', '\xff00')) v (p, c);
SELECT pg_switch_wal(); COMMIT PREPARED 'a'; ROLLBACK PREPARED 'b';"#;

fn source(major: walpump::wal::Major) -> Source {
    let source = Source::builder(major).setting("wal_keep_size", "1GB").start();
    source.sql(SET_UP);
    source
}

fn emitting(follower: &Follower) -> Walpump {
    follower.command().option("--emit", "message")
}

fn catch_up(follower: &Follower) {
    emitting(follower).option("--until-lsn", "current").run().succeeds();
}

fn contents(follower: &Follower) -> Vec<String> {
    let messages = follower.changes().only(is_message).lines;
    messages.iter().map(|line| line.text("content").to_owned()).collect()
}

#[test]
fn messages_are_those_of_test_decoding_in_a_run_and_a_drain_and_never_reach_the_shadow() {
    each_major(|major| {
        let source = source(major);
        let follower = attached(&source);
        source.sql(CREATE_SLOT);
        source.sql_in(
            "postgres",
            "SELECT pg_logical_emit_message(b, '', '') FROM unnest('{t,f}'::bool[]) b",
        );
        source.sql(WORKLOAD);
        let both = ["--emit=message", "--emit=commit"];
        follower.command().args(both).option("--until-lsn", "current").run().succeeds();

        let changes = follower.changes();
        oracle::assert_equal(&source, &changes, false);
        let in_hex = changes.only(|line| !line["content_hex"].is_null()).lines;
        assert_eq!(Vec::from_iter(in_hex.iter().map(|it| it.text("prefix"))), ["raw", "raw"]);
        let commits = changes.only(|line| line.op() == "commit").lines;
        let counts = Vec::from_iter(commits.iter().map(|line| line["changes"].as_u64().unwrap()));
        assert_eq!(counts, [1, 7, 4, 1]);
        follower.assert_state_lacks("s3cr3t");
        let verify = Walpump::new("verify").option("--state", follower.state()).run();
        shows(&verify.succeeds(), &["t: equal, 1 row"]);

        let drain = || {
            let drain = Walpump::new("drain").arg(source.data_dir().join("pg_wal"));
            drain.option("--descriptors", follower.state().join(LOG_FILE))
        };
        assert_eq!(Changes::parse(&drain().args(both).run().succeeds().stdout), changes);
        let rows = changes.only(|line| !matches!(line.op(), "message" | "commit"));
        assert_eq!(Changes::parse(&drain().run().succeeds().stdout), rows);
    });
}

#[test]
fn a_message_outside_a_transaction_comes_once_across_stops_and_crashes() {
    let source = source(newest());
    let follower = attached(&source);
    source.sql(CREATE_SLOT);
    // It holds the checkpoint back, so each start reads all the messages again.
    let mut open = source.session();
    open.run("BEGIN; SELECT tx('open')");
    let ends = source.sql("SELECT now(g::text) FROM generate_series(1, 3) g");
    source.sql(&format!("BEGIN; {FLUSH}; ROLLBACK; INSERT INTO t VALUES (0)"));
    for (index, end) in ends.lines().enumerate() {
        emitting(&follower).option("--until-lsn", end).run().succeeds();
        assert_eq!(contents(&follower), ["1", "2", "3"][..=index]);
    }
    for (round, place) in ["sink written", "sink synced", "checkpoint renamed"].iter().enumerate() {
        source.sql(&format!(
            "SELECT now(g::text) FROM generate_series(1, 500) g; INSERT INTO t VALUES ({round} + 1)"
        ));
        let mut run = emitting(&follower).env("WALPUMP_FAILPOINT", format!("{place}:1"));
        assert_eq!(run.run().status.signal(), Some(9), "{place}");
    }
    open.run("COMMIT");
    catch_up(&follower);
    oracle::assert_equal(&source, &follower.changes(), false);
}

#[test]
fn large_messages_pass_and_go_with_a_savepoint_that_has_spilled() {
    let source = source(newest());
    let follower = attached(&source);
    source.sql(
        "BEGIN; SELECT tx(repeat('a', 60 << 20)); SAVEPOINT s; SELECT tx(repeat('b', 60 << 20));
         SELECT now(repeat('c', 20 << 20)); ROLLBACK TO s; SELECT tx('d'); COMMIT",
    );
    catch_up(&follower);
    assert!(contents(&follower) == ["c".repeat(20 << 20), "a".repeat(60 << 20), "d".into()]);
}

#[test]
fn a_prefix_is_converted_from_the_databases_encoding_and_a_content_never_is() {
    let source = Source::new(newest());
    source.sql(
        "CREATE DATABASE latin ENCODING LATIN1 LOCALE 'C' TEMPLATE template0;
         CREATE DATABASE bytes ENCODING SQL_ASCII LOCALE 'C' TEMPLATE template0",
    );
    let follower = Follower::to_file(&source);
    let run = || {
        emitting(&follower).args(["--database=latin", "--database=bytes", "--until-lsn=current"])
    };
    run().run().succeeds();
    for database in ["latin", "bytes"] {
        source.sql_in(database, r"SELECT pg_logical_emit_message(true, E'caf\xe9', E'caf\xe9')");
    }
    run().run().succeeds();
    let keys = ["db", "prefix", "prefix_hex", "content_hex"];
    let lines = follower.changes().lines;
    let found = lines.iter().map(|line| keys.map(|key| line[key].as_str().unwrap_or_default()));
    assert_eq!(
        Vec::from_iter(found),
        [["latin", "café", "", "636166e9"], ["bytes", "caf\u{fffd}", "636166e9", "636166e9"]]
    );
}

#[test]
fn clickhouse_ignores_messages() {
    let (source, server) = (source(newest()), ClickHouse::new());
    let follower = crate::clickhouse::follow(&source, &server);
    catch_up(&follower);
    source.sql(WORKLOAD);
    catch_up(&follower);
    crate::clickhouse::oracle::assert_equal(&source, &server);
}
