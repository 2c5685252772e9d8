//! The settings that a standby needs at least as high as its primary.

use serde::{Deserialize, Serialize};
use zerocopy::FromBytes;

/// They size shared memory, so a standby must restart to raise one. The fields are in the order
/// of `pg_control` and of a parameter change record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, FromBytes)]
#[repr(C)]
pub struct Limits {
    pub max_connections: u32,
    pub max_worker_processes: u32,
    pub max_wal_senders: u32,
    pub max_prepared_transactions: u32,
    pub max_locks_per_transaction: u32,
}

impl Limits {
    /// The higher of each setting.
    pub fn max(self, other: Self) -> Self {
        let higher = |setting: fn(Self) -> u32| setting(self).max(setting(other));
        Self {
            max_connections: higher(|limits| limits.max_connections),
            max_worker_processes: higher(|limits| limits.max_worker_processes),
            max_wal_senders: higher(|limits| limits.max_wal_senders),
            max_prepared_transactions: higher(|limits| limits.max_prepared_transactions),
            max_locks_per_transaction: higher(|limits| limits.max_locks_per_transaction),
        }
    }
}
