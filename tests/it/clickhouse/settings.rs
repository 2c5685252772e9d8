//! The `[clickhouse]` settings, and names that are taken.

use super::oracle::assert_equal;
use super::{columns, follow, run_with, tables, until_current};
use crate::support::{ClickHouse, Source, newest};
use crate::tools::with_config;

const SETTINGS: &str = r#"
[clickhouse]
views = "plain"
[clickhouse.tables."public.t"]
name = "chosen"
columns = ["n", "tag", "body"]
types = { n = "UInt8", tag = "LowCardinality(String)" }
order_by = ["tag"]
"#;

#[test]
fn settings_choose_name_columns_types_order_and_views() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, n int, tag text, body text, private text);
         ALTER TABLE t REPLICA IDENTITY FULL; ALTER TABLE t ALTER body SET STORAGE EXTERNAL;
         INSERT INTO t VALUES (1, 1, 'x', repeat('b', 9000), 'p'), (2, 2, NULL, 'b', 'p');
         CREATE TABLE u (id int PRIMARY KEY, gone int); INSERT INTO u VALUES (1, 1)",
    );
    let follower = follow(&source, &server);
    run_with(&follower, SETTINGS).succeeds();
    source.sql(
        "UPDATE t SET tag = 'y', n = 255 WHERE id = 1; UPDATE t SET n = 3 WHERE id = 2;
         ALTER TABLE u DROP gone, ADD w text DEFAULT 'w'; ALTER TABLE u RENAME TO v",
    );
    run_with(&follower, SETTINGS).succeeds();
    let viewed = "SELECT id, n, tag, length(body) FROM plain.chosen ORDER BY id";
    assert_eq!(server.sql(viewed), "1\t255\ty\t9000\n2\t3\t\\N\t1");
    assert_eq!(
        columns(&server, "chosen"),
        "id Int32, n Nullable(UInt8), tag LowCardinality(Nullable(String)), body Nullable(String)"
    );
    assert_eq!(
        server.sql(
            "SELECT sorting_key FROM system.tables WHERE database = 'sink' AND name = 'chosen'"
        ),
        "tag, id"
    );
    assert_eq!(server.sql("SHOW TABLES FROM plain"), "chosen\nv");
    assert_eq!(server.sql("SELECT * FROM plain.v"), "1\tw");

    source.sql("INSERT INTO t VALUES (3, 256, 'z', '')");
    run_with(&follower, SETTINGS).succeeds().says("256 in column n of public.t does not fit UInt8");
    assert_eq!(server.sql("SELECT n, _exact['n'] FROM sink.chosen WHERE id = 3"), "\\N\t256");
    run_with(&follower, &SETTINGS.replace("UInt8", "Int64")).succeeds();
    server.assert_reloads_were_allowed();
    assert_eq!(server.sql("SELECT n FROM plain.chosen ORDER BY id"), "255\n3\n256");

    // Only the source has the column that was withheld.
    server.allow_reloads("public.t", 1);
    run_with(&follower, "").succeeds();
    assert_equal(&source, &server);
}

#[test]
fn a_mistake_in_the_settings_is_named() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    source.sql("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1)");
    let follower = follow(&source, &server);
    for (setting, status, message) in [
        ("types = { n = 'Int7' }", 2, "\"Int7\" is not a type"),
        ("colums = ['n']", 2, "colums"),
        ("columns = ['m']", 3, "does not have: column m of public.t"),
        ("order_by = ['n']", 3, r#"ALTER TABLE "public"."t" REPLICA IDENTITY FULL"#),
    ] {
        let settings = format!("[clickhouse.tables.'public.t']\n{setting}");
        run_with(&follower, &settings).exits_with(status).says(message);
    }
    run_with(&follower, "[clickhouse]\nviews = 'sink'")
        .exits_with(2)
        .says("a database of their own");
    follower.catch_up();
    assert_equal(&source, &server);
}

#[test]
fn a_change_that_clickhouse_cannot_take_is_refused_before_any_of_it_is_applied() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    source.sql(
        "CREATE TABLE a__b (id int);
         CREATE SCHEMA a; CREATE TABLE a.u AS SELECT 1 AS id, 2 AS n",
    );
    let follower = follow(&source, &server);
    follower.catch_up();

    source.sql("BEGIN; ALTER TABLE a.u DROP n; ALTER TABLE a.u RENAME TO b; COMMIT");
    run_with(&follower, "").exits_with(3).says("would both be");
    assert_eq!(server.sql("SELECT id, n FROM sink.a__u"), "1\t2");
}

#[test]
fn a_name_that_is_taken_stops_the_run_and_harms_no_table() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    server.sql("CREATE DATABASE sink");
    server.sql("CREATE TABLE sink.t ENGINE = MergeTree ORDER BY id AS SELECT 42 AS id");
    source.sql("CREATE TABLE t AS SELECT 1 AS id; CREATE TABLE a__b AS SELECT 2 AS id");
    let follower = follow(&source, &server);
    run_with(&follower, "").exits_with(3).says("already has a table t that walpump did not make");
    let mut settings = "[clickhouse.tables]\n'public.t'.name = 'ours'\n".to_owned();
    run_with(&follower, &settings).succeeds();

    source.sql("TRUNCATE t; CREATE SCHEMA a; CREATE TABLE a.b AS SELECT 3 AS id");
    run_with(&follower, &settings).exits_with(3).says("public.a__b and a.b would both be");
    settings += "'a.b'.name = 'b'";
    run_with(&follower, &settings).succeeds();
    for (table, rows) in [("t", "42"), ("ours FINAL", ""), ("a__b FINAL", "2"), ("b FINAL", "3")] {
        assert_eq!(server.sql(&format!("SELECT id FROM sink.{table}")), rows, "{table}");
    }
}

fn partitioned(name: &str, columns: &str) -> String {
    format!(
        "CREATE TABLE {name} (id int PRIMARY KEY, {columns}) PARTITION BY RANGE (id);
         CREATE TABLE {name}0 PARTITION OF {name} FOR VALUES FROM (0) TO (10);
         CREATE TABLE {name}1 PARTITION OF {name} FOR VALUES FROM (10) TO (20);"
    )
}

#[test]
fn wider_types_bring_values_back_and_keep_nulls_and_partitions() {
    const SETTINGS: &str = "[clickhouse.tables]
        'public.t'.types.x = 'Decimal(5, 2)'\n'public.k'.types.n = 'Int64'";
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    source.sql(&format!(
        "CREATE TABLE t (id int PRIMARY KEY, x numeric); INSERT INTO t VALUES (1, 12345.67);
         {} INSERT INTO k VALUES (1, 1), (11, 2); {}",
        partitioned("k", "n int").replace("id int PRIMARY KEY", "PRIMARY KEY (id, n), id int"),
        partitioned("p", "n numeric(5, 2) NOT NULL"),
    ));
    let follower = follow(&source, &server);
    run_with(&follower, SETTINGS).succeeds();
    // The truncate leaves only p1 with a block, which the change of p0 then sends.
    source.sql(
        "ALTER TABLE k ALTER n TYPE bigint; INSERT INTO k VALUES (2, 3);
         BEGIN; TRUNCATE p0; COMMIT;
         BEGIN; INSERT INTO p VALUES (11, 'NaN'); ALTER TABLE p ALTER n TYPE numeric(8, 2);
         INSERT INTO p VALUES (1, 123456); COMMIT",
    );
    let log = run_with(&follower, &SETTINGS.replace("(5, 2)", "(12, 2)")).stderr;
    let found = (
        server.sql("SELECT x, length(_exact) FROM sink.t FINAL"),
        server.sql("SELECT count() FROM sink.k FINAL"),
        log.contains("copying public.p"),
    );
    assert_eq!(found, ("12345.67\t0".into(), "3".into(), false), "{log}");
    assert_equal(&source, &server);
}

#[test]
fn kept_partitions_are_set_aside_when_their_rule_or_its_key_changes() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    source.sql(&format!(
        "CREATE TYPE pair AS (a text, b text); {} {} {}
         INSERT INTO fields VALUES (1, '(a,b)'), (11, '(a,b)');
         INSERT INTO hashed VALUES (1, 'v'), (11, 'v'); INSERT INTO same VALUES (1, '(a,b)'), (11, '(a,b)')",
        partitioned("fields", "v pair"),
        partitioned("hashed", "v text"),
        partitioned("same", "v text"),
    ));
    let follower = follow(&source, &server);
    let run = |key: &str, excluded: &str| {
        let keep = ["fields", "hashed", "same"]
            .map(|it| format!("clickhouse.tables.'public.{it}'.keep_dropped_partitions = true\n"));
        let config = format!(
            "{}rules.'public.hashed'.hash_columns = ['v']\nrules.'public.pair'.exclude_columns = {excluded}",
            keep.concat()
        );
        with_config(until_current(&follower).env("WALPUMP_HASH_KEY", key), &config).succeeds();
    };
    run("one key", "['a']");
    source.sql("DROP TABLE fields0, hashed0, same0");
    run("one key", "['a']");
    server.allow_reloads("public.*", 1);
    run("another key", "['a', 'b']");
    server.assert_reloads_were_allowed();
    let found = ["fields", "hashed", "same"].map(|table| {
        let is_set_aside = !tables(&server, &format!("{table}__history_%")).is_empty();
        format!("{} {is_set_aside}", server.sql(&format!("SELECT min(id) FROM sink.{table}")))
    });
    assert_eq!(found, ["11 true", "11 true", "1 false"]);
}
