//! Lets the crash test kill the process at a durability step. Optimised builds have none of this.

/// Dies as by `kill -9` if `WALPUMP_FAILPOINT` is `step:N` and this is the step's Nth time.
#[cfg(debug_assertions)]
pub fn reach(step: impl std::fmt::Display) {
    use std::sync::LazyLock;
    use std::sync::atomic::{AtomicU32, Ordering};

    static ARMED: LazyLock<Option<(String, AtomicU32)>> = LazyLock::new(|| {
        let setting = std::env::var("WALPUMP_FAILPOINT").ok()?;
        let (step, count) = setting.rsplit_once(':')?;
        Some((step.into(), AtomicU32::new(count.parse().ok()?)))
    });
    if let Some((armed, left)) = &*ARMED
        && *armed == step.to_string()
        && left.fetch_sub(1, Ordering::Relaxed) == 1
    {
        _ = nix::sys::signal::raise(nix::sys::signal::Signal::SIGKILL);
    }
}

#[cfg(not(debug_assertions))]
#[inline(always)]
pub fn reach(_step: impl std::fmt::Display) {}
