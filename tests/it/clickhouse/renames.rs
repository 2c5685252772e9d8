//! A table's settings stay with it and its columns. Every withheld value here is `secret`.

use std::fs;

use super::{columns, follow, tables, until_current};
use crate::support::{ClickHouse, Follower, Outcome, Scratch, Source, Walpump, newest};

fn run_with(follower: &Follower, entries: &str) -> Outcome {
    let dir = Scratch::new();
    let settings = format!("[clickhouse]\nviews = 'plain'\n[clickhouse.tables]\n{entries}");
    fs::write(dir.join("walpump.toml"), settings).unwrap();
    until_current(follower).option("--config", dir.join("walpump.toml")).run()
}

/// The table's view, with the names of its columns.
fn shown(server: &ClickHouse, table: &str) -> String {
    let csv = server.sql(&format!("SELECT * FROM plain.{table} ORDER BY id FORMAT CSVWithNames"));
    csv.replace('"', "").replace('\n', " ")
}

#[track_caller]
fn assert_equal_and_no_secret(follower: &Follower, server: &ClickHouse) {
    for table in tables(server, "%").lines() {
        assert!(!server.sql(&format!("SELECT * FROM sink.{table}")).contains("secret"), "{table}");
    }
    let verify = Walpump::new("verify").option("--state", follower.state());
    verify.env("CLICKHOUSE_PASSWORD", ClickHouse::PASSWORD).run().succeeds();
}

#[test]
fn settings_stay_with_a_table_and_pass_to_one_that_takes_its_name() {
    const ENTRIES: &str =
        "'public.users' = { name = 'people', columns = ['n'], types = { n = 'UInt8' } }
        's.cards'.columns = ['n']\n'public.scratch'.columns = ['n']\n";
    let source = Source::builder(newest()).setting("wal_keep_size", "1GB").start();
    let server = ClickHouse::new();
    source.sql(
        "CREATE TABLE users (id int PRIMARY KEY, n int NOT NULL, ssn text DEFAULT 'secret');
         CREATE SCHEMA s; CREATE TABLE s.cards (LIKE users INCLUDING ALL);
         CREATE UNLOGGED TABLE scratch (LIKE users INCLUDING ALL);
         INSERT INTO users VALUES (1, 1); INSERT INTO s.cards VALUES (1, 1); INSERT INTO scratch VALUES (1, 1)",
    );
    let follower = follow(&source, &server);
    run_with(&follower, ENTRIES).succeeds();
    let outdated = follower.twin().with_load();
    source.sql(
        "ALTER TABLE users RENAME TO old; UPDATE old SET n = 2; ALTER SCHEMA s RENAME TO moved;
         ALTER TABLE scratch RENAME TO kept; ALTER TABLE kept SET LOGGED",
    );
    run_with(&follower, ENTRIES).succeeds();
    assert_eq!(shown(&server, "people"), "id,n 1,2");
    source.sql(
        "ALTER TABLE moved.cards SET SCHEMA public; UPDATE cards SET n = 3;
         CREATE TABLE users (LIKE old INCLUDING ALL); INSERT INTO users VALUES (4, 4)",
    );
    run_with(&follower, ENTRIES).succeeds();
    let all = ["people", "old", "cards", "kept"].map(|table| shown(&server, table));
    assert_eq!(all, ["id,n 4,4", "id,n 1,2", "id,n 1,3", "id,n 1,1"]);
    assert_eq!(columns(&server, "old"), "id Int32, n UInt8");

    source.sql(
        "BEGIN; ALTER TABLE users RENAME TO spare; ALTER TABLE old RENAME TO users;
         ALTER TABLE spare RENAME TO old; COMMIT; UPDATE users SET n = 5",
    );
    // The second replays all of these renames over tables that have had them.
    for follower in [&follower, &outdated] {
        run_with(follower, ENTRIES).succeeds();
        assert_eq!(["people", "old"].map(|table| shown(&server, table)), ["id,n 1,5", "id,n 4,4"]);
    }
    server.assert_reloads_were_allowed();
    for table in ["public.users", "public.old", "public.cards"] {
        server.allow_reloads(table, 1);
    }
    let widened = ENTRIES.replace("UInt8", "Int64");
    run_with(&follower, &widened).succeeds();
    assert_eq!(columns(&server, "old"), "id Int32, n Int64");
    assert_equal_and_no_secret(&follower, &server);

    run_with(&follower, &widened.replace("'s.cards'.columns = ['n']", "")).succeeds();
    assert_eq!(shown(&server, "cards"), "id,n,ssn 1,3,secret");
}

#[test]
fn settings_stay_with_their_columns() {
    const ENTRY: &str = "'public.t' = { columns = ['name', 'n', 'gone'], types = { n = 'UInt8' }, order_by = ['n'] }";
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, n int NOT NULL, name text, gone int, ssn text DEFAULT 'secret');
         ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1, 1, 'a', 1)",
    );
    let follower = follow(&source, &server);
    run_with(&follower, ENTRY).succeeds();
    source.sql(
        "BEGIN; ALTER TABLE t RENAME name TO spare; ALTER TABLE t RENAME ssn TO name;
         ALTER TABLE t RENAME spare TO ssn; COMMIT; ALTER TABLE t DROP gone; INSERT INTO t VALUES (2, 2, 'b')",
    );
    run_with(&follower, ENTRY).succeeds();
    assert_eq!(shown(&server, "t"), "id,n,ssn 1,1,a 2,2,b");

    server.assert_reloads_were_allowed();
    server.allow_reloads("public.t", 2);
    source.sql("ALTER TABLE t RENAME n TO m");
    let changed = ENTRY.replace("UInt8", "Int16");
    run_with(&follower, &changed).succeeds();
    assert_eq!(columns(&server, "t"), "id Int32, m Int16, ssn Nullable(String)");

    // A column that is filled beside the listed one, and then replaces it, needs its values.
    source.sql(
        "ALTER TABLE t ADD next int; UPDATE t SET next = id + 6; ALTER TABLE t RENAME next TO gone",
    );
    run_with(&follower, &changed).succeeds();
    assert_eq!(shown(&server, "t"), "id,m,ssn,gone 1,1,a,7 2,2,b,8");
    assert_equal_and_no_secret(&follower, &server);
}

#[test]
fn partitions_and_children_withhold_what_their_parents_do() {
    const ENTRIES: &str = "'public.root'.columns = ['n']\n'public.parent'.columns = ['n']
        'public.own'.columns = ['id', 'n', 'extra']\n'public.loose'.columns = ['n']\n";
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    source.sql(
        "CREATE TABLE root (id int PRIMARY KEY, n int, ssn text DEFAULT 'secret') PARTITION BY LIST (id);
         CREATE TABLE leaf (ssn text, n int, id int PRIMARY KEY); ALTER TABLE root ATTACH PARTITION leaf FOR VALUES IN (1);
         CREATE TABLE parent (LIKE root INCLUDING ALL); CREATE TABLE loose (LIKE root INCLUDING ALL);
         CREATE TABLE own (extra int DEFAULT 9) INHERITS (parent);
         CREATE TABLE open (LIKE root INCLUDING ALL) PARTITION BY LIST (id);
         INSERT INTO root VALUES (1, 1); INSERT INTO own VALUES (1, 1); INSERT INTO loose VALUES (1, 1)",
    );
    let follower = follow(&source, &server);
    run_with(&follower, ENTRIES).succeeds();
    // A table that is attached or detached is loaded into its new place.
    for table in ["public.leaf", "public.later", "public.open"] {
        server.allow_reloads(table, 1);
    }
    source.sql(
        "ALTER TABLE root RENAME TO renamed; ALTER TABLE renamed RENAME n TO m; ALTER TABLE renamed RENAME ssn TO n;
         CREATE TABLE later PARTITION OF renamed FOR VALUES IN (2); INSERT INTO renamed VALUES (2, 2);
         CREATE TABLE latest PARTITION OF renamed DEFAULT; INSERT INTO renamed VALUES (3, 3);
         ALTER TABLE renamed DETACH PARTITION leaf; ALTER TABLE renamed DETACH PARTITION later;
         ALTER TABLE parent RENAME n TO m; CREATE TABLE child () INHERITS (parent); INSERT INTO child VALUES (4, 4)",
    );
    run_with(&follower, ENTRIES).succeeds();
    let all = ["renamed", "leaf", "later", "child", "own"].map(|table| shown(&server, table));
    assert_eq!(all, ["id,m 3,3", "m,id 1,1", "id,m 2,2", "id,m 4,4", "id,m,extra 1,1,9"]);

    source.sql("ALTER TABLE open ATTACH PARTITION loose DEFAULT");
    run_with(&follower, ENTRIES).exits_with(3).says("column ssn of public.loose, in public.open");
    run_with(&follower, &format!("{ENTRIES}'public.open'.columns = ['n']")).succeeds();
    assert_eq!(shown(&server, "open"), "id,n 1,1");
    assert_equal_and_no_secret(&follower, &server);
}
