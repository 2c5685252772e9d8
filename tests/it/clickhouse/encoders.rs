//! Rows that are encoded on the pool, against the same rows encoded in place.

use super::oracle::assert_equal;
use super::{DATABASE, columns, follow, until_current};
use crate::support::values::FOREIGN_HSTORE;
use crate::support::{ClickHouse, Follower, Scratch, Source, newest};

/// Large values that are set, left alone and moved to another key, foreign values, a COPY whose rows
/// share their chunks, rows too large for the pool, and schema changes in between.
const WORKLOAD: &str = "
    DO $$ BEGIN FOR i IN 1..120 LOOP
        INSERT INTO t SELECT 1000 * i + g, g, hstore('k', g::text), md5(g::text) FROM generate_series(1, i) g;
        INSERT INTO t VALUES (i, 0, 'a=>b', noise(100 + i));
        INSERT INTO p VALUES (i, noise(i));
        UPDATE t SET n = n + 1 WHERE id IN (i, i - 50);
        UPDATE t SET id = -id WHERE id = i - 60;
        DELETE FROM p WHERE id = i - 7;
        IF i % 50 = 0 THEN EXECUTE format('ALTER TABLE t ADD c%s int DEFAULT 1', i); END IF;
        IF i % 3 = 0 THEN COMMIT; END IF;
    END LOOP; END $$;
    COPY t (id) FROM PROGRAM 'seq 500 600';
    BEGIN;
    INSERT INTO t (id, v) VALUES (700, 'small'), (701, repeat('x', 5000000));
    UPDATE t SET n = 7 WHERE id IN (700, 701);
    COMMIT";

fn source() -> Source {
    let source = Source::new(newest());
    source.sql(FOREIGN_HSTORE);
    source.sql(
        "CREATE FUNCTION noise(n int) RETURNS text LANGUAGE sql VOLATILE
             RETURN (SELECT string_agg(md5(random()::text), '') FROM generate_series(1, n));
         CREATE TABLE t (id int PRIMARY KEY, n int, h hstore, v text DEFAULT noise(200));
         INSERT INTO t SELECT -g, g, 'k=>v', 'loaded' FROM generate_series(1000, 9000) g;
         CREATE TABLE p (id int PRIMARY KEY, v text) PARTITION BY HASH (id);
         CREATE TABLE p0 PARTITION OF p FOR VALUES WITH (MODULUS 2, REMAINDER 0);
         CREATE TABLE p1 PARTITION OF p FOR VALUES WITH (MODULUS 2, REMAINDER 1);
         ALTER TABLE p1 REPLICA IDENTITY FULL",
    );
    source
}

#[test]
fn the_pool_gives_clickhouse_the_same_versions_of_the_same_rows() {
    let (source, server) = (source(), ClickHouse::new());
    let pooled = follow(&source, &server);
    let inline = Follower::new(&source, &server.url("inline")).with_load();
    for script in ["", WORKLOAD] {
        source.sql(script);
        until_current(&pooled).args(["--encoders", "3"]).run().succeeds();
        until_current(&inline).args(["--encoders", "1"]).run().succeeds();
    }
    assert_equal(&source, &server);
    for table in ["t", "p"] {
        let digest = |of| {
            server.sql(&format!(
                "SELECT count(), sum(cityHash64(toString(tuple(*)))) FROM {of}.{table} FINAL"
            ))
        };
        assert_eq!(digest(DATABASE), digest("inline"), "{table}");
    }
}

#[test]
fn the_pool_gives_a_file_the_same_lines() {
    let source = source();
    let followers = [(Follower::to_file(&source), "3"), (Follower::to_file(&source), "1")];
    for script in ["", WORKLOAD] {
        source.sql(script);
        for (follower, count) in &followers {
            until_current(follower).args(["--encoders", count]).run().succeeds();
        }
    }
    let [pooled, inline] =
        followers.map(|(it, _)| std::fs::read_to_string(it.sink_file()).unwrap());
    assert!(inline.contains(r#""unchanged":["v"]"#) && inline.lines().count() > 7000);
    assert!(pooled == inline);
}

#[test]
fn the_pool_follows_a_column_that_becomes_nullable_and_names_the_first_misfit() {
    let (source, server, dir) = (Source::new(newest()), ClickHouse::new(), Scratch::new());
    source.sql("CREATE TABLE t (id int PRIMARY KEY, n int NOT NULL, day date)");
    let (follower, config) = (follow(&source, &server), dir.join("walpump.toml"));
    std::fs::write(&config, "[clickhouse.tables.'public.t']\ntypes = { n = 'Int8' }").unwrap();
    let run =
        || until_current(&follower).option("--config", &config).args(["--encoders", "3"]).run();
    run().succeeds();
    source.sql(
        "INSERT INTO t SELECT g, g / 1000, CASE WHEN g % 9000 > 0 THEN current_date ELSE 'infinity' END
         FROM generate_series(1, 200000) g",
    );
    run()
        .succeeds()
        .says("infinity in column day of public.t ")
        .says("128 in column n of public.t ");
    assert_eq!(columns(&server, "t"), "id Int32, n Nullable(Int8), day Nullable(Date32)");
    let counts = "SELECT countIf(n = intDiv(id, 1000)), countIf(n IS NULL AND _exact['n'] = toString(intDiv(id, 1000))),
                  countIf(id % 9000 = 0 AND _exact['day'] = 'infinity') FROM sink.t FINAL";
    assert_eq!(server.sql(counts), "127999\t72001\t22");
}
