//! The shadow: a stock PostgreSQL standby that holds only the source's catalogs.

mod access;
mod binaries;
mod capture;
mod config;
pub mod datadir;
mod holds;
mod libraries;
mod locales;
mod module;
mod owner;
mod paths;
mod process;
mod publisher;
mod reader;
mod replay;
mod sessions;
pub mod wal;
mod walsender;

pub use access::{Access, Failure};
pub use binaries::Binaries;
pub use capture::Capture;
pub use config::{Settings, connect};
pub use holds::Holds;
pub use libraries::Libraries;
pub use module::{Module, Printer};
pub use owner::Owner;
pub use paths::{DATA_DIR, LOG_FILE, PORT, STATE_DIR_IN_SHADOW, WALSENDER_PORT, socket_path};
pub use process::{Shadow, is_open, take_over};
pub use publisher::{Notice, Publisher};
pub use replay::Replay;
pub use sessions::Sessions;
pub use walsender::Walsender;

/// The other directories that the shadow needs in the state directory.
pub const SUPPORT_DIRS: [&str; 3] = [wal::DIR, module::DIR, locales::DIR];
