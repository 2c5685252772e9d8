//! Where WAL comes from: segment files, or a running server.

pub mod segments;
