//! Remedies that the operator can paste. Knows how to word them, not when they apply.

mod commands;
mod problem;

pub use commands::{TableName, with_state_dir};
pub use problem::Problem;
