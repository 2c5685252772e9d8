//! Rules that keep columns from every sink, or send only their hashes.
//!
//! A rule is applied where a table's decode plan is built, so no sink ever sees a withheld value.

mod bindings;
mod list;
mod review;
#[cfg(test)]
mod tests;

pub use bindings::{Bindings, KEY_VARIABLE};
pub use list::{Rule, Treatment};
pub use review::{SourceScope, follow_log, review_log, review_source};
