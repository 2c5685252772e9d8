//! Committed rows, from a source's WAL to JSON lines.

mod gaps;
mod identity;
mod messages;
mod offline;
mod oracle;
mod origins;
pub mod reuse;
mod tids;
mod transactions;
pub mod types;
mod unlocked;
mod workload;

use crate::support::{Follower, Source};

/// A follower that has been through its first start, and is not running.
fn attached(source: &Source) -> Follower<'_> {
    let follower = Follower::to_file(source);
    follower.catch_up();
    follower
}
