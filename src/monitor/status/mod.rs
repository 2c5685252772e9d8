//! What `walpump status` shows.

mod gather;
mod report;
mod socket;
mod tables;

pub use report::{Attention, LoadStatus, Reason, SinkStatus, Status};
pub use socket::{StatusSocket, is_running, status_of};
