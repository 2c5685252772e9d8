//! Wires the stages together, for `drain` and for `run`.

mod checkpointer;
mod databases;
mod decoding;
pub mod drain;
mod keeper;
mod last_error;
pub mod metrics;
mod money;
mod observed;
mod out_dir;
mod output;
mod pass;
pub mod patterns;
mod progress;
mod pumping;
mod reached;
pub mod remove;
pub mod requests;
pub mod run;
mod setup;
mod start_up;
pub mod state;
mod statistics;
pub mod status;
mod watchdog;

use std::thread::ScopedJoinHandle;

pub use observed::Observed;
pub use output::home_database;

pub use crate::sink::SinkName;

/// With fewer, the intake and the shadow have no cores of their own.
const CORES_FOR_ALL_STAGES: usize = 4;

/// Core slots.
const PUMP_SLOT: usize = 0;
const DECODER_SLOT: usize = 1;
const INTAKE_SLOT: usize = 2;
const PUBLISHER_SLOT: usize = 4;
const CAPTURE_SLOT: usize = 5;

fn join<T>(stage: ScopedJoinHandle<'_, T>) -> T {
    stage.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
