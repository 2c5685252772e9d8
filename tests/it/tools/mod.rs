//! The operator's tools: `check`, `status`, `remove`, metrics and the configuration file.

mod check;
mod config;
mod metrics;
mod remove;
mod status;

use serde_json::Value;

use crate::support::{Follower, Walpump};

const SLOTS: &str = "SELECT count(*) FROM pg_replication_slots";

fn tool(name: &str, follower: &Follower) -> Walpump {
    Walpump::new(name).option("--state", follower.state())
}

fn status(follower: &Follower) -> Value {
    serde_json::from_str(&tool("status", follower).arg("--json").run().succeeds().stdout).unwrap()
}
