//! What a released walpump left behind is resumed: no row is lost or doubled, and no table is
//! loaded again.

use std::os::unix::process::ExitStatusExt;

use serde_json::Value;
use walpump::catalog::LOG_FILE;
use walpump::state::Checkpoint;

use crate::clickhouse::{columns, follow, oracle};
use crate::ddl;
use crate::load::reload;
use crate::support::{Changes, ClickHouse, Follower, Source, Walpump, newest, releases};
use crate::tools::with_config;
use crate::verify::shows;
use crate::verify_clickhouse::verify;

const TABLES: &str = "
CREATE TYPE mood AS ENUM ('ok');
CREATE TABLE t (id int PRIMARY KEY, m mood, body text); ALTER TABLE t ALTER body SET STORAGE EXTERNAL;
INSERT INTO t VALUES (1, 'ok', repeat('large', 2000)), (2, NULL, 'small');
CREATE TABLE keyless AS SELECT 'twice' AS v FROM generate_series(1, 2);
CREATE TABLE widened (id int PRIMARY KEY, d date); INSERT INTO widened VALUES (1, 'infinity');
CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY RANGE (id);
CREATE TABLE leaf PARTITION OF parted DEFAULT; INSERT INTO parted VALUES (1);
CREATE TABLE kept (id int PRIMARY KEY); INSERT INTO kept VALUES (1);
CREATE TABLE prepared (id int PRIMARY KEY, v text); INSERT INTO prepared VALUES (1, 'a');
CREATE TABLE unfinished AS SELECT g AS n FROM generate_series(1, 3000) g;";

/// What the release streams. The prepared transaction's rows have three shapes.
const BEFORE: &str = "
ALTER TABLE t ADD n int DEFAULT 7; CREATE TABLE old_name (id int PRIMARY KEY);
INSERT INTO old_name VALUES (1); ALTER TABLE old_name RENAME TO renamed;
BEGIN; INSERT INTO prepared VALUES (2, 'b'); ALTER TABLE prepared ADD w int DEFAULT 1;
INSERT INTO prepared VALUES (3, 'c', 3); ALTER TABLE prepared DROP v; INSERT INTO prepared VALUES (4, 4);
CREATE TABLE born AS SELECT 1 AS id; PREPARE TRANSACTION 'open';";

const AFTER: &str = "
COMMIT PREPARED 'open'; ALTER TABLE t DROP n; ALTER TABLE widened RENAME d TO day;
VACUUM FULL kept; VACUUM FULL pg_class; INSERT INTO prepared VALUES (5, 5);";

/// Changes every table but `prepared`, which is locked. A keyless table shows a doubled row.
fn write_rows(source: &Source, id: u32) {
    source.sql(&format!(
        "INSERT INTO t (id) VALUES ({id}); UPDATE t SET m = 'ok'; DELETE FROM t WHERE id = {id} - 1;
         INSERT INTO keyless VALUES ('again'); INSERT INTO unfinished VALUES (0);
         INSERT INTO widened VALUES ({id}, '2020-01-01'); INSERT INTO parted VALUES ({id});
         INSERT INTO kept VALUES ({id})"
    ));
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    /// SIGTERM, while a load waits for a lock.
    Clean,
    /// `kill -9` in the middle of a load, which leaves the shadow running.
    Killed,
}

fn run(follower: &Follower, walpump: Walpump) -> Walpump {
    follower.with_run_options(walpump).option("--shadow-rel", "public.kept")
}

/// Leaves a state in which `unfinished` has yet to get its first rows.
fn leave_state(follower: &Follower, commit: &str, ending: Ending) {
    let source = follower.source();
    let released = || run(follower, Walpump::released(commit, "run"));
    let catch_up = || {
        let mut command = released().args(["--exclude-table", "public.unfinished"]);
        command = command.option("--until-lsn", "current");
        command.run().succeeds();
    };
    source.sql(TABLES);
    catch_up();
    let mut blocker = source.session();
    source.sql(BEFORE);
    write_rows(source, 10);
    catch_up();

    blocker.run("BEGIN; LOCK unfinished");
    let mut running = released().env("WALPUMP_FAILPOINT", "rows loaded:1").spawn();
    running.wait_until("a load is owed", |_| {
        !Checkpoint::of(&follower.state())
            .unwrap()
            .foremost()
            .unwrap()
            .resume
            .roster
            .unsynced
            .is_empty()
    });
    if ending == Ending::Clean {
        running.terminate().succeeds();
        blocker.run("COMMIT");
    } else {
        source.sql("INSERT INTO keyless VALUES ('last')");
        follower.wait_for_replay(&mut running);
        blocker.run("COMMIT");
        assert_eq!(running.wait().status.signal(), Some(9));
    }
}

/// The commands that only read a state, before the current binary has run on it.
fn inspect(follower: &Follower) {
    let on_state = |name| Walpump::new(name).option("--state", follower.state());
    let status = on_state("status").arg("--json").run().succeeds();
    let status: Value = serde_json::from_str(&status.stdout).unwrap();
    assert_eq!(status["load"]["tables_owed"], 1, "{status}");
    shows(&on_state("timeline").arg("old_name").run().succeeds(), &["to renamed"]);
    shows(&on_state("timeline").arg("prepared").run().succeeds(), &["column v dropped"]);

    let verify = || verify(follower);
    let some = ["t", "widened", "leaf", "kept"].map(|name| format!("--table=public.{name}"));
    shows(&verify().args(some).run().succeeds(), &["t: equal, 3 rows", "widened: equal, 2 rows"]);
    verify().arg("--table=public.unfinished").run().exits_with(1);

    let drain = Walpump::new("drain").arg(follower.source().data_dir().join("pg_wal"));
    let drained = drain.option("--descriptors", follower.state().join(LOG_FILE)).run().succeeds();
    let rows = Changes::parse(&drained.stdout).of("renamed").row_summaries();
    assert_eq!(rows, ["insert old_name 1"]);
}

fn resume(follower: &Follower) {
    let (source, current) = (follower.source(), || run(follower, Walpump::new("run")));
    write_rows(source, 20);
    let mut running = current().spawn().streaming();
    source.sql(AFTER);
    write_rows(source, 30);
    follower.wait_for_replay(&mut running);
    follower.assert_equal_catalog("app");
    assert_eq!(follower.shadow_sql("app", "SELECT id FROM kept ORDER BY id"), "1\n10\n20\n30");
    running.terminate().succeeds();
    // This start reads what the current binary has stored.
    current().option("--until-lsn", "current").run().succeeds();
    follower.assert_clean_shadow_log();
}

fn each_state(mut test: impl FnMut(&Source, &dyn Fn(&Follower))) {
    for commit in releases() {
        for ending in [Ending::Clean, Ending::Killed] {
            println!("{commit}, {ending:?}");
            test(&ddl::source(newest()), &|follower| {
                leave_state(follower, commit, ending);
                inspect(follower);
                resume(follower);
            });
        }
    }
}

#[test]
fn a_released_state_with_a_file_sink_is_resumed() {
    each_state(|source, upgrade| {
        let follower = Follower::to_file(source).with_load();
        upgrade(&follower);
        follower.assert_equals_source();
        let loads = follower.changes().only(|line| line.op() == "truncate");
        for name in ["t", "keyless", "widened", "leaf", "kept", "prepared"] {
            assert_eq!(loads.of(name).lines.len(), 1, "loads of {name}");
        }
        assert!(loads.of("renamed").lines.is_empty() && loads.of("born").lines.is_empty());
    });
}

#[test]
fn a_released_state_with_a_clickhouse_sink_is_resumed() {
    let server = ClickHouse::new();
    each_state(|source, upgrade| {
        upgrade(&follow(source, &server));
        oracle::assert_equal(source, &server);
        assert_eq!(server.sql("SELECT any(toTypeName(day)) FROM sink.widened"), "Nullable(String)");
        server.clear();
    });
}

const TYPED: &str = "
CREATE TYPE mood AS ENUM ('ok'); CREATE DOMAIN amount AS numeric(12, 2);
CREATE TABLE t (day date PRIMARY KEY, n numeric DEFAULT 1.50, m mood DEFAULT 'ok', a amount DEFAULT 2,
    i interval[] DEFAULT '{1 mon}', tags text[], at timestamp, d numeric(5, 2) NOT NULL DEFAULT 1,
    wide numeric(76, 20) DEFAULT 1.5, _exact text DEFAULT 'mine', _tid int DEFAULT 7, _part int DEFAULT 8);
INSERT INTO t VALUES ('2299-12-31');
CREATE TABLE p (day date PRIMARY KEY, n numeric, \"a.b\" int) PARTITION BY RANGE (day);
CREATE TABLE p1 PARTITION OF p DEFAULT; INSERT INTO p VALUES ('2299-12-31', 1.50)";

#[test]
fn a_released_table_keeps_its_types_until_it_is_reloaded_and_gains_exact_in_place() {
    let server = ClickHouse::new();
    for commit in releases() {
        let source = Source::new(newest());
        source.sql(TYPED);
        let follower = follow(&source, &server);
        follower
            .with_run_options(Walpump::released(commit, "run"))
            .arg("--until-lsn=current")
            .run()
            .succeeds();
        let before = [columns(&server, "t"), columns(&server, "p")];
        assert!(before[0].contains("tags String") || before[0].contains("tags Nullable(String)"));
        source.sql(
            "INSERT INTO t (day, at, d) VALUES ('infinity', '9999-01-01', 'NaN'); INSERT INTO p VALUES ('infinity', 2)",
        );
        follower.catch_up();
        // A rewrite is no reload.
        source.sql("ALTER TABLE t ADD _s serial; UPDATE t SET _part = 9");
        follower.catch_up();
        oracle::assert_equal(&source, &server);
        verify(&follower).run().succeeds();
        assert_eq!(
            columns(&server, "t"),
            before[0].replace("Decimal(5, 2)", "Nullable(Decimal(5, 2))")
        );
        let named = "SELECT DISTINCT _exact_, _tid_, _part FROM sink.t FINAL";
        assert_eq!(server.sql(named), "mine\t7\t9");

        // Nor is a load that the source calls for.
        source.sql("CREATE TYPE hue AS ENUM ('sad'); ALTER TABLE t ADD _hue hue DEFAULT 'sad'");
        follower.catch_up();
        let kept = columns(&server, "t");
        source.sql("ALTER TYPE hue RENAME VALUE 'sad' TO 'blue'");
        server.allow_reloads("public.t", 1);
        follower.catch_up().says("loading public.t");
        oracle::assert_equal(&source, &server);
        assert_eq!((columns(&server, "t"), &columns(&server, "p")), (kept, &before[1]));

        server.allow_reloads("public.*", 1);
        ["public.t", "public.p"].iter().for_each(|table| _ = reload(&follower, table).succeeds());
        follower.catch_up();
        oracle::assert_equal(&source, &server);
        let computed =
            "SELECT sum(n * a), max(toYear(at)), sum(length(tags)), sum(_part_) FROM sink.t FINAL";
        assert_eq!(server.sql(computed), "6\t9999\t0\t18");
        assert_eq!(server.sql("SELECT sum(n) FROM sink.p FINAL"), "3.5");
        server.clear();
    }
}

#[test]
fn a_released_key_of_a_chosen_type_still_finds_its_rows() {
    let server = ClickHouse::new();
    let config = "clickhouse.tables.'public.t'.types.id = 'Decimal(9, 2)'";
    for commit in releases() {
        let source = Source::new(newest());
        source.sql(
            "CREATE TABLE t (id numeric PRIMARY KEY, n int, wide numeric(76, 20) DEFAULT 1.5);
             INSERT INTO t VALUES (1.5, 0), (2, 0)",
        );
        let follower = follow(&source, &server);
        for walpump in [Walpump::released(commit, "run"), Walpump::new("run")] {
            source.sql("UPDATE t SET n = n + 1 WHERE id = 1.5");
            with_config(follower.with_run_options(walpump).arg("--until-lsn=current"), config)
                .succeeds();
            verify(&follower).run().succeeds();
        }
        assert_eq!(server.sql("SELECT id, n FROM sink.t FINAL ORDER BY id"), "1.5\t2\n2\t0");
        // A copy keeps the zeros that PostgreSQL prints.
        let config = format!("{config}\nclickhouse.tables.'public.t'.types.wide = 'String'");
        with_config(follower.command().arg("--until-lsn=current"), &config).succeeds();
        assert_eq!(
            server.sql("SELECT DISTINCT wide FROM sink.t"),
            source.sql("SELECT DISTINCT wide FROM t")
        );
        server.assert_reloads_were_allowed();
        server.clear();
    }
}

#[test]
fn what_a_release_left_out_or_misprinted_is_loaded_and_nothing_else() {
    let source = Source::builder(newest()).setting("lc_monetary", "ja_JP.UTF-8").start();
    source.sql(
        "CREATE TABLE parent AS SELECT 1 AS id; CREATE TABLE child () INHERITS (parent);
         INSERT INTO child VALUES (2); CREATE TABLE fare AS SELECT 1500::money AS price",
    );
    for commit in releases() {
        let follower = Follower::to_file(&source).with_load();
        for walpump in [Walpump::released(commit, "run"), Walpump::new("run")] {
            let tables = ["--table=public.parent", "--table=public.fare", "--until-lsn=current"];
            follower.with_run_options(walpump).args(tables).run().succeeds();
        }
        let rows = |table| follower.changes().of(table).row_summaries();
        assert_eq!(rows("parent"), ["truncate parent", "load parent 1"]);
        assert_eq!(rows("child"), ["truncate child", "load child 2"]);
        assert_eq!(rows("fare").last().unwrap(), "load fare $1,500");
    }
}
