//! `drain --descriptors`: rows from segment files and a run's descriptor log, with no server.

use std::fs;
use std::path::Path;

use super::attached;
use crate::support::{Changes, Scratch, Source, Walpump, each_major, files_in, fixture_dir};

fn drain(wal_dir: &Path, log: &Path) -> Walpump {
    Walpump::new("drain").arg(wal_dir).option("--descriptors", log)
}

fn demo_dir() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/demo"))
}

#[test]
fn a_drain_gives_the_lines_of_the_run_or_says_why_it_cannot() {
    each_major(|major| {
        let source = Source::builder(major).setting("wal_keep_size", "1GB").start();
        source.sql("CREATE TABLE t (id int PRIMARY KEY, v text); SELECT pg_switch_wal()");
        let (follower, scratch) = (attached(&source), Scratch::new());
        let (wal, log) =
            (source.data_dir().join("pg_wal"), follower.state().join("descriptors.log"));
        let early_log = scratch.join("early.log");
        fs::copy(&log, &early_log).unwrap();
        let last_segment = source.sql(
            "INSERT INTO t VALUES (1, 'a');
             BEGIN; INSERT INTO t VALUES (2, 'b'); ALTER TABLE t ADD w int DEFAULT 7;
             UPDATE t SET v = 'c'; ALTER TABLE t ALTER w TYPE text; COMMIT;
             SELECT pg_switch_wal() \\gset
             DELETE FROM t WHERE id = 1;
             SELECT pg_walfile_name(pg_current_wal_lsn());",
        );
        follower.catch_up();
        follower.assert_equals_source();
        assert_eq!(Changes::parse(&drain(&wal, &log).run().succeeds().stdout), follower.changes());

        let cut_short = drain(&wal, &early_log).run().exits_with(3).says("early.log ends at");
        assert_eq!(Changes::parse(&cut_short.stdout).row_summaries(), ["insert t 1,a"]);
        drain(&fixture_dir(major), &log).run().exits_with(3).says("another cluster");

        let (late, old) = (Scratch::new(), Scratch::new());
        fs::copy(wal.join(&last_segment), late.join(&last_segment)).unwrap();
        drain(&late, &early_log).run().exits_with(3).says("Add the segments from");
        let first = &files_in(&wal)[0];
        fs::copy(first, old.join(first.file_name().unwrap())).unwrap();
        drain(&old, &log).run().exits_with(3).says("Give later segments");
    });
}

#[test]
fn a_sink_never_replaces_an_input() {
    let copy = Scratch::new();
    for file in files_in(demo_dir()) {
        fs::copy(&file, copy.join(file.file_name().unwrap())).unwrap();
    }
    for input in files_in(&copy) {
        let before = fs::read(&input).unwrap();
        let mut drain = drain(&copy, &copy.join("descriptors.log")).option("--sink", &input);
        drain.run().exits_with(2).says("would replace");
        assert!(fs::read(&input).unwrap() == before);
    }
}

#[test]
fn the_demo_prints_its_rows() {
    let lines = drain(demo_dir(), &demo_dir().join("descriptors.log")).run().succeeds().stdout;
    let expected = [
        "schema orders id,item,price",
        "insert orders 1,kettle,24.90",
        "insert orders 2,teapot,18.00",
        "update orders 1,kettle,19.90",
        "delete orders old 2",
        "insert orders 3,mug,6.50",
        "schema orders id,item,tags",
        "insert orders 4,tray,{gift,oak}",
    ];
    assert_eq!(Changes::parse(&lines).summaries(), expected);
}
