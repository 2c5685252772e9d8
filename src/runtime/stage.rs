//! Starts stages as named, pinned threads, and tells them when to stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{Builder, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use core_affinity::CoreId;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::time::ClockId;
use nix::unistd::Pid;

use super::StageTimes;

/// The CPUs that this process may use.
pub struct Cores {
    allowed: Vec<CoreId>,
    pinned_slots: usize,
}

impl Cores {
    pub fn allowed() -> Self {
        let allowed = core_affinity::get_core_ids().unwrap_or_default();
        Self { allowed, pinned_slots: usize::MAX }
    }

    /// Leaves the threads of later slots to the scheduler.
    pub fn pinning_only(self, slot: usize) -> Self {
        Self { pinned_slots: slot + 1, ..self }
    }

    pub fn count(&self) -> usize {
        self.allowed.len()
    }

    /// Starts a thread on the core for `slot`. Slots wrap round where there are few cores. They
    /// count from the last core, as the first tends to serve the kernel's interrupts.
    pub fn spawn<'scope, T: Send + 'scope>(
        &self,
        scope: &'scope Scope<'scope, '_>,
        times: &'scope StageTimes,
        name: &'static str,
        slot: usize,
        work: impl FnOnce() -> T + Send + 'scope,
    ) -> ScopedJoinHandle<'scope, T> {
        let core = self.allowed.iter().rev().cycle().take(self.pinned_slots).nth(slot).copied();
        let pinned = move || {
            core.map(core_affinity::set_for_current);
            times.count(name, work)
        };
        Builder::new().name(name.into()).spawn_scoped(scope, pinned).expect("a thread can start")
    }

    /// Starts a thread that may use every allowed CPU, even if its parent is pinned.
    pub fn spawn_unpinned(&self, name: &str, work: impl FnOnce() + Send + 'static) {
        let mut allowed = CpuSet::new();
        self.allowed.iter().for_each(|core| _ = allowed.set(core.id));
        let unpinned = move || {
            _ = sched_setaffinity(Pid::from_raw(0), &allowed);
            work();
        };
        Builder::new().name(name.into()).spawn(unpinned).expect("a thread can start");
    }
}

/// A request to wind down, which waits notice between their steps.
#[derive(Clone, Default)]
pub struct Stop(Arc<AtomicBool>);

impl Stop {
    /// Requested by SIGINT or SIGTERM. A second signal ends the process at once.
    pub fn on_signals() -> std::io::Result<Self> {
        use signal_hook::consts::{SIGINT, SIGTERM};
        let stop = Self::default();
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register_conditional_default(signal, Arc::clone(&stop.0))?;
            signal_hook::flag::register(signal, Arc::clone(&stop.0))?;
        }
        Ok(stop)
    }

    pub fn request(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// False: asked to stop.
    pub fn sleep(&self, duration: Duration) -> bool {
        const STEP: Duration = Duration::from_millis(50);
        let until = Instant::now() + duration;
        while let Some(left) =
            until.checked_duration_since(Instant::now()).filter(|_| !self.requested())
        {
            std::thread::sleep(left.min(STEP));
        }
        !self.requested()
    }

    pub fn requested(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

pub fn thread_cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().expect("every thread has a CPU clock").into()
}
