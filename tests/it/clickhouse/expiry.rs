//! The user's TTLs and constraints meet deletions and loads.

use super::oracle::assert_equal;
use super::{follow, tables, until_current};
use crate::support::{ClickHouse, Source, Walpump, newest};

#[test]
fn deletions_outlast_a_ttl_and_pass_the_constraint_that_the_remedy_names() {
    const TTLS: &str = "day + INTERVAL 30 DAY, \
        toDateTime(at) + INTERVAL 30 YEAR WHERE id = 1, toDate(at) + INTERVAL 1 DAY WHERE id = 2, \
        toDateTime(ifNull(seen, toDateTime64(0, 6))) + INTERVAL 1 DAY WHERE id >= 0";
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    source.sql(
        "CREATE TABLE t (id int PRIMARY KEY, total int NOT NULL, day date NOT NULL, at timestamptz NOT NULL, seen timestamp);
         INSERT INTO t SELECT g, 1, now(), now(), now() FROM generate_series(1, 5) g;
         CREATE TABLE keyless (LIKE t); INSERT INTO keyless TABLE t",
    );
    let follower = follow(&source, &server);
    follower.catch_up();
    source.sql("DELETE FROM t WHERE id < 3; UPDATE keyless SET total = 2");
    let tables = ["sink.t", "sink.keyless"];
    for table in tables {
        // With no merges, the TTL meets each part alone.
        server.sql(&format!(
            "ALTER TABLE {table} MODIFY SETTING max_bytes_to_merge_at_max_space_in_pool = 1"
        ));
    }
    follower.catch_up();
    for table in tables {
        server.sql(&format!("ALTER TABLE {table} MODIFY TTL {TTLS} SETTINGS mutations_sync = 2"));
    }
    assert_equal(&source, &server);

    server.sql("ALTER TABLE sink.t ADD CONSTRAINT paid CHECK total > 0");
    source.sql("DELETE FROM t WHERE id = 3");
    server.allow_reloads("public.t", 1);
    let log = until_current(&follower).run().stderr;
    assert!(log.contains("CHECK _is_deleted OR"), "{log}");
    server.sql("ALTER TABLE sink.t DROP CONSTRAINT paid");
    server.sql("ALTER TABLE sink.t ADD CONSTRAINT paid CHECK _is_deleted OR total > 0");
    follower.catch_up();
    source.sql("DELETE FROM t WHERE id = 4");
    follower.catch_up();
    assert_equal(&source, &server);
}

#[test]
fn what_the_user_removes_during_a_rebuild_stays_removed_and_a_load_expires_only_at_its_end() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    source.sql(
        "CREATE TABLE p (id int PRIMARY KEY, n int, day date NOT NULL) PARTITION BY RANGE (id);
         CREATE TABLE p0 PARTITION OF p FOR VALUES FROM (0) TO (10);
         CREATE TABLE p1 PARTITION OF p DEFAULT;
         INSERT INTO p VALUES (1, 1, now()), (11, 1, now())",
    );
    let follower = follow(&source, &server);
    follower.catch_up();
    let alter = |clauses: &[&str]| {
        clauses.iter().for_each(|it| _ = server.sql(&format!("ALTER TABLE sink.p {it}")));
    };
    alter(&[
        "MODIFY TTL day + INTERVAL 1 YEAR",
        "MODIFY COLUMN _xid UInt32 TTL day + INTERVAL 2 DAY",
        "ADD CONSTRAINT gone CHECK id < 100",
        "ADD CONSTRAINT changed CHECK id < 200",
    ]);
    source.sql("ALTER TABLE p ALTER n TYPE text USING 'n' || n");
    for after in 1.. {
        let step = format!("sink altered:{after}");
        assert!(!until_current(&follower).env("WALPUMP_FAILPOINT", step).run().status.success());
        if !tables(&server, "_walpump_next%").is_empty() {
            break;
        }
    }
    alter(&[
        "REMOVE TTL",
        "MODIFY COLUMN _xid REMOVE TTL",
        "DROP CONSTRAINT gone",
        "DROP CONSTRAINT changed",
        "ADD CONSTRAINT changed CHECK id < 300",
    ]);
    follower.catch_up();
    let definition = server.sql("SHOW CREATE TABLE sink.p");
    assert!(!definition.contains("TTL") && !definition.contains("gone"), "{definition}");
    assert!(definition.contains("changed CHECK id < 300"), "{definition}");
    assert_equal(&source, &server);

    // One partition expires in part, and the other as a whole.
    alter(&["MODIFY TTL day + INTERVAL 1 YEAR"]);
    source.sql("INSERT INTO p VALUES (2, '', '2000-01-01'); UPDATE p1 SET day = '2000-01-01'");
    follower.catch_up();
    server.allow_reloads("public.p", 4);
    Walpump::new("reload").arg("public.p").option("--state", follower.state()).run().succeeds();
    // The changes that follow a load's rows take their untouched values from these, expired or not.
    until_current(&follower).env("WALPUMP_FAILPOINT", "sink written:1").run();
    let staged = tables(&server, "_walpump%");
    staged.lines().for_each(|it| _ = server.sql(&format!("OPTIMIZE TABLE sink.{it} FINAL")));
    let expired = "SELECT count() FROM merge('sink', '^_walpump') WHERE day = '2000-01-01'";
    assert_eq!(server.sql(expired), "1");
    follower.catch_up();
    assert_eq!(server.sql("SELECT groupArray(id) FROM sink.p"), "[1]");
    server.assert_reloads_were_allowed();
}
