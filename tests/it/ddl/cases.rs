//! Runs the scripts in `cases/`. Each case has a schema of its own with an empty table `t`, and
//! lists the lines that it must give after `-- >`.

use std::ops::Range;

use walpump::wal::Lsn;

use super::{T, drain, finish, source, streamed};
use crate::support::{Changes, Follower, Source, each_major};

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
    schema: String,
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
        Case { title, schema, expected, commits: from..position_after(script) }
    };
    texts.enumerate().map(run).collect()
}

pub fn check_cases(cases: &[Case], changes: &Changes) {
    let (changes, mut faults) = (streamed(changes), String::new());
    for Case { title, schema, expected, commits } in cases {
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
