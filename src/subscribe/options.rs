//! What the operator has asked of every sink.

use crate::rules::Bindings;
use crate::selection::Selection;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Options {
    pub selection: Selection,
    pub rules: Bindings,
    /// Whether a stream gets a line for each commit.
    pub emits_commits: bool,
}
