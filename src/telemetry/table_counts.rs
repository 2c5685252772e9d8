//! Counts a sink's rows by table and values by column, under a bounded number of names.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

/// The first tables to have rows are named. Later ones are counted together.
pub const MOST_NAMED_TABLES: usize = 200;
/// In the order of `decode::Op`.
const OPS: [&str; 4] = ["insert", "load", "update", "delete"];

#[derive(Default)]
pub struct RowCounts([AtomicU64; OPS.len()]);

impl RowCounts {
    /// Only the sink's own thread counts, so this needs no locked instruction.
    #[inline(always)]
    pub fn count(&self, op: usize) {
        self.0[op].store(self.0[op].load(Relaxed) + 1, Relaxed);
    }
}

/// By database and `schema.table`.
#[derive(Default)]
pub struct TableCounts(Mutex<BTreeMap<(String, String), Arc<RowCounts>>>);

impl TableCounts {
    pub fn of(&self, database: &str, table: &str) -> Arc<RowCounts> {
        let mut tables = self.0.lock().expect("no holder panics");
        let mut name = (database.into(), table.into());
        if tables.len() >= MOST_NAMED_TABLES && !tables.contains_key(&name) {
            // It has no dot, so it is no table's.
            name = (String::new(), "other".into());
        }
        Arc::clone(tables.entry(name).or_default())
    }

    /// The database, table, operation and count, wherever that is not zero.
    pub fn all(&self) -> Vec<(String, String, &'static str, u64)> {
        let (tables, mut all) = (self.0.lock().expect("no holder panics"), Vec::new());
        for ((database, table), counts) in tables.iter() {
            let counts = OPS.into_iter().zip(counts.0.iter().map(|count| count.load(Relaxed)));
            let counts = counts.filter(|&(_, count)| count > 0);
            all.extend(counts.map(|(op, count)| (database.clone(), table.clone(), op, count)));
        }
        all
    }
}

/// By database, `schema.table` and column. Clones share their counts.
#[derive(Clone, Default)]
pub struct ColumnCounts(Arc<Mutex<BTreeMap<[String; 3], u64>>>);

impl ColumnCounts {
    pub fn add(&self, name: [&str; 3], count: u64) {
        let (mut columns, mut name) =
            (self.0.lock().expect("no holder panics"), name.map(String::from));
        if columns.len() >= MOST_NAMED_TABLES && !columns.contains_key(&name) {
            name = ["", "other", ""].map(String::from);
        }
        *columns.entry(name).or_default() += count;
    }

    pub fn all(&self) -> BTreeMap<[String; 3], u64> {
        self.0.lock().expect("no holder panics").clone()
    }
}
