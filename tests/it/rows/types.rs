//! Values arrive as PostgreSQL prints them, whatever their type and the database's encoding.

use walpump::wal::Major;

use super::attached;
use crate::support::values::{FOREIGN_HSTORE, GENERATORS, OUTPUT_SETTINGS, scalar_values};
use crate::support::{Follower, Source, Walpump, each_major, newest};

pub const CONTAINERS: &str = r#"
CREATE TYPE mood AS ENUM ('ok', 'so "so"', '');
CREATE DOMAIN positive AS int CHECK (VALUE > 0);
CREATE DOMAIN moods AS mood[];
CREATE TYPE pair AS (gone int, m moods, p positive, r numrange);
ALTER TYPE pair DROP ATTRIBUTE gone;
CREATE TYPE textrange AS RANGE (subtype = text);
CREATE TABLE nested (m mood, p positive, c pair[], t textrange, ts textmultirange, d datemultirange, a int[]);
INSERT INTO nested VALUES
    ('so "so"', 1, ARRAY[('{ok,""}', 2, '[1.50,)')::pair, NULL, (NULL, NULL, 'empty')::pair],
     textrange('', 'a "b\', '(]'), '{[a,b),["c d",)}', '{[2000-01-01,infinity]}', '{{1,NULL},{3,4}}'),
    ('', NULL, '{}', 'empty', '{}', '{(,)}', '[0:1]={1,2}');
CREATE TABLE spans AS SELECT int4range(-n, n), int8multirange(int8range(n, n + 2), int8range(NULL, -n)),
    numrange(n / 7.0, n, '[]'), tstzrange(to_timestamp(n * 1e7), NULL), tsrange(NULL, 'epoch')
FROM generate_series(0, 20) n;"#;

pub const EXTENSIONS: &str = r#"
CREATE EXTENSION hstore; CREATE EXTENSION ltree; CREATE EXTENSION citext;
CREATE TYPE tagged AS (n int, h hstore, q lquery[]);
CREATE TABLE extended (id int PRIMARY KEY, h hstore, l ltree, c citext, ls ltree[], t tagged);
INSERT INTO extended VALUES (1, 'a=>"b \"c\"", é=>NULL', 'a.b', 'MiXed', '{a.b,NULL,""}', (1, 'k=>v', '{"a.*{1,2}"}'));
INSERT INTO extended (id, h, c)
SELECT 2, hstore(array_agg(md5(g::text)), array_agg(g::text)), repeat('Ab', 9000) FROM generate_series(1, 900) g;
ALTER TABLE extended ADD older hstore DEFAULT 'x=>y';"#;

const DROPPED_EXTENSION: &str = "
CREATE EXTENSION cube; CREATE TABLE brief (id int PRIMARY KEY, place cube);
INSERT INTO brief VALUES (1, '1,2');
DROP EXTENSION cube CASCADE;";

#[test]
fn every_type_arrives_as_postgres_prints_it() {
    each_major(|major| {
        let source = Source::new(major);
        source.sql(GENERATORS);
        let follower = attached(&source);
        let mut script = format!("{OUTPUT_SETTINGS} SELECT setseed(0.{major}); BEGIN;");
        for (n, values) in scalar_values(major).iter().enumerate() {
            let (query, type_name) = (values.query(20), values.type_name);
            script += &format!("CREATE TABLE v{n} (v {type_name}); INSERT INTO v{n} {query};");
            // These have no array type, are arrays themselves, or print as OIDs.
            if !["pg_node_tree", "vector", "reg"].iter().any(|part| type_name.contains(part)) {
                script += &format!(
                    "CREATE TABLE c{n} AS SELECT array_agg(v) AS a, array_agg(r) AS b FROM v{n} r;"
                );
            }
        }
        source.sql(&[&script, "COMMIT;", CONTAINERS, DROPPED_EXTENSION, EXTENSIONS].concat());
        follower.catch_up();
        follower.assert_equals_source();
        assert_eq!(follower.changes().of("brief").row_summaries(), ["insert brief 1,(1, 2)"]);
    });
}

#[test]
fn an_extension_value_that_cannot_be_printed_is_an_error_that_names_its_column() {
    let source = Source::builder(newest()).setting("wal_keep_size", "1GB").start();
    source.sql(FOREIGN_HSTORE);
    source.sql("CREATE TABLE t (id int PRIMARY KEY, tags hstore)");
    let follower = Follower::to_file(&source);
    let mut without_module = follower.command().args(["--no-module", "--until-lsn", "current"]);
    without_module.run().succeeds();
    source.sql("INSERT INTO t VALUES (1, NULL); INSERT INTO t VALUES (2, 'a=>b')");
    without_module.run().exits_with(3).says("tags").says("--no-module");

    follower.catch_up();
    assert_eq!(follower.changes().row_summaries(), ["insert t 1,null", r#"insert t 2,"a"=>"b""#]);
    let drain = Walpump::new("drain").arg(source.data_dir().join("pg_wal"));
    let mut drain = drain.option("--descriptors", follower.state().join("descriptors.log"));
    drain.run().exits_with(3).says("tags").says("walpump run");
}

/// conda-forge has pgvector for this major.
#[test]
fn common_extensions_need_neither_the_module_nor_a_shadow() {
    let source = Source::builder(Major::V17).setting("wal_keep_size", "1GB").start();
    source.sql(
        "CREATE EXTENSION citext; CREATE EXTENSION hstore; CREATE EXTENSION ltree; CREATE EXTENSION vector;
         CREATE TABLE t (c citext, h hstore, l ltree[], v vector, half halfvec, s sparsevec)",
    );
    let follower = Follower::to_file(&source);
    let mut without_module = follower.command().args(["--no-module", "--until-lsn", "current"]);
    without_module.run().succeeds();
    source.sql(
        "INSERT INTO t SELECT 'Ab', 'a=>b', '{a.b}', array_agg(n / 7.0), '[0.1]', '{2:1}/3'
         FROM generate_series(1, 5000) n",
    );
    without_module.run().succeeds();
    follower.assert_equals_source();
    let drain = Walpump::new("drain").arg(source.data_dir().join("pg_wal"));
    let mut drain = drain.option("--descriptors", follower.state().join("descriptors.log"));
    let drained = drain.run().succeeds().stdout;
    let written = std::fs::read_to_string(follower.sink_file()).unwrap();
    assert_eq!(drained.lines().last().unwrap(), written.lines().last().unwrap());
}

#[test]
fn text_of_any_server_encoding_arrives_as_utf8() {
    let source = Source::new(newest());
    for (encoding, word) in [("LATIN1", "größe"), ("EUC_JP", "表ｱ丂"), ("SQL_ASCII", "naïve")]
    {
        source
            .sql(&format!("CREATE DATABASE \"{encoding}\" ENCODING {encoding} TEMPLATE template0"));
        let follower = Follower::to_file(&source).with_url(source.url_for(encoding));
        follower.catch_up();
        let script = r#"
            CREATE EXTENSION citext; CREATE TYPE e AS ENUM ('WORD');
            CREATE TABLE "WORD" ("WORD" text PRIMARY KEY, e e, a text[], j jsonb, c citext, big text);
            INSERT INTO "WORD" VALUES ('WORD', 'WORD', '{WORD,"WORD "}', '{"WORD": "WORD"}', 'WORD',
                                       repeat('WORD', 100000));
            ALTER TABLE "WORD" ADD older text DEFAULT 'WORD';"#;
        source.sql_in(encoding, &script.replace("WORD", word));
        follower.catch_up();
        follower.changes().replay().assert_equals(&source, encoding, |_| true);
    }
}
