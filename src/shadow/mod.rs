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
mod process;
mod publisher;
mod reader;
mod replay;
mod sessions;
pub mod wal;
mod walsender;

use std::path::{Path, PathBuf};

pub use access::{Access, Failure};
pub use binaries::Binaries;
pub use capture::Capture;
pub use config::{Settings, connect};
pub use holds::Holds;
pub use libraries::Libraries;
pub use module::{Module, Printer};
pub use owner::Owner;
pub use process::{Shadow, is_open, take_over};
pub use publisher::{Notice, Publisher};
pub use replay::Replay;
pub use sessions::Sessions;
pub use walsender::Walsender;

/// The shadow's data directory and its log, within the state directory.
pub const DATA_DIR: &str = "shadow";
pub const LOG_FILE: &str = "shadow.log";

/// What else the shadow needs there.
pub const SUPPORT_DIRS: [&str; 3] = [wal::DIR, module::DIR, locales::DIR];

/// The numbers of the two unix sockets in the state directory. Neither is a TCP port.
pub const PORT: u16 = 5432;
pub const WALSENDER_PORT: u16 = 5433;

/// The state directory as the shadow's processes must name it: their user may be shut out of the
/// directories above it.
pub const STATE_DIR_IN_SHADOW: &str = "/proc/self/cwd/..";

pub fn socket_path(state_dir: &Path, port: u16) -> PathBuf {
    state_dir.join(format!(".s.PGSQL.{port}"))
}
