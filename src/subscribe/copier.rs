//! How a load asks for the rows that tables have, whoever reads them.

use crossbeam::channel::{Receiver, Sender};

use crate::error::Result;
use crate::runtime::Stop;
use crate::source::reading::{Copied, Selects, Snapshot, SourceTable};
use crate::wal::{Lsn, Oid, Xid};

pub trait Copier: Send {
    fn start(&mut self, request: CopyRequest) -> CopyJob;
}

/// The snapshot must see each commit to the tables that is in WAL now, except those of `open`.
pub struct CopyRequest {
    pub database: Oid,
    /// The copier may leave some out.
    pub oids: Vec<Oid>,
    /// Transactions whose commits the subscription has yet to come to.
    pub open: Vec<Xid>,
    /// The subscription will hear of no commit that ends by this. A standby may have yet to replay it.
    pub passed: Lsn,
}

/// In this order. `Ended` may come at any point.
pub enum CopyNews {
    /// The tables are locked. The copier waits for a go.
    Snapshot(Snapshot, Vec<SourceTable>),
    Rows(Copied),
    /// All rows have been sent. Only after this are the locks released.
    Copied,
    /// `Ok` after `Copied`: no crash of the source can undo a commit that the snapshot sees.
    Ended(Result<()>),
}

/// Dropping it calls the copy off.
pub struct CopyJob {
    pub news: Receiver<CopyNews>,
    /// The answer to a snapshot that will do.
    pub go: Sender<Selects>,
    pub stop: Stop,
}

impl Drop for CopyJob {
    fn drop(&mut self) {
        self.stop.request();
    }
}
