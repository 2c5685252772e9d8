//! Rows that are there already: the initial load, reloads, and several databases.

mod databases;
mod money;
mod reload;
mod seam;
mod tables;
mod values;
pub mod writers;

use std::fs;

use crate::support::{Follower, Outcome, Running, Source, Walpump};

const T: &str = "CREATE TABLE t (id int PRIMARY KEY, v text);";

fn loader(source: &Source) -> Follower<'_> {
    Follower::to_file(source).with_load()
}

fn until_current(follower: &Follower) -> Walpump {
    follower.command().option("--until-lsn", "current")
}

pub fn reload(follower: &Follower, table: &str) -> Outcome {
    Walpump::new("reload").arg(table).option("--state", follower.state()).run()
}

/// Waits until `text` is in the sink's file this many times.
#[track_caller]
pub fn wait_for(follower: &Follower, running: &mut Running, text: &str, times: usize) {
    running.wait_until(&format!("the sink has {text} {times} times"), |_| {
        fs::read_to_string(follower.sink_file()).is_ok_and(|it| it.matches(text).count() >= times)
    });
}

/// Stops the run, lets another deliver the rest, and compares the sink with the source.
#[track_caller]
fn finish(follower: &Follower, running: Running) {
    running.terminate().succeeds();
    follower.catch_up();
    follower.assert_equals_source();
}
