//! What the operator has asked of every sink.

use crate::rules::Bindings;
use crate::selection::Selection;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Options {
    pub selection: Selection,
    pub rules: Bindings,
    /// Whether a stream gets a line for each commit.
    pub emits_commits: bool,
    /// Whether it gets what `pg_logical_emit_message` writes.
    pub emits_messages: bool,
    /// The replication origins whose changes are left out.
    pub skipped_origins: Vec<String>,
}
