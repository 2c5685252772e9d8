//! Change capture from PostgreSQL's physical WAL. `docs/architecture.md` maps the modules.

pub mod error;

pub mod pgwire;

pub mod shadow;

pub mod source;

pub mod wal;

pub mod pump;
pub mod runtime;
pub mod telemetry;

pub mod cli;
pub mod pipeline;
