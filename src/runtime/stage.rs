//! Starts stages as named, pinned threads.

use std::sync::LazyLock;
use std::thread::{Builder, Scope, ScopedJoinHandle};

use core_affinity::CoreId;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

use super::stage_times::StageTimes;

/// The CPUs that this process may use.
pub struct Cores {
    allowed: &'static [CoreId],
    pinned_slots: usize,
}

impl Cores {
    /// The first call settles them, as a thread that has been pinned would see only its own.
    pub fn allowed() -> Self {
        static ALLOWED: LazyLock<Vec<CoreId>> =
            LazyLock::new(|| core_affinity::get_core_ids().unwrap_or_default());
        Self { allowed: &ALLOWED, pinned_slots: usize::MAX }
    }

    /// Leaves the threads of later slots to the scheduler.
    pub fn pinning_only(self, slot: usize) -> Self {
        Self { pinned_slots: slot + 1, ..self }
    }

    pub fn count(&self) -> usize {
        self.allowed.len()
    }

    /// Slots wrap round where there are few cores. They count from the last core, as the first tends
    /// to serve the kernel's interrupts.
    fn core(&self, slot: usize) -> Option<CoreId> {
        self.allowed.iter().rev().cycle().take(self.pinned_slots).nth(slot).copied()
    }

    /// Starts a stage on the core for `slot`.
    pub fn spawn<'scope, T: Send + 'scope>(
        &self,
        scope: &'scope Scope<'scope, '_>,
        times: &'scope StageTimes,
        name: &'static str,
        slot: usize,
        work: impl FnOnce() -> T + Send + 'scope,
    ) -> ScopedJoinHandle<'scope, T> {
        let core = self.core(slot);
        let pinned = move || {
            core.map(core_affinity::set_for_current);
            times.count(name, work)
        };
        Builder::new().name(name.into()).spawn_scoped(scope, pinned).expect("a thread can start")
    }

    /// Starts a thread that may use every allowed CPU, even if its parent is pinned.
    pub fn spawn_unpinned(&self, name: &str, work: impl FnOnce() + Send + 'static) {
        self.spawn_detached(name, None, work);
    }

    /// Starts a thread that nobody joins. What it logs belongs to the caller's span.
    pub fn spawn_detached(
        &self,
        name: &str,
        slot: Option<usize>,
        work: impl FnOnce() + Send + 'static,
    ) {
        let (mut cpus, core) = (CpuSet::new(), slot.and_then(|slot| self.core(slot)));
        let usable = self.allowed.iter().filter(|&&it| core.is_none_or(|core| core == it));
        usable.for_each(|core| _ = cpus.set(core.id));
        let span = tracing::Span::current();
        let placed = move || {
            _ = sched_setaffinity(Pid::from_raw(0), &cpus);
            span.in_scope(work);
        };
        Builder::new().name(name.into()).spawn(placed).expect("a thread can start");
    }
}
