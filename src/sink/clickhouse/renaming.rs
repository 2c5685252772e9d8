//! Renames tables, and keeps their views in step.
//!
//! `RENAME TABLE` takes a table's materialized views along, and is refused if a dictionary reads the
//! table. `EXCHANGE TABLES` leaves both with the name, as their queries have it. So such a table is
//! exchanged with a stand-in, and whichever table comes to have the name next has them.

use std::collections::BTreeSet;

use tracing::warn;

use super::ddl::{DROPPED_SUFFIX, Ddl, Statement, foreign_views, name_aside, successor_name};
use super::inventory::{Note, SUCCESSOR_PREFIX, Version};
use super::sql;
use crate::decode::TableId;
use crate::error::Result;

impl Ddl {
    pub fn rename(&mut self, owner: TableId, name: &str) -> Result<()> {
        let table = self.inventory.shown(owner).filter(|table| table.name != name);
        let Some(old_name) = table.map(|table| table.name.clone()) else { return Ok(()) };
        let dependents = self.dependents(&old_name)?;
        if let Some(view) = self.own_view(&old_name)? {
            self.run(&format!("DROP VIEW IF EXISTS {view}"))?;
        }
        let renamed = self.converge(|ddl| {
            let table = ddl.inventory.shown(owner).filter(|table| table.name != name);
            let Some((table, note)) = table.and_then(|it| Some((it, it.note.as_ref()?))) else {
                return Ok(None);
            };
            Ok(Some(if ddl.inventory.stand_ins().any(|it| it.name == name) {
                ddl.exchange_step(&table.name, name)
            } else if dependents.is_empty() {
                ddl.rename_step(&table.name, name)
            } else {
                ddl.stand_in_step(name, note)
            }))
        });
        renamed.and(self.drop_stand_ins())?;
        if !dependents.is_empty() {
            warn!(
                "the ClickHouse table {old_name} is now {name}. These stay with the old name, and \
                 follow the table that takes it: {}",
                sql::list(dependents)
            );
        }
        Ok(())
    }

    /// Sets the owner's table aside, for the operator to drop.
    pub fn retire(&mut self, owner: TableId, version: Version) -> Result<()> {
        self.drop_staging(&successor_name(owner))?;
        let Some((existing, note)) = self.inventory.of(owner) else { return Ok(()) };
        let name = name_aside(&existing.name, &format!("{DROPPED_SUFFIX}{}", note.made / 1000));
        self.rename(owner, &name)?;
        self.amend(owner, |note| (note.is_retired, note.applied_before) = (true, version + 1))
    }

    /// Finishes the renames and exchanges that a crash has cut short. Returns the roots that may have
    /// a successor.
    pub fn finish_renames(&mut self) -> Result<BTreeSet<TableId>> {
        self.drop_stand_ins()?;
        let hidden = self.inventory.ours().filter(|(it, _)| it.name.starts_with(SUCCESSOR_PREFIX));
        let roots = BTreeSet::from_iter(hidden.map(|(_, note)| note.owner));
        roots.iter().try_for_each(|&root| self.drop_predecessor(root)).map(|()| roots)
    }

    /// The materialized views and dictionaries that read the table.
    fn dependents(&self, table: &str) -> Result<Vec<String>> {
        #[derive(serde::Deserialize)]
        struct Dependent {
            dependent: String,
        }
        let query = format!(
            "SELECT DISTINCT arrayJoin(arrayConcat(dependencies_table, loading_dependent_table)) AS dependent
             FROM system.tables WHERE database = {} AND name = {}",
            sql::text(&self.client.url.database),
            sql::text(table)
        );
        let rows: Vec<Dependent> = self.client.persist(|_| self.client.rows(&query))?;
        Ok(rows.into_iter().map(|it| it.dependent).collect())
    }

    /// A reader who meets it gets an error, as from a missing table, and never an empty answer.
    fn stand_in_step(&self, name: &str, note: &Note) -> Statement {
        let note = Note { is_retired: true, is_stand_in: true, ..note.clone() };
        let statement = format!(
            "CREATE VIEW {} (renamed UInt8) AS (SELECT 1 AS renamed WHERE throwIf(1, 'The table has been renamed')) COMMENT {}",
            self.qualified(name),
            note.comment()
        );
        Statement::on(name, statement)
    }

    pub fn drop_stand_ins(&mut self) -> Result<()> {
        self.converge(|ddl| {
            Ok(ddl.inventory.stand_ins().next().map(|view| {
                let statement = format!(
                    "DROP VIEW {} SETTINGS check_table_dependencies = 0, check_referential_table_dependencies = 0",
                    ddl.qualified(&view.name)
                );
                Statement::on(&view.name, statement)
            }))
        })
    }

    /// A view has the columns that it was made with, so it is made again after every change.
    pub fn renew_view(&self, owner: TableId) -> Result<()> {
        let Some(table) = self.inventory.shown(owner) else { return Ok(()) };
        let columns = table.columns.iter().filter(|column| column.origin.is_some());
        let columns = sql::list(columns.map(|column| sql::name(&column.name)));
        let Some(view) = self.own_view(&table.name)?.filter(|_| !columns.is_empty()) else {
            return Ok(());
        };
        let table = self.qualified(&table.name);
        self.run(&format!("CREATE OR REPLACE VIEW {view} AS (SELECT {columns} FROM {table} FINAL) COMMENT 'walpump'"))
    }

    /// The view's qualified name, if there are views.
    fn own_view(&self, name: &str) -> Result<Option<String>> {
        let Some(database) = &self.views else { return Ok(None) };
        let others = format!("{} AND name = {}", foreign_views(database), sql::text(name));
        match self.client.persist(|_| self.client.run(&others))?.is_empty() {
            true => Ok(Some(sql::qualified(database, name))),
            false => Err(self.foreign(&format!("{database}.{name}"))),
        }
    }
}
