//! Turns stored tuples into values, under a table's descriptor.

pub mod escape;
mod row;
pub mod scalar;

pub use row::{NewRow, OldRow, Op, Row, Stamp, Toast};
