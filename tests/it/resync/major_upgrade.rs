//! The manual's steps for a major upgrade, with the real `pg_upgrade`.

use std::process::Command;

use walpump::wal::Major;

use super::{Pump, SLOTS};
use crate::clickhouse::oracle;
use crate::support::{
    ClickHouse, Source, Stop, Walpump, majors, newest, pg_bin, releases, stdout_of,
};

const TABLES: &str = "
    CREATE TYPE mood AS ENUM ('ok', 'sad');
    CREATE TABLE t (id int PRIMARY KEY, gone int, m mood, body text);
    ALTER TABLE t DROP gone, ALTER body SET STORAGE EXTERNAL;
    INSERT INTO t VALUES (1, 'ok', repeat('large', 2000)), (2, 'ok', 'small');
    CREATE TABLE keyless AS SELECT n FROM generate_series(1, 5) n;
    CREATE TABLE parted (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
    CREATE TABLE leaf PARTITION OF parted DEFAULT; INSERT INTO parted VALUES (1, 0);";

fn write_rows(source: &Source, id: u32) {
    source.sql(&format!(
        "UPDATE t SET m = 'sad'; INSERT INTO t VALUES ({id}); DELETE FROM t WHERE id = {id} - 1;
         DELETE FROM keyless WHERE n = (SELECT min(n) FROM keyless); UPDATE keyless SET n = n + 1;
         UPDATE parted SET n = {id}; INSERT INTO parted VALUES ({id}, 0)"
    ));
}

/// The shell's part of each step.
fn steps() -> Vec<&'static str> {
    let blocks = include_str!("../../../docs/resync.md").split("```").skip(1).step_by(2);
    blocks.filter_map(|block| block.strip_prefix("sh\n")).collect()
}

#[test]
fn the_runbook_works_as_typed_with_and_without_loads() {
    let [catch_up, upgrade, resync, check] = steps()[..] else { panic!("the steps have changed") };
    let (old, servers) = (Source::new(majors()[0]), [ClickHouse::new(), ClickHouse::new()]);
    old.sql(TABLES);
    // 15.20 gives every column the option `pg_attver`, which `pg_upgrade` to 18.6 fails on.
    old.sql("UPDATE pg_attribute SET attoptions = NULL WHERE attrelid >= 16384");
    let pumps = [Some(&servers[0]), Some(&servers[1]), None].map(|it| Pump::new(&old, it, ""));
    let [loading, keeping, released] = &pumps;
    let follow = |pump: &Pump, script: &str, load: &str, new: &Source| {
        let mut bash = Command::new("bash");
        let script = format!("exec 2>&1; walpump() {{ \"$0\" \"$@\"; }}\n{script}");
        bash.args(["-ec", &script, env!("CARGO_BIN_EXE_walpump")]);
        bash.env("OLD_BIN", pg_bin(old.major())).env("NEW_BIN", pg_bin(new.major()));
        bash.env("CONFIG", &pump.config).env("STATE", pump.follower.state()).env("LOAD", load);
        bash.env("NEW_SOURCE", new.url()).env("CLICKHOUSE_PASSWORD", ClickHouse::PASSWORD);
        let output = bash.output().unwrap();
        let printed = String::from_utf8(output.stdout).unwrap();
        assert!(output.status.success(), "{printed}");
        printed
    };
    [loading, keeping].iter().for_each(|pump| _ = pump.catch_up(&old));
    write_rows(&old, 3);
    [loading, keeping].iter().for_each(|pump| _ = follow(pump, catch_up, "", &old));
    let release = Walpump::released(releases().next().unwrap(), "run");
    let release = release.args(["--config", &released.config, "--until-lsn=current"]);
    release.option("--pg-bin", pg_bin(old.major())).run().succeeds();
    old.stop(Stop::Fast);

    let mut builder = Source::builder(newest()).own_system_id();
    if old.major() < Major::V18 && newest() >= Major::V18 {
        builder = builder.initdb_arg("--no-data-checksums");
    }
    let new = builder.start();
    new.sql_in("postgres", "DROP DATABASE app");
    new.stop(Stop::Fast);
    let mut bash = new.tool("/bin/bash");
    bash.env("OLD_BIN", pg_bin(old.major())).env("OLD_DATA", old.data_dir());
    bash.env("NEW_BIN", pg_bin(new.major())).env("NEW_DATA", new.data_dir());
    stdout_of(bash.args(["-ec", &format!("{} --no-sync >&2", upgrade.trim())]));
    new.start();

    let refused = keeping.run(&new).run().exits_with(3).says("another cluster");
    refused.says("`walpump resync --state ");
    for (pump, load) in [(keeping, "none"), (released, "none"), (loading, "copy")] {
        follow(pump, resync, load, &new);
    }
    assert_eq!(new.sql(SLOTS), "3");
    write_rows(&new, 4);
    let loads = |pump| follow(pump, check, "", &new).matches("loading public.").count();
    // The lines of 0.1.0 have no tuple ids, so its keyless table needs a load in any case.
    assert_eq!([loading, keeping, released].map(loads), [6, 0, 1]);
    for pump in &pumps {
        pump.follower.changes().replay().assert_equals(&new, "app", |_| true);
    }
    servers.iter().for_each(|server| oracle::assert_equal(&new, server));
}
