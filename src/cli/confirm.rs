//! Asks before a command does what cannot be undone.

use std::io;

use crate::telemetry::log;

pub fn is_confirmed(question: &str) -> bool {
    log::to_stderr(&format!("{question} [y/N] "));
    let answer = io::stdin().lines().next().and_then(Result::ok).unwrap_or_default();
    ["y", "yes"].iter().any(|yes| answer.trim().eq_ignore_ascii_case(yes))
}
