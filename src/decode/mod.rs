//! Turns stored tuples into values, under a table's descriptor.

mod row;

pub use row::{NewRow, OldRow, Op, Row, Stamp, Toast};
