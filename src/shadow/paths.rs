//! Where the shadow's directory, log and sockets are.

use std::path::{Path, PathBuf};

/// The shadow's data directory and its log, within the state directory.
pub const DATA_DIR: &str = "shadow";
pub const LOG_FILE: &str = "shadow.log";

/// The numbers of the two unix sockets in the state directory. Neither is a TCP port.
pub const PORT: u16 = 5432;
pub const WALSENDER_PORT: u16 = 5433;

/// The state directory as the shadow's processes must name it: their user may be shut out of the
/// directories above it.
pub const STATE_DIR_IN_SHADOW: &str = "/proc/self/cwd/..";

pub fn socket_path(state_dir: &Path, port: u16) -> PathBuf {
    state_dir.join(format!(".s.PGSQL.{port}"))
}
