//! Runs the scripts in `cases/`. Each case has a schema of its own with an empty table `t`, and
//! lists the lines that it must give after `-- >`. `-- reloads of` is for the ClickHouse tests.

use std::ops::Range;

use walpump::wal::Lsn;

use super::{T, drain, finish, source, streamed};
use crate::support::{Changes, Follower, Source, each_major, newest};

pub const FILES: [&str; 3] = [
    include_str!("cases/shapes.sql"),
    include_str!("cases/names.sql"),
    include_str!("cases/files.sql"),
];
/// A value that does not compress.
const LONG: &str = "CREATE FUNCTION public.long() RETURNS text
    RETURN (SELECT string_agg(md5(g::text), '') FROM generate_series(1, 1000) g);";

pub struct Case {
    title: &'static str,
    pub schema: String,
    pub script: &'static str,
    expected: Vec<&'static str>,
    commits: Range<Lsn>,
}

pub fn run_cases(source: &Source, files: &[&'static str]) -> Vec<Case> {
    let mut session = source.session();
    session.run(&format!("SET client_min_messages = error; {LONG}"));
    let texts = files.iter().flat_map(|file| file.split("-- case: ").skip(1));
    let run = |(number, text): (usize, &'static str)| {
        let ((title, script), schema) = (text.split_once('\n').unwrap(), format!("s{number}"));
        let mut position_after = |script: &str| {
            session.run(script);
            session.run("SELECT pg_current_wal_insert_lsn()").parse::<Lsn>().unwrap()
        };
        let from =
            position_after(&format!("CREATE SCHEMA {schema}; SET search_path = {schema}; {T}"));
        let lines = script.lines().filter_map(|line| line.strip_prefix("-- > "));
        let expected = lines.flat_map(|line| line.split(" | ")).collect();
        Case { title, schema, script, expected, commits: from..position_after(script) }
    };
    texts.enumerate().map(run).collect()
}

pub fn check_cases(cases: &[Case], changes: &Changes) {
    let (changes, mut faults) = (streamed(changes), String::new());
    for Case { title, schema, expected, commits, .. } in cases {
        let own = changes.only(|line| commits.contains(&line.lsn("commit_lsn")));
        let bare = |summary: &String| summary.replacen(&format!(" {schema}."), " ", 1);
        let found: Vec<_> = own.summaries().iter().map(bare).collect();
        if found != *expected {
            faults += &format!("{title}\n  expected {expected:?}\n  found    {found:?}\n");
        }
    }
    assert!(faults.is_empty(), "{faults}");
}

#[test]
fn each_row_has_the_shape_it_was_written_under_live_and_offline() {
    each_major(|major| {
        let source = source(major);
        let follower = Follower::to_file(&source);
        let running = follower.spawn();
        let cases = run_cases(&source, &FILES);
        finish(&follower, running);
        check_cases(&cases, &follower.changes());
        follower.assert_equals_source();
        let offline = Changes::parse(&drain(&follower).run().succeeds().stdout);
        assert_eq!(offline.summaries(), streamed(&follower.changes()).summaries());
    });
}

/// The source is at the end of the file's cases before walpump reads the first.
fn check_backlog(file: &'static str) {
    let source = source(newest());
    let follower = Follower::to_file(&source);
    follower.catch_up();
    let cases = run_cases(&source, &[file]);
    follower.catch_up();
    check_cases(&cases, &follower.changes());
    follower.assert_equals_source();
}

#[test]
fn a_backlog_is_read_under_the_shapes_of_its_time() {
    check_backlog(FILES[0]);
}

#[test]
fn tables_are_followed_by_oid_and_columns_by_number() {
    check_backlog(FILES[1]);
}

#[test]
fn rewrites_give_their_new_values_and_truncate_keeps_its_place() {
    check_backlog(FILES[2]);
}

#[test]
fn old_rows_keep_the_default_that_their_column_was_added_with() {
    let source = source(newest());
    source.sql(&format!("{T} ALTER TABLE t REPLICA IDENTITY FULL"));
    let follower = Follower::to_file(&source);
    follower.catch_up();
    for script in [
        r#"INSERT INTO t VALUES (1, 'old'), (4, 'deleted');
           BEGIN;
           ALTER TABLE t ADD n int DEFAULT 1, ADD j jsonb DEFAULT '{"k": [1]}', ADD a int[] DEFAULT '{1,NULL}';
           ALTER TABLE t ALTER n SET DEFAULT 2;
           COMMIT;
           INSERT INTO t (id) VALUES (2); INSERT INTO t (id, n) VALUES (3, NULL); DELETE FROM t WHERE id = 4"#,
        "ALTER TABLE t ADD r float8 DEFAULT random()",
    ] {
        source.sql(script);
        follower.catch_up();
        follower.assert_equals_source();
    }
}
