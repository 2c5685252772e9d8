//! The connections that a script's statements run on.

use std::collections::BTreeMap;

use crate::ddl;
use crate::support::{Session, Source, Stop};

/// One thread drives every connection, so a lock that is waited for would never come.
const SESSION: &str = "SET lock_timeout = '5ms'; SET search_path = public, other;
\\set ON_ERROR_ROLLBACK on";
const SETTLE: &str = r"
SELECT format('COMMIT PREPARED %L', gid) FROM pg_prepared_xacts \gexec
SELECT format('ALTER TABLE %s DETACH PARTITION %s FINALIZE', inhparent::regclass, inhrelid::regclass)
FROM pg_inherits WHERE inhdetachpending \gexec";
const CLEAR: &str = "SET client_min_messages = error;
DROP SCHEMA IF EXISTS public, other, away CASCADE; CREATE SCHEMA public;";

pub struct Connections<'a> {
    source: &'a Source,
    sessions: BTreeMap<usize, Session>,
}

impl<'a> Connections<'a> {
    pub fn new(source: &'a Source) -> Self {
        Self { source, sessions: BTreeMap::new() }
    }

    /// Leaves only what `schema.sql` makes.
    pub fn reset(&self) {
        self.source.sql(&[CLEAR, include_str!("schema.sql")].concat());
    }

    /// Whether the source accepted all of `statements`.
    pub fn run(&mut self, number: usize, statements: &str) -> bool {
        let session = self.sessions.entry(number).or_insert_with(|| {
            let mut session = self.source.session();
            session.run(SESSION);
            session
        });
        session.start(statements);
        let refusal = session.try_finish().err();
        assert!(!refusal.as_ref().is_some_and(|it| it.contains("no answer")), "{refusal:?}");
        refusal.is_none()
    }

    /// Open transactions are lost, and prepared ones stay.
    pub fn restart_source(&mut self, mode: Stop) {
        // PostgreSQL may fail to recover if a crash loses the abort of a SET UNLOGGED.
        self.source.sql(ddl::FLUSH);
        self.source.stop(mode);
        self.sessions.clear();
        self.source.start();
    }

    /// Commits or finishes all that is open.
    pub fn settle(&mut self) {
        for number in Vec::from_iter(self.sessions.keys().copied()) {
            self.run(number, "COMMIT");
        }
        self.sessions.clear();
        self.source.sql(SETTLE);
    }
}
