//! The WAL format of PostgreSQL 15 to 18, on 64-bit little-endian hosts. No I/O.

mod ids;
mod limits;
mod lsn;
mod major;
pub mod page;

pub use ids::{Locator, Oid, SystemId, Timeline, Xid};
pub use limits::Limits;
pub use lsn::{Lsn, SegmentName, SegmentSize};
pub use major::Major;
