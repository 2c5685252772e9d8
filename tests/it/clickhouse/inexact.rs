//! A column's type and `_exact` together lose nothing, and the manual's queries work.

use walpump::wal::Major;

use super::oracle::assert_equal;
use super::{DATABASE, columns, follow, until_current};
use crate::support::values::{GENERATORS, scalar_values};
use crate::support::{ClickHouse, Source, newest, setting};
use crate::tools::metrics::get;
use crate::tools::with_config;
use crate::verify_clickhouse::verify;

/// Those of the generated types that need more than their bytes copied.
const CONVERTED: [&str; 9] = [
    "numeric",
    "numeric(12,4)",
    "numeric(5,-3)",
    "money",
    "date",
    "time",
    "timestamp",
    "timestamptz",
    "interval",
];
/// A source type, and one that an operator might choose for it.
const CHOSEN: [(&str, &str); 14] = [
    ("int8", "Int16"),
    ("numeric", "Int64"),
    ("numeric", "Float64"),
    ("float8", "Decimal(18, 4)"),
    ("float8", "Float32"),
    ("money", "Float64"),
    ("timestamptz", "Date32"),
    ("time", "Time64"),
    ("interval", "Time64(6)"),
    ("inet", "IPv4"),
    ("inet", "IPv6"),
    ("json", "JSON"),
    ("jsonb", "JSON"),
    ("text", "Array(UUID)"),
];

/// Each table has random values loaded, and the same ones streamed. They are its key too, where they can be.
#[test]
fn a_type_and_exact_always_give_back_the_sources_text() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    let (seed, all) = (setting("WALPUMP_SEED", 1), scalar_values(newest()));
    println!("WALPUMP_SEED={seed}");
    let query = |name: &str| all.iter().find(|it| it.type_name == name).unwrap().query(300);
    let mut load = format!("{GENERATORS} SELECT setseed(1.0 / (1 + {seed}));");
    let mut stream = String::new();
    for (n, name) in CONVERTED.iter().enumerate() {
        load += &format!(
            "CREATE TABLE t{n} AS SELECT 1 AS round, v, CASE (random() * 4)::int WHEN 0 THEN ARRAY[v, NULL]
                 WHEN 1 THEN ARRAY[[v], [v]] WHEN 2 THEN array_fill(v, '{{2}}', '{{-3}}') END::{name}[] AS list
             FROM ({}) it;
             CREATE TABLE k{n} (v {name} PRIMARY KEY, n int);
             INSERT INTO k{n} SELECT v FROM t{n} WHERE length(v::text) < 999 ON CONFLICT DO NOTHING;",
            query(name)
        );
        stream += &format!(
            "INSERT INTO t{n} SELECT 2, v, list FROM t{n};
             UPDATE k{n} SET n = 1 WHERE random() < 0.5; DELETE FROM k{n} WHERE random() < 0.3;"
        );
    }
    source.sql(&load);
    let follower = follow(&source, &server);
    follower.catch_up();
    source.sql(&stream);
    follower.catch_up();
    assert_equal(&source, &server);

    let mut config = "[clickhouse.tables]\n".to_owned();
    for (n, (name, chosen)) in CHOSEN.iter().enumerate() {
        config += &format!("'public.c{n}'.types.v = '{chosen}'\n");
        source.sql(&format!("CREATE TABLE c{n} AS {}", query(name)));
    }
    source.sql(
        r#"INSERT INTO c11 VALUES ('{"a": 1, "a": 2}'), ('{"a.b": 1, "a": {"b": 2}}'), ('{"a": 1e400}'), (NULL),
           ('{"a": 123456789012345678901234567890}'), ('{"a": [{"b.c": 1, "b": {"c": 2}}]}'), ('{"a": "\ud800"}')"#,
    );
    with_config(until_current(&follower), &config).succeeds();
    verify(&follower).run().succeeds();
}

const LARGE: &str = "
CREATE TABLE doc (day date PRIMARY KEY, n int, grid int[], amount numeric NOT NULL, details jsonb);
ALTER TABLE doc ALTER grid SET STORAGE EXTERNAL, ALTER amount SET STORAGE EXTERNAL, ALTER details SET STORAGE EXTERNAL;
CREATE PROCEDURE add(day date, n int) LANGUAGE sql AS $$
    INSERT INTO doc VALUES (day, 0, array_fill(n, '{40,40}'), (repeat('7', 9000) || n)::numeric,
                            jsonb_build_object('gone', NULL, 'text', repeat('x', 5000) || n)) $$;
CALL add('2299-12-31', 1); CALL add('2300-01-01', 2); CALL add('infinity', 3);
CREATE TABLE price (id numeric PRIMARY KEY, n int); INSERT INTO price VALUES (1.0, 0), (1e-30, 0), (2e-30, 0), (0, 0);
CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE odd (m mood, id numeric, n int, body text, PRIMARY KEY (m, id));
ALTER TABLE odd ALTER body SET STORAGE EXTERNAL;
INSERT INTO odd SELECT 'ok', id, 0, repeat(id::text, 9000) FROM unnest('{NaN,Infinity,0}'::numeric[]) id;";

#[test]
fn keys_with_one_nearest_value_stay_apart_and_keep_their_untouched_texts() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    source.sql(LARGE);
    let follower = follow(&source, &server);
    let config = "[clickhouse]\nviews = 'plain'\ntables.'public.doc'.types.details = 'JSON'";
    for change in [
        "",
        "UPDATE doc SET n = 1; CALL add('3000-01-01', 4); UPDATE doc SET n = 2;
         UPDATE doc SET day = '4000-01-01' WHERE day = '2300-01-01';
         INSERT INTO price VALUES (1.00, 1) ON CONFLICT (id) DO UPDATE SET id = excluded.id;
         DELETE FROM price WHERE id = 2e-30; UPDATE odd SET n = 1",
        "ALTER TABLE doc RENAME grid TO cells; UPDATE doc SET n = 3; DELETE FROM doc WHERE day = '3000-01-01';
         UPDATE price SET id = 1 WHERE id = 1",
    ] {
        source.sql(change);
        with_config(until_current(&follower), config).succeeds();
        verify(&follower).run().succeeds();
    }
    server.sql("OPTIMIZE TABLE sink.doc FINAL");
    let rows = "SELECT _exact['day'] AS text, n, cells[1600], right(_exact['amount'], 2), right(details.text::String, 2),
                left(_exact['cells'], 3) FROM sink.doc FINAL ORDER BY day, text";
    assert_eq!(
        server.sql(rows),
        "4000-01-01\t3\t2\t72\tx2\t{{2\ninfinity\t3\t3\t73\tx3\t{{3\n\\N\t3\t1\t71\tx1\t{{1"
    );
    assert_eq!(server.sql("SELECT * FROM plain.price ORDER BY id"), "0\t0\n0\t0\n1\t0");
    assert_eq!(server.sql("SELECT count(amount), count() FROM plain.doc"), "0\t3");
}

#[test]
fn a_nan_in_a_key_or_an_indexed_column_needs_no_load() {
    let server = ClickHouse::new();
    let source = Source::new(newest());
    source.sql(
        "CREATE TABLE k (id numeric(5, 2) PRIMARY KEY, n numeric NOT NULL); INSERT INTO k VALUES (0, 0), (999.99, 0);
         CREATE TABLE p (LIKE k INCLUDING ALL) PARTITION BY LIST (id);
         CREATE TABLE p0 PARTITION OF p FOR VALUES IN (0, 1); CREATE TABLE p1 PARTITION OF p DEFAULT;
         INSERT INTO p TABLE k; CREATE TABLE i (LIKE k INCLUDING ALL); INSERT INTO i TABLE k",
    );
    let (follower, config) = (follow(&source, &server), "clickhouse.views = 'plain'");
    with_config(until_current(&follower), config).succeeds();
    server.sql("ALTER TABLE sink.i ADD INDEX by_n n TYPE minmax");
    source.sql(
        "INSERT INTO k VALUES (1, 1), ('NaN', 2); INSERT INTO p VALUES (1, 1), ('NaN', 2);
         DELETE FROM k WHERE id = 0; UPDATE p SET n = n + 1; INSERT INTO i VALUES (1, 'NaN')",
    );
    // It dies with a table in its new shape, and before that table's view is.
    let killed =
        with_config(until_current(&follower).env("WALPUMP_FAILPOINT", "made nullable:1"), config);
    assert_eq!(killed.status.code(), None);
    with_config(until_current(&follower), config).succeeds();
    assert_equal(&source, &server);
    for table in ["k", "p", "i"] {
        let nulls = format!("SELECT count() FROM plain.{table} WHERE id + n IS NULL");
        assert_eq!(server.sql(&nulls), "1", "{table}");
    }
    assert!(server.sql("SHOW CREATE sink.i").contains("by_n"));
}

#[test]
fn values_that_do_not_fit_stream_without_the_right_to_load_and_are_counted() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    source.sql("CREATE ROLE cdc LOGIN REPLICATION; GRANT pg_read_all_data TO cdc");
    let follower = follow(&source, &server).with_url(source.url().replace("//postgres@", "//cdc@"));
    let mut running = follower.command().args(["--metrics", ":0"]).spawn().streaming();
    source.sql(
        "CREATE TABLE profile (id int PRIMARY KEY, tags text[], n numeric NOT NULL);
         ALTER TABLE profile ENABLE ROW LEVEL SECURITY; INSERT INTO profile VALUES (1, '{a}', 1.50)",
    );
    for (id, count) in [(2, "2"), (3, "3")] {
        source.sql(&format!("INSERT INTO profile VALUES ({id}, NULL, 'NaN')"));
        running.wait_until("the row arrives", |_| {
            server.try_sql("SELECT count() FROM sink.profile FINAL").as_deref() == Ok(count)
        });
    }
    assert_equal(&source, &server);
    let metrics = get(&running, "/metrics");
    for column in ["tags", "n"] {
        let end = format!("table=\"public.profile\",column=\"{column}\"}} 2");
        let mut lines = metrics.lines().filter(|it| it.starts_with("walpump_inexact_values_total"));
        assert!(lines.any(|line| line.ends_with(&end)), "{metrics}");
    }
    assert_eq!(running.terminate().succeeds().stderr.matches("does not fit").count(), 2);
}

/// conda-forge has pgvector for this major.
#[test]
fn the_manuals_queries_give_the_results_that_it_shows() {
    let manual = include_str!("../../../docs/clickhouse-types.md");
    let blocks = manual.split("```").skip(1).step_by(2).map(|it| it.split_once('\n').unwrap().1);
    let [table, config, queries] = blocks.collect::<Vec<_>>().try_into().unwrap();
    let (source, server) = (Source::new(Major::V17), ClickHouse::new());
    let follower = follow(&source, &server);
    source.sql(
        "CREATE EXTENSION vector; CREATE DOMAIN geometry AS text;
         CREATE TABLE v (id int PRIMARY KEY, whole vector, half halfvec);
         ALTER TABLE v ALTER whole SET STORAGE EXTERNAL;
         INSERT INTO v VALUES (1, '[0.1,-0,1e-45,3.4e38]', '[0.1,65504]'), (2, NULL, NULL),
             (3, array_fill(1.5, '{2000}'), '[1]')",
    );
    with_config(until_current(&follower), "").succeeds();
    source.sql(&format!(
        "{table} INSERT INTO v SELECT id + 3, whole, half FROM v; UPDATE v SET half = '[2]' WHERE id = 3;
         ALTER TABLE v ADD added vector DEFAULT '[1,2]', ADD many vector[], ADD sparse sparsevec;
         UPDATE v SET many = ARRAY[added, NULL], sparse = added WHERE id = 1"
    ));
    with_config(until_current(&follower), config).succeeds();
    let mut statement = String::new();
    for line in queries.lines() {
        statement += &format!("{} ", line.split("; -- ").next().unwrap());
        if let Some((_, result)) = line.split_once("; -- ") {
            let query = std::mem::take(&mut statement)
                .replace("FROM sale", &format!("FROM {DATABASE}.sale"));
            assert_eq!(server.sql(&query), result, "{query}");
        }
    }
    assert_eq!(statement, "");
    assert_eq!(
        columns(&server, "v"),
        "id Int32, whole Array(Float32), half Array(Float32), added Array(Float32), \
         many Nullable(String), sparse Nullable(String)"
    );
    assert_eq!(
        server.sql("SELECT id FROM sink.v FINAL WHERE notEmpty(_exact) ORDER BY id"),
        "2\n5"
    );

    // Older rows get each of these types as a default.
    source.sql(
        r#"ALTER TABLE sale DROP closes, DROP details, DROP client, DROP server,
           ADD closes time DEFAULT '01:02:03.5', ADD details jsonb DEFAULT '{"a": 1}',
           ADD client inet DEFAULT '1.2.3.4', ADD server inet DEFAULT '::5'"#,
    );
    with_config(until_current(&follower), config).succeeds();
    let defaults = server.sql("SELECT closes, details.a, client, server FROM sink.sale FINAL");
    assert_eq!(defaults, "01:02:03.500000\t1\t1.2.3.4\t::5");
    verify(&follower).run().succeeds();
}
