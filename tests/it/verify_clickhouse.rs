//! `walpump verify` reads ClickHouse back, whatever types, columns and partitions it was sent.

use std::fs;

use crate::load::writers::{TABLES, while_writing};
use crate::support::{ClickHouse, Follower, Source, Walpump, newest};
use crate::verify::shows;

const SCHEMA: &str = r#"
CREATE TABLE typed (id int PRIMARY KEY, b bool, i int8, o oid, f float4, g float8, n numeric(9, 3),
    wide numeric(70, 20), d date, t timestamp, z timestamptz[], u uuid, "a`b" text[], j jsonb);
INSERT INTO typed SELECT k, k % 2 = 0, (k - 2500) * 10 ^ 15, 4000000000, k / 7.0, -1e300 / k,
    (k - 2500) / 1000.0, (k - 2500) * 1e45 / 3, date '1960-01-01' + k,
    timestamp '1969-12-31' + k * interval '61.000013 s', ARRAY[now(), NULL], md5(k::text)::uuid,
    ARRAY['', 'NULL', NULL, 'é "\', k::text], '{"a": 1.10}' FROM generate_series(1, 5000) k;
INSERT INTO typed (id, z, "a`b") VALUES (0, '{}', ARRAY[repeat('x', 1000000)]);
CREATE TABLE chosen (id int PRIMARY KEY, secret text, price numeric, tag text);
INSERT INTO chosen VALUES (1, 'a', 1.5, 'x'), (2, 'b', 2, NULL), (3, 'c', 3, 'x');
CREATE TABLE parted (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
CREATE TABLE low PARTITION OF parted FOR VALUES FROM (0) TO (10);
CREATE TABLE high (v text, id int NOT NULL);
ALTER TABLE parted ATTACH PARTITION high FOR VALUES FROM (10) TO (20);
INSERT INTO parted VALUES (1, 'a'), (11, 'b'), (12, 'c');
CREATE TABLE bare AS SELECT 'twice' AS v FROM generate_series(1, 2);"#;

const SETTINGS: &str = r#"
[clickhouse.tables."public.chosen"]
name = "renamed"
columns = ["price", "tag"]
types = { price = "Decimal(12, 2)", tag = "LowCardinality(String)" }"#;

pub fn verify(follower: &Follower) -> Walpump {
    let command = Walpump::new("verify").option("--state", follower.state());
    command.env("CLICKHOUSE_PASSWORD", ClickHouse::PASSWORD)
}

#[test]
fn a_replica_is_equal_until_it_is_tampered_with_and_then_the_keys_are_named() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    source.sql(SCHEMA);
    let follower = Follower::new(&source, &server.url("db")).with_load();
    let config = follower.state().with_extension("toml");
    fs::write(&config, SETTINGS).unwrap();
    let run = || follower.command().option("--config", &config).option("--until-lsn", "current");
    run().run().succeeds();
    source.sql("UPDATE typed SET b = NULL WHERE id = 7; DELETE FROM typed WHERE id = 8");
    run().run().succeeds();
    let equal = ["typed: equal, 5000 rows", "high: equal, 2 rows", "columns not sent: secret"];
    shows(&verify(&follower).run().succeeds(), &equal);
    let mistyped = || verify(&follower).env("CLICKHOUSE_PASSWORD", "wrong");
    mistyped().run().exits_with(3).says("refused the login");
    mistyped().env("WALPUMP_SINK", server.url("db")).run().succeeds();

    for tampering in [
        "ALTER TABLE db.parted DELETE WHERE id = 11 SETTINGS mutations_sync = 1",
        "ALTER TABLE db.renamed UPDATE price = 2.25 WHERE id = 2 SETTINGS mutations_sync = 1",
        "INSERT INTO db.renamed (id) VALUES (4)",
        "ALTER TABLE db.bare DELETE WHERE _lsn % 2 = 0 SETTINGS mutations_sync = 1",
    ] {
        server.sql(tampering);
    }
    let changed =
        r#"different id=2: price is "2.25, with 2 in _exact" in the sink and 2 in the source"#;
    let named = ["missing id=11", "low: equal", changed, "extra id=4", r#"missing v="twice""#];
    let running = follower.command().option("--config", &config).spawn().streaming();
    shows(&verify(&follower).run().exits_with(3).says("3 of 5"), &named);
    running.terminate().succeeds();
}

#[test]
fn writes_meanwhile_give_no_false_difference() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    source.sql(TABLES);
    let follower = Follower::new(&source, &server.url("db")).with_load();
    follower.catch_up();
    let mut running = follower.spawn();
    while_writing(&source, || {
        running.wait_until("rows are left out as changed", |_| {
            let outcome = verify(&follower).run().succeeds();
            shows(&outcome, &["public.bare: equal", "public.keyed: equal"]);
            outcome.stdout.contains("changed meanwhile")
        });
    });
}
