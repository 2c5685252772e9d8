//! The files of the state directory, apart from the shadow's and the descriptor log.

mod checkpoint;
mod directory;
mod last_error;
mod origin;
mod reached;
mod requests;

pub use checkpoint::{CHECKPOINT, Checkpoint};
pub use directory::{STATUS_SOCKET, StateDir, has_begun, require_state};
pub use last_error::{LAST_ERROR, LAST_LOSS, LastError};
pub use origin::{ORIGIN, Origin};
pub use reached::{REACHED, Reached};
pub use requests::{reload_requests, request_reload};
