//! Where WAL comes from: segment files, a running server, or its archive.

pub mod archive;
pub mod backup;
pub mod checks;
pub mod money;
mod positions;
pub mod reading;
pub mod recent;
pub mod seed;
pub mod segments;
mod session;
pub mod shadow_relations;
pub mod slot;
mod slot_keeper;
pub mod slot_status;
mod standby;
pub mod stream;
pub mod tables;
pub mod upgrade;
pub mod wal_level;
pub mod writers;

pub use session::PRINT_SETTINGS;
