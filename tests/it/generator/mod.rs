//! Random schemas, rows and DDL on several connections. After each round both sinks equal the source.
//!
//! `WALPUMP_SEED` and `WALPUMP_GENERATOR_ROUNDS` steer it. A failure shows the statements that ran.

mod statements;

use std::collections::HashSet;

use statements::Writer;

use crate::clickhouse::{follow, oracle};
use crate::support::{Changes, ClickHouse, Dice, Follower, Session, Source, each_major, setting};

const CONNECTIONS: usize = 3;
const STATEMENTS_PER_ROUND: usize = 120;
/// One thread drives every connection, so a lock that is waited for would never come.
const SESSION: &str = "SET lock_timeout = '5ms'; SET search_path = public, other;
\\set ON_ERROR_ROLLBACK on";
const SETTLE: &str = r"SELECT format('COMMIT PREPARED %L', gid) FROM pg_prepared_xacts \gexec";

fn attempt(session: &mut Session, number: usize, statement: &str) {
    session.start(statement);
    let outcome = session.try_finish();
    if outcome.is_ok() || statement.contains(';') {
        println!("/* {number} */ {statement};");
    }
}

fn round(source: &Source, dice: &mut Dice) {
    let connect = |number| {
        let mut session = source.session();
        session.run(SESSION);
        (Writer { number, is_open: false }, session)
    };
    let mut writers: Vec<_> = (0..CONNECTIONS).map(connect).collect();
    statements::tables(dice).iter().for_each(|create| attempt(&mut writers[0].1, 0, create));
    for _ in 0..STATEMENTS_PER_ROUND {
        let (writer, session) = &mut writers[dice.below(CONNECTIONS as u64) as usize];
        attempt(session, writer.number, &writer.statement(dice));
    }
    for (writer, session) in writers.iter_mut().filter(|(writer, _)| writer.is_open) {
        attempt(session, writer.number, "COMMIT");
    }
    source.sql(SETTLE);
}

/// Leaves out rows that a later line discards. Between a type's change and the reload that it
/// causes, an `old` row prints otherwise than it did when it was new.
fn lasting(mut changes: Changes) -> Changes {
    let mut discarded = HashSet::new();
    changes.lines.reverse();
    changes.lines.retain(|line| match line.op() {
        "schema" => true,
        "truncate" | "drop" => {
            discarded.insert(line.table_id());
            true
        }
        _ => !discarded.contains(&line.table_id()),
    });
    changes.lines.reverse();
    changes
}

#[test]
fn both_sinks_equal_the_source_after_random_work() {
    let server = ClickHouse::new();
    each_major(|major| {
        let seed = setting("WALPUMP_SEED", 1);
        let mut dice = Dice(seed * 100 + u64::from(major.number()));
        let source = Source::new(major);
        source.sql(include_str!("schema.sql"));
        let (file, replica) = (Follower::to_file(&source).with_load(), follow(&source, &server));
        file.catch_up();
        replica.catch_up();
        for number in 0..setting("WALPUMP_GENERATOR_ROUNDS", 3) {
            println!("-- seed {seed}, round {number}");
            round(&source, &mut dice);
            file.catch_up();
            lasting(file.changes()).replay().assert_equals(&source, "app", |_| true);
            replica.catch_up();
            oracle::assert_equal(&source, &server);
            file.assert_clean_shadow_log();
            replica.assert_clean_shadow_log();
        }
        server.sql("DROP DATABASE sink SYNC");
    });
}
