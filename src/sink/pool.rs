//! The threads that encode rows, for all sinks of a process.

use crate::runtime::Cores;

#[derive(Clone)]
pub struct Encoders {
    pub(super) count: usize,
}

impl Encoders {
    /// By default there is one for each core that the other stages and the shadow leave.
    pub fn start(count: Option<usize>) -> Self {
        Self { count: count.unwrap_or_else(|| Cores::allowed().count().saturating_sub(4).min(8)) }
    }
}
