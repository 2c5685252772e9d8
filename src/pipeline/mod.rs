//! Wires the stages together, for `drain` and for `run`.

pub mod drain;
mod observed;
mod out_dir;
mod pass;
mod pumping;
pub mod run;
mod setup;
pub mod state;

use std::thread::ScopedJoinHandle;

pub use observed::Observed;

/// Core slots. With two cores the pump has one to itself.
const PUMP_SLOT: usize = 0;
const INTAKE_SLOT: usize = 1;
const PUBLISHER_SLOT: usize = 3;

fn join<T>(stage: ScopedJoinHandle<'_, T>) -> T {
    stage.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
