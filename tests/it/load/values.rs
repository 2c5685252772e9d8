//! A loaded value is the same as a streamed one.

use std::collections::BTreeMap;

use super::{loader, reload};
use crate::rows::types::{CONTAINERS, EXTENSIONS};
use crate::support::values::{GENERATORS, OUTPUT_SETTINGS, scalar_values};
use crate::support::{Follower, Source, Walpump, each_major, newest};

const REFERENCES: &str = "
CREATE DOMAIN relation AS regclass; CREATE TYPE named AS (n int, r relation, ts regtype[]);
CREATE TABLE refs (a regproc[], d relation, ds relation[], c named);
INSERT INTO refs VALUES ('{now,NULL}', 'pg_class', '[2:2]={pg_type}', (1, 'pg_class', '{int4}')),
    ('{}', '-', NULL, (NULL, NULL, NULL)), (NULL, NULL, NULL, NULL);";

const HOSTILE: [&str; 12] = [
    "TimeZone = 'Asia/Kathmandu'",
    "DateStyle = 'SQL, DMY'",
    "IntervalStyle = iso_8601",
    "bytea_output = escape",
    "extra_float_digits = -5",
    "client_encoding = LATIN1",
    "search_path = gen",
    "standard_conforming_strings = off",
    "quote_all_identifiers = on",
    "default_transaction_isolation = serializable",
    "statement_timeout = 1",
    "idle_in_transaction_session_timeout = 1",
];

/// The text of each row's `new`, by table, as a JSON parser would round numbers.
fn rows(follower: &Follower) -> BTreeMap<String, Vec<String>> {
    let (changes, mut rows) = (follower.changes(), BTreeMap::<_, Vec<_>>::new());
    let text = std::fs::read_to_string(follower.sink_file()).unwrap();
    for (line, text) in changes.lines.iter().zip(text.lines()) {
        let new = text.split_once(r#","new":"#).map(|(_, new)| new.to_owned());
        rows.entry(line.name()).or_default().extend(new);
    }
    rows.values_mut().for_each(|rows| rows.sort());
    rows
}

#[test]
fn every_type_is_loaded_as_it_is_streamed_whatever_the_role_has_set() {
    each_major(|major| {
        let source = Source::new(major);
        source.sql(GENERATORS);
        let streamed = Follower::to_file(&source);
        streamed.catch_up();
        let mut script = format!("{OUTPUT_SETTINGS} SELECT setseed(0.{major}); BEGIN;");
        for (n, values) in scalar_values(major).iter().enumerate() {
            let (query, type_name) = (values.query(10), values.type_name);
            script += &format!("CREATE TABLE v{n} (v {type_name}); INSERT INTO v{n} {query};");
            if !["pg_node_tree", "vector"].iter().any(|part| type_name.contains(part)) {
                script += &format!(
                    "CREATE TABLE c{n} AS SELECT array_agg(v) AS a, (array_agg(r))[1] AS b FROM v{n} r;"
                );
            }
        }
        let extensions = EXTENSIONS.split("ALTER TABLE").next().unwrap();
        source.sql(&[&script, "COMMIT;", CONTAINERS, REFERENCES, extensions].concat());
        source.sql("CREATE ROLE odd LOGIN SUPERUSER");
        source.sql(&HOSTILE.map(|it| format!("ALTER ROLE odd SET {it};")).concat());
        streamed.catch_up();
        let loaded = loader(&source).with_url(source.url().replace("postgres@", "odd@"));
        loaded.catch_up();
        let (loaded, expected) = (rows(&loaded), rows(&streamed));
        assert!(loaded.keys().eq(expected.keys()));
        loaded.iter().for_each(|(table, rows)| assert_eq!(*rows, expected[table], "in {table}"));
        Walpump::new("verify").option("--state", streamed.state()).run().succeeds();
    });
}

#[test]
fn text_of_any_server_encoding_is_loaded_as_utf8() {
    let source = Source::new(newest());
    let words = [("LATIN1", "größe"), ("EUC_JP", "表ｱ丂"), ("SQL_ASCII", "naïve")];
    let follower = loader(&source);
    let mut run = follower.command().option("--until-lsn", "current");
    for (encoding, word) in words {
        source.sql(&format!(
            r#"CREATE DATABASE "{encoding}" ENCODING {encoding} TEMPLATE template0"#
        ));
        let script = r#"CREATE TYPE e AS ENUM ('WORD');
            CREATE TABLE "WORD" ("WORD" text PRIMARY KEY, e e, a text[], j jsonb);
            INSERT INTO "WORD" VALUES ('WORD', 'WORD', '{WORD,"WORD "}', '{"WORD": "WORD"}');"#;
        source.sql_in(encoding, &script.replace("WORD", word));
        run = run.option("--database", encoding);
    }
    run.run().succeeds();
    reload(&follower, "größe").succeeds();
    run.run().succeeds();
    let replica = follower.changes().replay();
    words.iter().for_each(|(encoding, _)| replica.assert_equals(&source, encoding, |_| true));
}

#[test]
fn values_both_compressed_and_out_of_line_are_loaded_and_streamed_whole() {
    const FILL: &str = "INSERT INTO z SELECT v, v FROM (
        SELECT string_agg(repeat(md5(g::text), 8), '') FROM generate_series(1, 1000) g
        UNION ALL SELECT repeat('a', 5000)) q (v)";
    let source = Source::new(newest());
    source.sql(
        r"CREATE TABLE z (a text COMPRESSION pglz, b text);
          SELECT 'ALTER TABLE z ALTER b SET COMPRESSION lz4' FROM pg_settings
          WHERE name = 'default_toast_compression' AND 'lz4' = ANY (enumvals) \gexec",
    );
    let follower = loader(&source);
    for _ in ["loaded", "streamed"] {
        source.sql(FILL);
        follower.catch_up();
    }
    let stored =
        "SELECT DISTINCT pg_column_compression(a), pg_column_size(a) > 8192 FROM z ORDER BY 2";
    assert_eq!(source.sql(stored), "pglz|f\npglz|t");
    follower.assert_equals_source();
}

#[test]
fn text_that_is_not_utf8_stops_the_stream_and_the_load_at_its_table_column_and_key() {
    let source = Source::new(newest());
    source.sql("CREATE DATABASE bytes ENCODING SQL_ASCII TEMPLATE template0");
    source.sql_in("bytes", "CREATE TABLE t (v text, id int PRIMARY KEY)");
    let [streamed, loaded] = [(); 2].map(|()| loader(&source).with_url(source.url_for("bytes")));
    streamed.catch_up();
    source.sql_in("bytes", r"INSERT INTO t VALUES ('naïve', 6), (E'caf\xE9', 7)");
    for follower in [streamed, loaded] {
        let outcome = follower.command().run().exits_with(3);
        outcome.says("column v (text) of public.t").says("in the row with id = 7");
    }
}
