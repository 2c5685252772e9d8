//! Finds what would stop the sink from taking the source's tables. Changes nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::bindings::Bindings;
use super::client::Client;
use super::inventory::Inventory;
use super::layout::{Layout, Planner};
use super::settings::{Settings, Url};
use super::structure::NAME_CLASH_REMEDY;
use crate::advice::Problem;
use crate::catalog::Catalog;
use crate::decode::{Table, TableColumn};
use crate::error::Result;
use crate::runtime::Stop;
use crate::wal::{Oid, SystemId};

pub struct Review {
    planner: Planner,
    system: SystemId,
    inventory: Inventory,
    /// The first table that wanted each name.
    named: BTreeMap<String, Layout>,
}

impl Review {
    /// Tables of `home_database` get no prefix.
    pub fn new(settings: &Settings, system: SystemId, home_database: Oid) -> Self {
        let planner =
            Planner { settings: settings.clone(), home_database, widened: Default::default() };
        Self { planner, system, inventory: Inventory::new(system), named: BTreeMap::new() }
    }

    /// Learns which names ClickHouse has given away.
    pub fn read_tables(&mut self, url: &Url) -> Result<()> {
        self.inventory.refresh(&Client::new(url, String::new(), &Stop::default()), &[])
    }

    /// Returns the columns that would be sent.
    pub fn table<'a>(
        &mut self,
        catalog: &Catalog,
        table: &'a Arc<Table>,
        problems: &mut Vec<Problem>,
    ) -> Vec<&'a TableColumn> {
        let mut bindings = Bindings::default();
        bindings.update(&self.planner.settings, catalog, &[table.id.oid].into());
        let layout = match self.planner.plan(table, &bindings, None) {
            Ok(layout) => layout,
            Err(problem) => {
                problems.push(problem);
                return Vec::new();
            }
        };
        problems.extend(layout.require_identity_for_order_by().err());
        problems.extend(self.taken_name(&layout));
        let sent = layout.fields.iter().map(|field| &table.columns[field.column]).collect();
        self.named.entry(layout.name.clone()).or_insert(layout);
        sent
    }

    fn taken_name(&self, layout: &Layout) -> Option<Problem> {
        let of = |problem: Problem, it: &Layout| {
            problem.of(&it.table.database, format_args!("{} as {}", it.source, it.name), None)
        };
        if let Some(first) = self.named.get(&layout.name).filter(|it| it.owner != layout.owner) {
            let fault = "tables would have the same name in ClickHouse";
            return Some(of(of(Problem::new(fault, NAME_CLASH_REMEDY), first), layout));
        }
        let note = &self.inventory.named(&layout.name)?.note;
        let problem = Problem::new(
            "ClickHouse already has a table of that name, which walpump did not make for this cluster",
            "Rename or drop it, or give the source table another `name` in the [clickhouse] settings",
        );
        note.as_ref().is_none_or(|note| note.system != self.system).then(|| of(problem, layout))
    }
}
