//! Change capture from PostgreSQL's physical WAL. `docs/architecture.md` maps the modules.
//!
//! A module imports only from the groups above its own.

pub mod delta;
pub mod error;
pub mod failpoint;

pub mod stored;
pub mod wal;

pub mod pgwire;
pub mod runtime;
pub mod savepoint;
pub mod telemetry;

pub mod advice;
pub mod pump;

pub mod catalog;

pub mod source;

pub mod shadow;

pub mod decode;
pub mod reorder;

pub mod selection;

pub mod rules;

pub mod sink;

pub mod resolve;

pub mod subscribe;

pub mod state;

pub mod monitor;

pub mod stages;

pub mod drain;
pub mod run;

pub mod verify;

pub mod cli;
