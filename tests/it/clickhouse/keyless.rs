//! Tables with no usable key, which are kept by tuple id.

use super::oracle::assert_equal;
use super::{follow, run_with};
use crate::load::writers::while_running;
use crate::support::{ClickHouse, Follower, Source, Walpump, newest, releases};

use crate::verify::shows;

fn sort_key(server: &ClickHouse, table: &str) -> String {
    server.sql(&format!(
        "SELECT sorting_key FROM system.tables WHERE database = 'sink' AND name = '{table}'"
    ))
}

#[test]
fn a_busy_table_is_never_loaded_again_until_its_rows_move_and_then_once() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    source.sql(
        "CREATE TABLE t AS SELECT g % 15000 AS id, 0 AS n FROM generate_series(1, 30000) g;
         CREATE INDEX ON t (id)",
    );
    let follower = follow(&source, &server);
    let change = "k := 1 + floor(random() * 200); UPDATE t SET n = n + 1 WHERE id = k;
                  DELETE FROM t WHERE id = k + 1; INSERT INTO t VALUES (k, 0);";
    while_running(&source, change, || {
        follower.catch_up();
        let running = follower.spawn();
        source.sql("VACUUM t");
        let verify = Walpump::new("verify").option("--state", follower.state());
        let verified = verify.env("CLICKHOUSE_PASSWORD", ClickHouse::PASSWORD).run().succeeds();
        shows(&verified, &["public.t: equal", "changed meanwhile"]);
        running.kill();
        follower.catch_up();
        server.assert_reloads_were_allowed();
        source.sql("VACUUM FULL t; UPDATE t SET n = 1 WHERE id = 0");
        follower.catch_up().says("tuple id");
    });
    follower.catch_up();
    server.allow_reloads("public.t", 1);
    assert_equal(&source, &server);
}

#[test]
fn a_sort_key_ends_in_the_tuple_id_for_as_long_as_some_partition_needs_it() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    source.sql(
        "CREATE TABLE p (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
         CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (10); CREATE TABLE p2 PARTITION OF p DEFAULT;
         INSERT INTO p SELECT g, 0 FROM generate_series(1, 20) g;
         CREATE TABLE log (day date, body text); ALTER TABLE log REPLICA IDENTITY FULL;
         INSERT INTO log VALUES ('2020-01-01', 'a'), ('2020-01-01', 'a'), ('infinity', 'b'), (NULL, 'c')",
    );
    let follower = follow(&source, &server);
    let settings = "[clickhouse.tables.'public.log']\norder_by = ['day']";
    for (script, expected) in [
        ("", "id, _leaf"),
        ("ALTER TABLE p2 REPLICA IDENTITY NOTHING", "_tid, _leaf"),
        ("ALTER TABLE p2 REPLICA IDENTITY DEFAULT", "id, _leaf"),
        (
            "CREATE UNIQUE INDEX ri ON p1 (n, id); ALTER TABLE p ALTER n SET NOT NULL;
          ALTER TABLE p1 REPLICA IDENTITY USING INDEX ri",
            "id, _leaf",
        ),
        ("DROP INDEX ri", "_tid, _leaf"),
        ("DROP TABLE p1", "id, _leaf"),
    ] {
        source.sql(&format!(
            "{script}; UPDATE p SET n = n + 1; UPDATE p SET id = id + 100 WHERE id = (SELECT min(id) FROM p);
             UPDATE log SET day = day + 1 WHERE ctid = (SELECT min(ctid) FROM log)"
        ));
        run_with(&follower, settings).succeeds();
        assert_equal(&source, &server);
        assert_eq!(sort_key(&server, "p"), expected, "after {script}");
    }
    assert!(sort_key(&server, "log").starts_with("day, _tid"));
}

#[test]
fn rows_without_ids_are_loaded_again_only_when_one_is_changed() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    for commit in releases() {
        source.sql(
            "DROP SCHEMA public CASCADE; CREATE SCHEMA public;
             CREATE TABLE log AS SELECT 1 AS n FROM generate_series(1, 3);
             CREATE TABLE keyed (n int PRIMARY KEY); INSERT INTO keyed VALUES (1), (2);
             CREATE TABLE p (n int) PARTITION BY LIST (n); CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1);
             CREATE TABLE p2 PARTITION OF p DEFAULT; INSERT INTO p VALUES (1), (1), (2), (2);
             SELECT pg_create_physical_replication_slot('keeps_wal', true)",
        );
        let released = follow(&source, &server);
        let run = || released.with_run_options(Walpump::released(commit, "run"));
        run().option("--until-lsn", "current").run().succeeds();
        // The release sends `late` after the checkpoint from which its successor starts.
        let follower = released.twin().with_load();
        source.sql("CREATE TABLE late (n int PRIMARY KEY); INSERT INTO late VALUES (1), (2)");
        run().option("--until-lsn", "current").run().succeeds();
        let step = |follower: &Follower, script: &str, reloaded: &[&str]| {
            reloaded.iter().for_each(|table| server.allow_reloads(table, 1));
            source.sql(script);
            follower.catch_up();
            assert_equal(&source, &server);
        };
        let appends = "INSERT INTO log VALUES (1); INSERT INTO p VALUES (1), (2);
            ALTER TABLE keyed DROP CONSTRAINT keyed_pkey; INSERT INTO keyed VALUES (1);
            ALTER TABLE late DROP CONSTRAINT late_pkey";
        step(&follower, appends, &[]);
        assert!(sort_key(&server, "log").contains("_lsn"));
        let changes =
            "UPDATE log SET n = n + 1; UPDATE keyed SET n = n + 1; UPDATE late SET n = n + 1;
            UPDATE p1 SET n = 1";
        step(&follower, changes, &["public.*"]);
        step(&follower, changes, &[]);
        step(&follower, "UPDATE p2 SET n = 3", &["public.p"]);
        step(&follower, "DELETE FROM p WHERE n = 3", &[]);
        server.clear();
    }
}
