//! Runs a script against a source that both sinks follow.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use walpump::wal::Major;

use crate::clickhouse::{follow, oracle};
use crate::ddl;
use crate::support::{Changes, ClickHouse, Follower, Running, Session, Source};

/// One thread drives every connection, so a lock that is waited for would never come.
const SESSION: &str = "SET lock_timeout = '5ms'; SET search_path = public, other;
\\set ON_ERROR_ROLLBACK on";
const SETTLE: &str = r"SELECT format('COMMIT PREPARED %L', gid) FROM pg_prepared_xacts \gexec";
const CLEAR: &str = "SET client_min_messages = error;
DROP SCHEMA IF EXISTS public, other, away CASCADE; CREATE SCHEMA public;";
const FOLLOW: &str = "-- start walpump";
const RESTART: &str = "-- restart walpump";
const KILL: &str = "-- kill walpump and start it again";
const COMPARE: &str = "-- commit all, stop walpump, catch up, compare";

#[derive(Clone)]
pub enum Step {
    /// On the connection with this number.
    Sql(usize, String),
    /// walpump runs from here to the next comparison.
    Follow,
    /// If it runs, lets it take what there is, ends it and starts it again.
    Restart { kill: bool },
    /// Commits all that is open, and compares both sinks with the source.
    Compare,
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sql(connection, statement) => write!(f, "/* {connection} */ {statement};"),
            Self::Follow => f.write_str(FOLLOW),
            Self::Restart { kill } => f.write_str(if *kill { KILL } else { RESTART }),
            Self::Compare => f.write_str(COMPARE),
        }
    }
}

impl Step {
    /// Reads a line as a failure prints it.
    pub fn parse(line: &str) -> Self {
        let sql = || {
            let (number, statement) = line.strip_prefix("/* ")?.split_once(" */ ")?;
            Some(Self::Sql(number.parse().ok()?, statement.strip_suffix(';')?.into()))
        };
        match line {
            FOLLOW => Self::Follow,
            RESTART | KILL => Self::Restart { kill: line == KILL },
            COMPARE => Self::Compare,
            _ => sql().unwrap_or_else(|| panic!("this is no step: {line}")),
        }
    }
}

pub struct World<'a> {
    /// The steps since the last reset, without the statements that the source refused.
    pub accepted: Vec<Step>,
    running: Vec<Running>,
    sessions: BTreeMap<usize, Session>,
    file: Follower<'a>,
    replica: Follower<'a>,
    source: &'a Source,
    server: &'a ClickHouse,
}

impl World<'_> {
    pub fn with<T>(major: Major, server: &ClickHouse, work: impl FnOnce(&mut World) -> T) -> T {
        server.clear();
        let source = &ddl::source(major);
        let (file, replica) = (Follower::to_file(source).with_load(), follow(source, server));
        file.catch_up();
        replica.catch_up();
        let (accepted, running, sessions) = Default::default();
        work(&mut World { accepted, running, sessions, file, replica, source, server })
    }

    pub fn reset(&mut self) {
        self.source.sql(&[CLEAR, include_str!("schema.sql")].concat());
        self.accepted.clear();
    }

    pub fn take(&mut self, step: &Step) {
        self.accepted.push(step.clone());
        match step {
            Step::Sql(number, statement) => {
                let session = self.sessions.entry(*number).or_insert_with(|| {
                    let mut session = self.source.session();
                    session.run(SESSION);
                    session
                });
                session.start(statement);
                // Of several statements, the others may have run. A refusal can end a transaction.
                if session.try_finish().is_err()
                    && !statement.contains(';')
                    && !statement.starts_with("PREPARE")
                {
                    self.accepted.pop();
                }
            }
            Step::Follow if self.running.is_empty() => {
                self.running = vec![self.file.spawn(), self.replica.spawn()];
            }
            Step::Follow => {}
            &Step::Restart { kill } => self.restart(kill),
            Step::Compare => self.compare(),
        }
    }

    fn restart(&mut self, kill: bool) {
        self.source.sql(ddl::FLUSH);
        let followed = [&self.file, &self.replica].into_iter().zip(self.running.drain(..));
        let restart = |(follower, mut running): (&Follower, Running)| {
            follower.wait_for_replay(&mut running);
            match kill {
                true => _ = running.kill(),
                false => _ = running.terminate().succeeds(),
            }
            follower.spawn()
        };
        self.running = followed.map(restart).collect();
    }

    fn compare(&mut self) {
        for mut session in std::mem::take(&mut self.sessions).into_values() {
            session.start("COMMIT");
            // There may have been no transaction.
            _ = session.try_finish();
        }
        self.source.sql(SETTLE);
        self.running.drain(..).for_each(|running| _ = running.terminate().succeeds());
        self.file.catch_up();
        lasting(self.file.changes()).replay().assert_equals(self.source, "app", |_| true);
        self.replica.catch_up();
        self.server.allow_reloads("*", usize::MAX);
        oracle::assert_equal(self.source, self.server);
        self.file.assert_clean_shadow_log();
        self.replica.assert_clean_shadow_log();
    }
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
