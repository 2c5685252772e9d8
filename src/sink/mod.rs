//! Where committed changes go.

pub mod clickhouse;
mod identity;
mod json;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

pub use self::identity::RowMatching;
pub use self::json::{JsonLines, Target};
use crate::catalog::Catalog;
use crate::decode::{Row, Stamp, Table, TableId};
use crate::error::Result;
use crate::wal::Oid;

/// Takes whole transactions, in commit order, on one thread.
///
/// Each call names the table as it is at that point. The same `Arc` means the same descriptor, and
/// another may still have the same name and shape.
pub trait Sink: Send {
    /// These relations, followed or not, are new, changed or gone. A start names all that there are.
    /// Returns other tables that must be described because of it.
    fn catalog_changed(&mut self, _catalog: &Catalog, _oids: &BTreeSet<Oid>) -> Vec<TableId> {
        Vec::new()
    }

    /// Comes before any rows. Tables of `loaded_databases` are meant to have all their rows in the sink.
    fn adopt(&mut self, _followed: &BTreeSet<TableId>, _loaded_databases: &[Oid]) {}

    fn row_matching(&self) -> RowMatching {
        RowMatching::LoggedColumns
    }

    /// The table is new, or its name or shape may have changed.
    fn describe(&mut self, table: &Arc<Table>, stamp: Option<Stamp>) -> Result<()>;

    fn row(&mut self, table: &Arc<Table>, row: &Row<'_>) -> Result<()>;

    fn truncate(&mut self, table: &Arc<Table>, stamp: Option<Stamp>) -> Result<()>;

    /// The `Load` rows that follow replace all rows of the table.
    fn begin_load(&mut self, table: &Arc<Table>, stamp: Option<Stamp>) -> Result<()>;

    /// Ends a load from the source. A rewrite in the stream ends with its transaction.
    fn end_load(&mut self, _table: &Arc<Table>) -> Result<()> {
        Ok(())
    }

    /// The table was dropped, or leaves the stream. `root_stays`: it was a partition, and went alone.
    fn drop_table(
        &mut self,
        table: &Arc<Table>,
        stamp: Option<Stamp>,
        root_stays: bool,
    ) -> Result<()>;

    /// A partitioned table was dropped. This follows the drops of its partitions, if it had any.
    fn drop_root(&mut self, _root: TableId, _stamp: Option<Stamp>) -> Result<()> {
        Ok(())
    }

    /// The table was attached or detached as a partition.
    fn change_root(
        &mut self,
        _old: &Arc<Table>,
        _new: &Arc<Table>,
        _stamp: Option<Stamp>,
    ) -> Result<()> {
        Ok(())
    }

    /// A table that the sink cannot keep right from changes alone. Ask before each checkpoint.
    fn wanted_load(&mut self) -> Option<TableId> {
        None
    }

    /// Ends a transaction. It is called once for each, so it must be cheap.
    fn commit(&mut self) -> Result<()>;

    /// Nothing more is waiting, so readers should now see all that has been committed.
    fn flush(&mut self) -> Result<()>;

    /// How soon to flush again, if the last flush held rows back.
    fn patience(&self) -> Option<Duration> {
        None
    }

    /// Delivers whatever flushes have held back.
    fn drain(&mut self) -> Result<()> {
        Ok(())
    }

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
