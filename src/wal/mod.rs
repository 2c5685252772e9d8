//! The WAL format of PostgreSQL 15 to 18, on 64-bit little-endian hosts. No I/O.

pub mod cluster_records;
pub mod control;
pub mod crc;
mod fingerprint;
pub mod frame;
pub mod heap;
mod history;
mod ids;
pub mod image;
pub mod level;
mod limits;
mod lsn;
mod major;
mod message;
pub mod name_hash;
pub mod noop;
pub mod page;
pub mod record;
mod rmgr;
pub mod writer;
pub mod xact;

pub use fingerprint::{Fingerprint, Landmark};
pub use history::History;
pub use ids::{Ctid, Locator, Oid, OriginId, SystemId, Timeline, Xid};
pub use limits::Limits;
pub use lsn::{Lsn, SegmentName, SegmentSize};
pub use major::Major;
pub use message::LogicalMessage;
pub use rmgr::{Kind, Rmgr};
