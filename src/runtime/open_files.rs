//! The limit on open files, of which each open transaction that has spilled holds one.

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// Enough for every transaction that PostgreSQL can have running or prepared.
const WANTED: libc::rlim_t = 1 << 20;

/// Raises the soft limit, which is often 1024, as far as the hard limit allows.
pub fn allow_many_files() {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        _ = setrlimit(Resource::RLIMIT_NOFILE, soft.max(WANTED).min(hard), hard);
    }
}
