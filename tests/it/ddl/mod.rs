//! Schema changes: each row is decoded under the descriptor it was written with.

pub mod cases;
mod concurrent;
mod databases;
mod fence;
mod holds;
mod inheritance;
mod left_out;
mod log;
mod random;
mod selection;
mod timeline;

use std::path::PathBuf;

use walpump::catalog::{LOG_FILE, LogContents};
use walpump::wal::Major;

pub use crate::support::FLUSH;
use crate::support::{Changes, Follower, Outcome, Running, Source, SourceBuilder, Walpump};

const T: &str = "CREATE TABLE t (id int PRIMARY KEY, v text);";

/// It keeps its WAL, for [`drain`], and has the tablespace `spare`.
pub fn source(major: Major) -> Source {
    start(Source::builder(major))
}

/// Like [`source`], with more settings.
pub fn start(builder: SourceBuilder) -> Source {
    let builder = builder.setting("wal_keep_size", "1GB");
    let source = builder.setting("allow_in_place_tablespaces", "on").start();
    source.sql("CREATE TABLESPACE spare LOCATION ''");
    source
}

fn log_path(follower: &Follower) -> PathBuf {
    follower.state().join(LOG_FILE)
}

fn read_log(follower: &Follower) -> LogContents {
    LogContents::read(&log_path(follower)).unwrap()
}

/// Decodes the source's WAL offline, to stdout.
fn drain(follower: &Follower) -> Walpump {
    let wal = follower.source().data_dir().join("pg_wal");
    Walpump::new("drain").arg(wal).option("--descriptors", log_path(follower))
}

/// Without the reloads that follow a change in how rows print, which come when they come.
fn streamed(changes: &Changes) -> Changes {
    changes.only(|line| !line["xid"].is_null())
}

fn until_current(follower: &Follower) -> Walpump {
    follower.command().option("--until-lsn", "current")
}

fn timeline(follower: &Follower, table: &str) -> Outcome {
    Walpump::new("timeline").arg(table).option("--state", follower.state()).run()
}

/// Stops a run in which the shadow has passed every boundary, and lets another deliver the rest.
fn finish(follower: &Follower, mut running: Running) {
    follower.wait_for_replay(&mut running);
    running.terminate().succeeds();
    follower.catch_up();
}
