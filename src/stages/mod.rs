//! The threads that `run` and `drain` have in common: the pump, and a decoder for each sink.

mod catch_up;
mod decoder;
mod feed;
mod printer;
mod pumping;
mod slots;
mod wiring;

pub use decoder::{Command, Decoder, Ending, Report};
pub use pumping::pump_chunks;
pub use slots::{
    CAPTURE_SLOT, CORES_FOR_ALL_STAGES, DECODER_SLOT, INTAKE_SLOT, PUBLISHER_SLOT, PUMP_SLOT, join,
};
pub use wiring::{Live, Wiring};
