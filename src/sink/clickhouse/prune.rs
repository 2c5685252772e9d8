//! Removes what no reader needs and no replay can: dropped tables, and the versions that delete keys.
//!
//! It runs beside the sink, and goes by the checkpoint. Nothing before that is sent again.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::Deserialize;

use super::client::Client;
use super::ddl::DROPPED_SUFFIX;
use super::inventory::{Existing, Inventory, Note};
use super::settings::Url;
use super::sql;
use super::state::State;
use crate::decode::TableId;
use crate::error::Result;
use crate::runtime::Stop;
use crate::sink::state::SinkState;
use crate::wal::SystemId;

pub struct Pruner {
    client: Client,
    inventory: Inventory,
    state: State,
}

/// The deletions that one table has from before the checkpoint.
pub struct DeletedKeys {
    pub table: String,
    pub count: u64,
    made: i64,
    partitions: Vec<String>,
}

impl Pruner {
    /// `state` is the sink's in the checkpoint.
    pub fn open(url: &Url, system: SystemId, state: Option<&SinkState>) -> Result<Self> {
        let client = Client::new(url, String::new(), &Stop::default());
        let mut inventory = Inventory::new(system);
        inventory.refresh(&client, &[])?;
        Ok(Self { client, inventory, state: State::read_settled(state)?.unwrap_or_default() })
    }

    fn qualified(&self, table: &str) -> String {
        sql::qualified(&self.client.url.database, table)
    }

    /// The tables that were set aside at least `age` ago. `is_wanted` takes a `schema.table`.
    ///
    /// Such a table's note keeps a replay from making it again, so it stays until the checkpoint is past.
    pub fn dropped_tables(
        &self,
        age: Duration,
        is_wanted: &dyn Fn(&str) -> bool,
    ) -> Result<Vec<String>> {
        let old_enough = self.client.names(&format!(
            "SELECT name FROM system.tables WHERE database = {} AND age('second', metadata_modification_time, now()) >= {}",
            sql::text(&self.client.url.database),
            age.as_secs()
        ))?;
        let dropped = self.inventory.ours().filter(|(table, note)| {
            note.is_retired
                && table.name.ends_with(&format!("{DROPPED_SUFFIX}{}", note.made / 1000))
                && note.applied_before <= self.state.version + 1
                && old_enough.contains(&table.name)
                && is_wanted(&note.source)
        });
        Ok(dropped.map(|(table, _)| table.name.clone()).collect())
    }

    pub fn drop_table(&self, table: &str) -> Result<()> {
        self.client.run(&format!("DROP TABLE IF EXISTS {} SYNC", self.qualified(table))).map(drop)
    }

    /// Leaves out the tables that `is_loading` at the checkpoint. Their loads may yet bring deletions
    /// from before it, with the rows that those hide.
    pub fn deleted_keys(
        &self,
        is_loading: &dyn Fn(TableId) -> bool,
        is_wanted: &dyn Fn(&str) -> bool,
    ) -> Result<Vec<DeletedKeys>> {
        let mut owners = BTreeSet::from_iter(self.state.members.owners().values());
        for (_, owner) in self.state.members.owners().iter().filter(|(id, _)| is_loading(**id)) {
            owners.remove(owner);
        }
        let tables = owners.into_iter().filter_map(|&owner| self.inventory.of(owner));
        let found = tables.filter(|(_, note)| is_wanted(&note.source));
        let mut found = found
            .map(|(table, note)| self.find_deletions(table, note))
            .collect::<Result<Vec<_>>>()?;
        found.retain(|it| it.count > 0);
        Ok(found)
    }

    fn deletions(&self) -> String {
        format!("_is_deleted = 1 AND _lsn <= toUInt128('{}')", self.state.version)
    }

    fn find_deletions(&self, table: &Existing, note: &Note) -> Result<DeletedKeys> {
        #[derive(Deserialize)]
        struct Partition {
            partition: String,
            deletions: u64,
        }
        let name = self.qualified(&table.name);
        let query = format!(
            "SELECT _partition_id AS partition, count() AS deletions FROM {name} WHERE {} GROUP BY partition",
            self.deletions()
        );
        let partitions: Vec<Partition> =
            self.client.reading(&name, |client| client.rows(&query))?;
        Ok(DeletedKeys {
            table: table.name.clone(),
            count: partitions.iter().map(|it| it.deletions).sum(),
            made: note.made,
            partitions: partitions.into_iter().map(|it| it.partition).collect(),
        })
    }

    /// A deletion hides the key's older versions, so it can go only once a merge of all parts has taken
    /// those. False: the table was replaced or renamed meanwhile, and is left alone.
    pub fn purge(&mut self, keys: &DeletedKeys) -> Result<bool> {
        let name = self.qualified(&keys.table);
        for partition in keys.partitions.iter().map(|it| sql::text(it)) {
            let merge = format!(
                "OPTIMIZE TABLE {name} PARTITION ID {partition} FINAL SETTINGS optimize_throw_if_noop = 1"
            );
            self.client.stream(&name, &merge)?;
            self.inventory.refresh(&self.client, &[&keys.table])?;
            let note = self.inventory.named(&keys.table).and_then(|table| table.note.as_ref());
            if note.is_none_or(|note| note.made != keys.made) {
                return Ok(false);
            }
            let deletions = self.deletions();
            self.client.stream(
                &name,
                &format!("ALTER TABLE {name} DELETE IN PARTITION ID {partition} WHERE {deletions}"),
            )?;
        }
        Ok(true)
    }
}
