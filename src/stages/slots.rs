//! Which core each stage is pinned to.

use std::thread::ScopedJoinHandle;

/// With fewer, the intake and the shadow have no cores of their own.
pub const CORES_FOR_ALL_STAGES: usize = 4;

pub const PUMP_SLOT: usize = 0;
pub const DECODER_SLOT: usize = 1;
pub const INTAKE_SLOT: usize = 2;
pub const PUBLISHER_SLOT: usize = 4;
pub const CAPTURE_SLOT: usize = 5;

pub fn join<T>(stage: ScopedJoinHandle<'_, T>) -> T {
    stage.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
