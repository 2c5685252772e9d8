//! Which row a change is about, and which of its versions wins.

use super::oracle::assert_equal;
use super::{follow, tables, until_current};
use crate::rows::reuse::follow_reuse;
use crate::support::{ClickHouse, Follower, Source, newest};

#[test]
fn a_copy_cut_by_a_kill_gets_the_same_versions_as_an_unbroken_one() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    // Several such rows share a record, and 300 of them overflow a block.
    source.sql("CREATE TABLE t (id int PRIMARY KEY, v text DEFAULT repeat('x', 90000))");
    let cut = follow(&source, &server);
    let unbroken = Follower::new(&source, &server.url("unbroken")).with_load();
    cut.catch_up();
    unbroken.catch_up();
    source.sql("COPY t (id) FROM PROGRAM 'seq 300'");
    until_current(&cut).env("WALPUMP_FAILPOINT", "sink written:1").run();
    assert_eq!(server.sql("SELECT count() BETWEEN 1 AND 299 FROM sink.t"), "1");
    source.sql(
        "BEGIN; DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (1, 'b');
         UPDATE t SET v = 'c' WHERE id = 1; COMMIT",
    );
    cut.catch_up();
    unbroken.catch_up();
    let summary = "SELECT count(), uniqExact(_lsn), anyIf(v, id = 1) FROM sink.t FINAL";
    assert_eq!(server.sql(summary), "300\t300\tc");
    let versions = |of| server.sql(&format!("SELECT id, _lsn FROM {of}.t FINAL ORDER BY id"));
    assert_eq!(versions("sink"), versions("unbroken"));
}

#[test]
fn a_table_has_the_same_key_whether_it_is_made_before_the_first_start_or_after() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    let follower = follow(&source, &server);
    for name in ["before", "after"] {
        source.sql(&format!(
            "CREATE TABLE {name} (v text, id int PRIMARY KEY); ALTER TABLE {name} REPLICA IDENTITY FULL;
             INSERT INTO {name} VALUES ('a', 1); UPDATE {name} SET v = 'b'"
        ));
        follower.catch_up();
    }
    assert_equal(&source, &server);
    let keys = "SELECT name FROM system.columns WHERE database = 'sink' AND is_in_sorting_key";
    assert_eq!(server.sql(keys), "id\nid");
}

#[test]
fn a_reused_number_inherits_nothing_in_clickhouse() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    follow_reuse(&follow(&source, &server));
    assert_equal(&source, &server);
    let kept = tables(&server, "old__dropped_%");
    assert_eq!(server.sql(&format!("SELECT id FROM sink.{kept} FINAL ORDER BY id")), "1\n2");
}
