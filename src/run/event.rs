//! All that wakes the supervisor.

use super::options::Delivery;
use crate::pump::Mark;
use crate::stages::Report;

pub enum Event {
    /// From the decoder of the sink with this name.
    Decoder(String, Box<Report>),
    /// The shared pump has come to a place where another could start.
    Mark(Mark),
    /// The last stage of a session has ended.
    SessionEnded,
    Reconfigure(Delivery),
    Stop,
    /// Time to look at what sends no events: the shadow's process, the source's catalogs, the
    /// requests in the state directory.
    Tick,
}
