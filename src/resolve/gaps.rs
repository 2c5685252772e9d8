//! Explains WAL that lacks rows: it was written below `wal_level = logical`, or a drain starts inside
//! a transaction.

use std::fmt::Display;

use tracing::warn;

use crate::error::Error;
use crate::reorder::{Committed, Partial};
use crate::source::wal_level;

const DRAIN_REMEDY: &str = "The changes made meanwhile are not in WAL. To decode later ones, take \
    the descriptor log of a state that `walpump resync` has tied to the source once wal_level was \
    logical again";

pub(super) struct Gaps {
    pub is_drain: bool,
    has_warned_of_possible: bool,
}

impl Gaps {
    pub fn new(is_drain: bool) -> Self {
        Self { is_drain, has_warned_of_possible: false }
    }

    /// The error for a record that shows a `wal_level` below `logical`.
    pub fn rows_unlogged(&self, evidence: impl Display) -> Error {
        let remedy = if self.is_drain { DRAIN_REMEDY } else { wal_level::REMEDY };
        Error::permanent(format!(
            "{evidence}. Everything that committed before that is delivered. {remedy}"
        ))
    }

    /// A drain leaves out a transaction that it may have seen only the end of.
    pub fn warn_of_partial(&mut self, committed: Committed<'_>, partial: Partial) {
        let (xid, commit) = (committed.outcome.xid, committed.span.start);
        match partial {
            Partial::Certain => warn!(
                "transaction {xid}, which commits at {commit}, began before the first segment and \
                 is left out. Add earlier segments to get it"
            ),
            Partial::Possible if std::mem::replace(&mut self.has_warned_of_possible, true) => {}
            Partial::Possible => warn!(
                "the descriptor log does not say which transactions began before the first \
                 segment. Those that may have are left out, starting with {xid}, which commits at \
                 {commit}. Add earlier segments to get them"
            ),
        }
    }
}
