//! Checks what other tests take for granted of their clusters, and what the manual says of them.

use std::process::Command;

use crate::support::{Source, Stop, each_major, newest, stdout_of, wait_until};

#[test]
fn source_runs_the_major_asked_for_and_survives_a_crash() {
    each_major(|major| {
        let source = Source::new(major);
        assert!(source.sql("SHOW server_version_num").starts_with(&major.to_string()));
        source.sql("CREATE TABLE t AS SELECT 'é' AS a, 2 AS b");
        source.stop(Stop::Immediate);
        source.start();
        assert!(source.log().contains("automatic recovery in progress"));
        assert_eq!(stdout_of(source.tool("psql").args([&source.url(), "-XAtc", "TABLE t"])), "é|2");
    });
}

#[test]
fn sessions_block_each_other_and_report_errors() {
    let source = Source::builder(newest()).tcp().start();
    let (mut first, mut second) = (source.session(), source.session());
    first.run("CREATE TABLE t (a int PRIMARY KEY); BEGIN; INSERT INTO t VALUES (1)");
    second.start("INSERT INTO t VALUES (1)");
    wait_until("the insert waits", || source.sql("SELECT bool_and(granted) FROM pg_locks") == "f");
    first.run("COMMIT");
    assert!(second.try_finish().unwrap_err().contains("duplicate key"));
    assert_eq!(second.run("TABLE t"), "1");
}

#[test]
fn every_test_that_the_manual_names_exists() {
    let listed = stdout_of(Command::new(std::env::current_exe().unwrap()).arg("--list"));
    let rows = include_str!("../../docs/testing.md").lines().filter(|line| line.starts_with('|'));
    let quoted = rows.flat_map(|row| row.split('`').skip(1).step_by(2));
    let names: Vec<_> = quoted.filter(|word| word.contains("::")).collect();
    assert!(!names.is_empty());
    for name in names {
        assert!(listed.lines().any(|line| line == format!("{name}: test")), "{name}");
    }
}
