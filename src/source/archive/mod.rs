//! WAL that the source no longer has, fetched by a command like PostgreSQL's `restore_command`.

mod command;
mod fetcher;
mod restorer;
mod segment;
pub mod trial;

pub use command::RestoreCommand;
pub use fetcher::{Archive, Restored};
pub use restorer::clean_up;
