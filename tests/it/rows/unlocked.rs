//! Shapes that change with no exclusive lock on the table, and rows that contradict their shape.

use walpump::wal::Major;

use super::attached;
use crate::clickhouse::{follow, oracle};
use crate::support::{
    ClickHouse, Follower, Source, Walpump, each_major, newest, releases, wait_until,
};

/// Stored out of line, as it does not compress.
const LARGE: &str = "(SELECT string_agg(md5(g::text), '') FROM generate_series(1, 400) g)";
const CLUSTER: &str = "CLUSTER %s USING pg_toast_%s_index";
const INDEXED: &str = "CREATE TABLE indexed (id int PRIMARY KEY, code int NOT NULL);
    CREATE UNIQUE INDEX code ON indexed (code);
    ALTER TABLE indexed REPLICA IDENTITY USING INDEX code;";

fn edit_column(table: &str, column: &str, assignment: &str) -> String {
    format!(
        "UPDATE pg_attribute SET {assignment} WHERE attrelid = '{table}'::regclass AND attname = '{column}';"
    )
}

fn set_valid(index: &str, is_valid: bool) -> String {
    format!("UPDATE pg_index SET indisvalid = {is_valid} WHERE indexrelid = '{index}'::regclass;")
}

/// In `statement`, the first `%s` is the TOAST table of `table`, and a second is its OID.
fn on_toast(table: &str, statement: &str) -> String {
    format!(
        "SELECT format('{statement}', reltoastrelid::regclass, oid) FROM pg_class WHERE relname = '{table}' \\gexec\n"
    )
}

/// Runs `meanwhile` after the first phase of a concurrent drop of the index `code`.
fn while_dropping_index(source: &Source, meanwhile: impl FnOnce()) {
    let (mut open, mut dropper) = (source.session(), source.session());
    open.run("BEGIN; INSERT INTO indexed VALUES (1, 1), (2, 2), (3, 3); COMMIT");
    open.run("BEGIN; DELETE FROM indexed WHERE id = 3");
    dropper.start("DROP INDEX CONCURRENTLY code");
    let is_valid = "SELECT indisvalid FROM pg_index WHERE indexrelid = 'code'::regclass";
    wait_until("the index is invalid", || source.sql(is_valid) == "f");
    meanwhile();
    open.run("COMMIT");
    dropper.finish();
}

/// A table's lines, each `schema` as its key and its nullable columns.
fn story(follower: &Follower, table: &str) -> Vec<String> {
    let changes = follower.changes().of(table);
    let lines = changes.lines.iter().zip(changes.summaries());
    let tell = lines.map(|(line, summary)| {
        let nullable = line.list("columns").iter().filter(|column| column["nullable"] == true);
        let nullable: Vec<_> = nullable.map(|column| column["name"].as_str().unwrap()).collect();
        match line.op() {
            "schema" => format!("{} key {} null {}", line.name(), line["key"], nullable.join(",")),
            _ => summary.clone(),
        }
    });
    tell.map(|line| line.replace('"', "").trim_end().to_owned()).collect()
}

#[test]
fn each_change_that_takes_no_exclusive_lock_is_followed() {
    each_major(|major| {
        let source = Source::new(major);
        source.sql(&format!(
            "{INDEXED}
             CREATE TABLE edited (id int PRIMARY KEY, v text NOT NULL);
             CREATE TABLE toasted (id int PRIMARY KEY, v text);
             CREATE TABLE rebuilt (id int PRIMARY KEY);
             CREATE TABLE whole (id int PRIMARY KEY) PARTITION BY LIST (id);
             CREATE TABLE part PARTITION OF whole FOR VALUES IN (1);"
        ));
        let follower = attached(&source);

        source.sql("REINDEX INDEX CONCURRENTLY code");
        while_dropping_index(&source, || _ = source.sql("INSERT INTO indexed VALUES (4, 4)"));

        let mut open = source.session();
        open.run("BEGIN; GRANT SELECT ON edited TO PUBLIC; INSERT INTO edited VALUES (1, 'a')");
        source.sql(&edit_column("edited", "v", "attnotnull = false"));
        open.run("LOCK edited IN SHARE MODE; INSERT INTO edited VALUES (2, NULL); COMMIT");
        source.sql(&format!(
            "BEGIN; {} INSERT INTO edited VALUES (3, 'c'); COMMIT;
             UPDATE pg_class SET relname = 'renamed', relreplident = 'f' WHERE relname = 'edited';
             DELETE FROM renamed WHERE id = 1;",
            edit_column("edited", "v", "attname = 'w'")
        ));

        for statement in ["VACUUM FULL %s", "REINDEX TABLE %s", "REINDEX TABLE CONCURRENTLY %s"] {
            source.sql(&on_toast("toasted", statement));
            source.sql(&format!("INSERT INTO toasted SELECT count(*), {LARGE} FROM toasted"));
        }
        let cluster = on_toast("toasted", CLUSTER);
        source.sql(&format!("BEGIN; {cluster} UPDATE toasted SET v = 'x' || v; COMMIT"));

        source.sql("REINDEX TABLE CONCURRENTLY rebuilt");
        source.sql(&set_valid("rebuilt_pkey", false));
        source.sql(&set_valid("rebuilt_pkey", true));
        source.sql("INSERT INTO rebuilt VALUES (1); DELETE FROM rebuilt");

        source.sql(
            "INSERT INTO whole VALUES (1); ALTER TABLE whole DETACH PARTITION part CONCURRENTLY",
        );
        if major >= Major::V18 {
            source.sql(
                "CREATE TABLE checked (v int); ALTER TABLE checked ADD CONSTRAINT v NOT NULL v NOT VALID;
                 ALTER TABLE checked VALIDATE CONSTRAINT v",
            );
        }
        follower.catch_up();

        let indexed = story(&follower, "indexed");
        let expected = ["indexed key [id] null", "insert indexed 4,4", "delete indexed old 3"];
        assert_eq!(indexed[4..], expected);
        let expected = [
            "edited key [id] null v",
            "insert edited 1,a",
            "insert edited 2,null",
            "edited key [id] null w",
            "insert edited 3,c",
            "renamed key [id] null w",
            "delete renamed old 1,a",
        ];
        assert_eq!(story(&follower, "edited"), expected);
        let expected = [
            "rebuilt key [] null",
            "rebuilt key [id] null",
            "insert rebuilt 1",
            "delete rebuilt old 1",
        ];
        assert_eq!(story(&follower, "rebuilt"), expected);
        let part = follower.changes().of("part").only(|line| line.op() == "schema").lines;
        assert_eq!(Vec::from_iter(part.iter().map(|it| it["root"].is_null())), [false, true]);
        if major >= Major::V18 {
            assert_eq!(story(&follower, "checked").last().unwrap(), "checked key [] null");
        }
        let toasted = follower.changes().of("toasted");
        toasted.replay().assert_equals(&source, "app", |name| name == "toasted");
    });
}

#[test]
fn behind_the_fence_a_toast_table_is_rewritten_alone_and_a_null_comes_before_not_null() {
    let source = Source::new(newest());
    source.sql("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a')");
    let follower = Follower::to_file(&source).with_load();
    let mut run = follower.command().args(["--no-module", "--until-lsn", "current"]);
    run.run().succeeds();
    let cluster = on_toast("t", CLUSTER);
    source.sql(&format!("BEGIN; {cluster} UPDATE t SET v = {LARGE}; COMMIT"));
    run.run().succeeds();
    follower.assert_equals_source();
    source.sql(
        "BEGIN; ALTER TABLE t ADD w int; INSERT INTO t VALUES (2); UPDATE t SET w = 1;
         ALTER TABLE t ALTER w SET NOT NULL; COMMIT",
    );
    run.run().exits_with(3).says("public.t is ambiguous").says("then made NOT NULL");
}

#[test]
fn clickhouse_stays_equal_while_the_identity_index_is_dropped() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    source.sql(&format!("{INDEXED} CREATE TABLE edited (id int PRIMARY KEY, v text NOT NULL)"));
    let follower = follow(&source, &server);
    follower.catch_up();
    while_dropping_index(&source, || {
        source.sql("UPDATE indexed SET code = 7 WHERE id = 1; DELETE FROM indexed WHERE id = 2");
    });
    source.sql(&edit_column("edited", "v", "attnotnull = false"));
    source.sql("INSERT INTO edited VALUES (1, NULL)");
    follower.catch_up();
    // With no identity, WAL does not say which rows changed.
    server.allow_reloads("public.indexed", 1);
    oracle::assert_equal(&source, &server);
}

/// A session sees another's catalog edit only when it next takes a new lock, so it can write rows
/// that the edit does not allow.
#[test]
fn a_row_that_contradicts_its_shape_stops_the_run_until_a_reload() {
    let source = Source::new(newest());
    source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, code int NOT NULL, v text);
         CREATE UNIQUE INDEX code ON t (code); INSERT INTO t SELECT g, g FROM generate_series(1, 3) g",
    );
    let follower = Follower::to_file(&source).with_load();
    let set_identity =
        |to| format!("UPDATE pg_class SET relreplident = '{to}' WHERE relname = 't';");
    let choose_code =
        "UPDATE pg_index SET indisreplident = true WHERE indexrelid = 'code'::regclass;";
    let cases = [
        (
            "DELETE FROM t WHERE id = 1",
            set_identity('i') + choose_code,
            "its old key lacks column code",
            "",
        ),
        (
            "DELETE FROM t WHERE id = 2",
            set_identity('f'),
            "WAL lacks its old row",
            "ALTER TABLE t REPLICA IDENTITY NOTHING",
        ),
        ("DELETE FROM t WHERE id = 3", set_identity('d'), "WAL lacks its old key", ""),
        (
            "INSERT INTO t VALUES (4, 4, NULL)",
            edit_column("t", "v", "attnotnull = true"),
            "column v is NOT NULL",
            "UPDATE t SET v = 'd'; ALTER TABLE t ADD w int",
        ),
        (
            "INSERT INTO t VALUES (5, 5, 'e', 5)",
            "DELETE FROM pg_attribute WHERE attrelid = 't'::regclass AND attname = 'w';
             UPDATE pg_class SET relnatts = 3 WHERE relname = 't';"
                .into(),
            "holds more than",
            "",
        ),
    ];
    for (row, edit, cause, afterwards) in cases {
        follower.catch_up();
        let rows_before = follower.changes().row_summaries();
        let mut open = source.session();
        open.run(&format!("BEGIN; {row}"));
        source.sql(&format!("BEGIN; {edit} COMMIT"));
        open.run("COMMIT");
        for _ in 0..2 {
            let stopped = follower.command().option("--until-lsn", "current").run().exits_with(3);
            stopped.says("public.t").says(" at 0/").says(cause).says("`walpump reload public.t ");
            assert_eq!(follower.changes().row_summaries(), rows_before);
        }
        source.sql(afterwards);
        Walpump::new("reload").arg("public.t").option("--state", follower.state()).run().succeeds();
        follower.catch_up();
        follower.assert_equals_source();
    }
}

#[test]
fn no_kind_of_analyze_or_vacuum_costs_a_hold() {
    each_major(|major| {
        let source = Source::new(major);
        source.sql(&format!(
            "CREATE TABLE whole (id int PRIMARY KEY, v text) PARTITION BY LIST (id);
             CREATE TABLE part PARTITION OF whole DEFAULT; CREATE INDEX ON part (length(v));
             CREATE STATISTICS a ON id, v FROM part; CREATE STATISTICS b ON id, v FROM whole;
             CREATE TABLE parent (id int); CREATE TABLE child () INHERITS (parent);
             CREATE TABLE empty (id int PRIMARY KEY);
             INSERT INTO whole SELECT generate_series(1, 50), {LARGE}; INSERT INTO child VALUES (1)"
        ));
        let follower = attached(&source);
        source.sql(
            "ANALYZE whole, parent, empty; DELETE FROM whole WHERE id > 9; VACUUM (FREEZE, ANALYZE);
             BEGIN; CREATE TEMP TABLE scratch (id int PRIMARY KEY, v text); ANALYZE empty, scratch, whole;
             ALTER TABLE scratch ADD w int; CREATE INDEX ON scratch (v); CLUSTER scratch USING scratch_pkey;
             INSERT INTO child VALUES (2); ANALYZE parent; COMMIT;
             UPDATE scratch SET w = 1; CREATE INDEX ON scratch (w); REINDEX TABLE scratch; TRUNCATE scratch",
        );
        follower.catch_up();
        assert_eq!(follower.report()["holds"], 0);
    });
}

#[test]
fn an_edit_that_the_first_release_missed_is_read_after_a_grant() {
    let source = Source::new(newest());
    source.sql("CREATE TABLE t (id int PRIMARY KEY, v text NOT NULL)");
    let follower = Follower::to_file(&source).with_load();
    let released = follower.with_run_options(Walpump::released(releases().next().unwrap(), "run"));
    let mut released = released.option("--until-lsn", "current");
    released.run().succeeds();
    source.sql(&edit_column("t", "v", "attnotnull = false"));
    released.run().succeeds();
    source.sql("INSERT INTO t VALUES (1, NULL)");
    follower.command().option("--until-lsn", "current").run().exits_with(3).says("is NOT NULL");
    source.sql("GRANT SELECT ON t TO postgres");
    Walpump::new("reload").arg("public.t").option("--state", follower.state()).run().succeeds();
    follower.catch_up();
    follower.assert_equals_source();
}
