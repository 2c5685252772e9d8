//! Where committed changes go.

mod json;

use std::sync::Arc;

pub use self::json::{JsonLines, Target};
use crate::decode::{Row, Stamp, Table};
use crate::error::Result;

/// Takes whole transactions, in commit order, on one thread.
///
/// Each call names the table as it is at that point. The same `Arc` means the same descriptor, and
/// another may still have the same name and shape.
pub trait Sink: Send {
    /// The table is new, or its name or shape may have changed.
    fn describe(&mut self, table: &Arc<Table>, stamp: Option<Stamp>) -> Result<()>;

    fn row(&mut self, table: &Arc<Table>, row: &Row<'_>) -> Result<()>;

    fn truncate(&mut self, table: &Arc<Table>, stamp: Option<Stamp>) -> Result<()>;

    /// The `Load` rows that follow replace all rows of the table.
    fn begin_load(&mut self, table: &Arc<Table>, stamp: Option<Stamp>) -> Result<()>;

    /// The table was dropped, or leaves the stream.
    fn drop_table(&mut self, table: &Arc<Table>, stamp: Option<Stamp>) -> Result<()>;

    /// Ends a transaction. It is called once for each, so it must be cheap.
    fn commit(&mut self) -> Result<()>;

    /// Nothing more is waiting, so readers should now see all that has been committed.
    fn flush(&mut self) -> Result<()>;

    /// Flushes, between transactions, and says how to resume from here.
    fn barrier(&mut self) -> Result<Barrier>;

    /// The run ends inside a transaction. Delivers what came before it and, where it can, takes
    /// back the rest.
    fn abandon(&mut self) -> Result<()>;
}

pub struct Barrier {
    /// Stored in the checkpoint, and given back to the sink at the next start.
    pub state: Vec<u8>,
    /// Polled on another thread, until all that came before the barrier is durable.
    pub is_durable: Box<dyn FnMut() -> Result<bool> + Send>,
}
