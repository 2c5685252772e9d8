//! Fills a staging table with rows that ClickHouse has already, so that the source is not read.
//!
//! Only each row's latest version is copied, and it keeps its `_lsn`. Before a change of the
//! source's, the table's note must say that a replay starts there, as the deletions and older
//! versions are left behind.

use tracing::info;

use super::conversion::{Conversion, Origin};
use super::ddl::{Ddl, copy_name};
use super::inventory::{Existing, Note, Version};
use super::layout::Layout;
use super::sql;
use super::staging::Objects;
use crate::error::Result;
use crate::failpoint;

/// `_leaf` is in the sort key, so no row hides one of another partition.
const READ_SETTINGS: &str = "do_not_merge_across_partitions_select_final = 1, \
    output_format_decimal_trailing_zeros = 0, max_execution_time = 0";
const INSERT_SETTINGS: &str =
    "insert_allow_materialized_columns = 1, max_partitions_per_insert_block = 0";

/// The rows of a table that are to be copied.
pub struct Rows {
    table: Existing,
    condition: String,
    conversion: Conversion,
}

impl Rows {
    /// `None` if their values do not tell those of `layout`, which has a field for each of `origins`.
    pub fn new(
        table: &Existing,
        condition: &str,
        origins: &[Origin],
        layout: &Layout,
    ) -> Option<Self> {
        let conversion = Conversion::new(table, origins, layout)?;
        Some(Self { table: table.clone(), condition: condition.into(), conversion })
    }

    /// Gives one of walpump's columns this value, if the staging table has the column.
    pub fn with(mut self, column: &str, value: String) -> Self {
        self.conversion.columns.push((column.into(), value));
        self
    }

    /// The other columns that both tables have are copied as they are, the user's only within an owner.
    fn columns_for(&self, staging: &Existing) -> (String, String) {
        let owner = |table: &Existing| table.note.as_ref().map(|note| note.owner);
        let is_same_owner = owner(&self.table) == owner(staging);
        let columns = staging.columns.iter().filter(|it| it.is_stored).filter_map(|column| {
            let name = sql::name(&column.name);
            let given = self.conversion.columns.iter().find(|it| it.0 == column.name);
            let is_shared = self.table.columns.iter().any(|it| {
                let are_alike = it.is_own() && column.is_own()
                    || it.is_extra() && column.is_extra() && is_same_owner;
                are_alike && it.is_stored && it.name == column.name
            });
            let value = given.map(|it| it.1.clone()).or(is_shared.then(|| name.clone()))?;
            Some((name, value))
        });
        let (names, values): (Vec<_>, Vec<_>) = columns.unzip();
        (sql::list(names), sql::list(values))
    }
}

impl Ddl {
    /// Puts a copy with this layout in the place of the owner's table. False: its rows do not convert.
    pub fn replace_by_copy(
        &mut self,
        layout: &Layout,
        origins: &[Origin],
        version: Version,
    ) -> Result<bool> {
        let Some((table, note)) = self.inventory.of(layout.owner) else { return Ok(false) };
        let rows = Rows::new(table, "true", origins, layout);
        let Some(rows) = rows.filter(|_| note.is_partitioned == layout.is_partition()) else {
            return Ok(false);
        };
        info!(table = %layout.table, "copying {} into its new shape, inside ClickHouse", layout.source);
        let Note { unfilled, arrivals, load, .. } = note.clone();
        let note = Note { unfilled, arrivals, ..self.note(layout, version, load) };
        if self.copy(&rows, layout, &note)?.is_none() {
            return Ok(false);
        }
        self.promote(&copy_name(layout.owner), &note, &layout.name).map(|()| true)
    }

    /// Makes the staging table [`copy_name`], and returns how many rows it has. `None`, with no such
    /// table: a value does not convert, or the new sort key does not tell the rows apart.
    pub fn copy(&mut self, rows: &Rows, layout: &Layout, note: &Note) -> Result<Option<u64>> {
        let (table, staging) = (self.qualified(&rows.table.name), copy_name(layout.owner));
        let conditions = rows.conversion.conditions.join(" AND ");
        let misfits = format!("{} AND NOT ({conditions})", rows.condition);
        if !conditions.is_empty() && self.client.persist(|_| self.count_rows(&table, &misfits))? > 0
        {
            return Ok(None);
        }
        let copied =
            self.create_staging(&staging, layout, note, Objects::BeforeCopy).and_then(|()| {
                let count = self.fill(&staging, rows)?;
                self.add_owners_objects(layout.owner, &staging, Objects::All).map(|()| count)
            });
        if !matches!(copied, Ok(Some(_))) {
            // If this fails too, the next copy or the next start drops it.
            _ = self.drop_staging(&staging);
        }
        copied
    }

    fn fill(&self, staging: &str, rows: &Rows) -> Result<Option<u64>> {
        let Some(made) = self.inventory.named(staging) else { return Ok(None) };
        let (names, values) = rows.columns_for(made);
        let (from, to) = (self.qualified(&rows.table.name), self.qualified(staging));
        let statement = format!(
            "INSERT INTO {to} ({names}) SETTINGS {INSERT_SETTINGS}, {READ_SETTINGS} \
             SELECT {values} FROM {from} FINAL WHERE {}",
            rows.condition
        );
        // The source is counted last, as its TTL may take rows away meanwhile.
        let whole_count = || -> Result<_> {
            let copied = self.count_rows(&to, "true")?;
            Ok((copied >= self.count_rows(&from, &rows.condition)?).then_some(copied))
        };
        self.client.persist(|has_failed| {
            // A copy that outlasts the wait for its answer goes on, and has ended by now.
            if has_failed {
                if let Some(copied) = whole_count()? {
                    return Ok(Some(copied));
                }
                self.client.run(&format!("TRUNCATE TABLE {to}"))?;
            }
            self.client.reading(&from, |client| client.run(&statement))?;
            failpoint::reach("sink altered");
            whole_count()
        })
    }

    /// One attempt. `table` is a qualified name.
    pub fn count_rows(&self, table: &str, condition: &str) -> Result<u64> {
        let query = format!(
            "SELECT count() FROM {table} FINAL WHERE {condition} SETTINGS {READ_SETTINGS} FORMAT RowBinary"
        );
        let answer = self.client.reading(table, |client| client.run(&query))?;
        Ok(u64::from_le_bytes(answer.try_into().map_err(|_| self.client.unexpected("no count"))?))
    }
}
