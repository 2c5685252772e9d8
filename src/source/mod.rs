//! Where WAL comes from: segment files, or a running server.

pub mod backup;
pub mod checks;
pub mod money;
pub mod reading;
pub mod recent;
pub mod seed;
pub mod segments;
mod session;
pub mod shadow_relations;
pub mod slot;
pub mod slot_status;
pub mod stream;
pub mod tables;
pub mod wal_level;
pub mod writers;

pub use session::PRINT_SETTINGS;
