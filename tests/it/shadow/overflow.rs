//! A shadow that starts while a transaction has more subtransactions than a snapshot can list.

use super::{FLOOD, T, until_current};
use crate::ddl::FLUSH;
use crate::load::wait_for;
use crate::support::values::FOREIGN_HSTORE;
use crate::support::{Follower, Session, Source, each_major, newest};

fn overflow(source: &Source) -> Session {
    let mut session = source.session();
    session.run(&format!("BEGIN; {}", "SAVEPOINT s; INSERT INTO long VALUES (1);".repeat(100)));
    session
}

#[test]
fn a_restart_inside_the_transaction_loses_no_row_and_waits_for_nothing() {
    each_major(|major| {
        let source = Source::new(major);
        source.sql(FOREIGN_HSTORE);
        source.sql(&format!(
            "{T} CREATE TABLE long (n int); CREATE TABLE h (tags hstore);
             CREATE TABLE p (id int PRIMARY KEY) PARTITION BY RANGE (id);
             CREATE TABLE p0 PARTITION OF p FOR VALUES FROM (0) TO (1)"
        ));
        let follower = Follower::to_file(&source);
        let mut running = follower.spawn();
        let mut long = overflow(&source);
        // The shadow then restarts from a checkpoint inside the transaction.
        source.sql(&format!("INSERT INTO t VALUES (1, 'gone'); CHECKPOINT; CHECKPOINT; {FLUSH}"));
        follower.wait_for_replay(&mut running);
        running.terminate().succeeds();

        source.sql(&format!(
            "CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (1) TO (2000);
             INSERT INTO p SELECT generate_series(0, 1000);
             INSERT INTO h VALUES ('a=>1'); {FLOOD}
             TRUNCATE t; INSERT INTO t VALUES (2, 'kept')"
        ));
        follower.catch_up();
        let changes = follower.changes();
        let inserts: Vec<_> = (1..=1000).map(|id| format!("insert p1 {id}")).collect();
        assert_eq!(changes.of("p1").row_summaries(), inserts);
        assert_eq!(changes.of("h").row_summaries(), [r#"insert h "a"=>"1""#]);
        assert_eq!(
            changes.of("t").row_summaries(),
            ["insert t 1,gone", "truncate t", "insert t 2,kept"]
        );

        long.run("ALTER TABLE long ADD w int; INSERT INTO long VALUES (2, 2); COMMIT");
        follower.catch_up();
        let expected = [vec!["insert long 1"; 100], vec!["insert long 2,2"]].concat();
        assert_eq!(follower.changes().of("long").row_summaries(), expected);
        follower.assert_equals_source();
        follower.assert_clean_shadow_log();
    });
}

#[test]
fn a_first_start_inside_the_transaction_loads_what_was_created_meanwhile() {
    let source = Source::new(newest());
    source.sql("CREATE TABLE long (n int)");
    let mut long = overflow(&source);
    let follower = Follower::to_file(&source).with_load();
    let mut running = follower.command().spawn();
    running.wait_until("it waits", |running| running.stderr().contains("walpump: waiting"));
    source.sql(&format!("{T} INSERT INTO t VALUES (1, 'meanwhile')"));
    long.run("COMMIT");
    wait_for(&follower, &mut running, "meanwhile", 1);
    running.terminate().succeeds();
    until_current(&follower).run().succeeds();
    follower.assert_equals_source();
}
