//! `walpump run`: sets a state directory up, and supervises the stages that follow a live source.

mod checkpointer;
mod databases;
mod event;
mod follow;
mod money;
mod options;
pub mod patterns;
pub mod remove;
pub mod resync;
mod rules;
mod session;
mod setup;
mod shadow_keeper;
mod start_up;
mod state_files;
mod statistics;
mod subscriptions;
mod supervisor;
mod watchdog;
mod wiring;

pub use databases::home_database;
pub use follow::follow;
pub use options::{Delivery, Run, Until};
