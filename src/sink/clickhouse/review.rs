//! Finds what would stop the sink from taking the source's tables. Changes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::bindings::Bindings;
use super::calendar::ServerYears;
use super::client::Client;
use super::ddl::{FOREIGN_TABLE_REMEDY, foreign_views, require_own_database};
use super::grants::require_grants;
use super::inventory::{Existing, Inventory};
use super::layout::{Layout, Planner};
use super::settings::{Settings, Url};
use super::settle::NAME_CLASH_REMEDY;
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
    foreign_views: BTreeSet<String>,
    /// The first table that wanted each name.
    named: BTreeMap<String, Layout>,
}

impl Review {
    /// Tables of `home_database` get no prefix.
    pub fn new(
        url: &Url,
        settings: &Settings,
        system: SystemId,
        home_database: Oid,
    ) -> Result<Self> {
        let client = Client::new(url, String::new(), &Stop::default());
        require_own_database(settings.views.as_deref(), &client)?;
        let release = client.greet()?;
        release.require_types(settings)?;
        require_grants(&client, release, settings.views.as_deref())?;
        let mut inventory = Inventory::new(system);
        inventory.refresh(&client, &[])?;
        let views = settings.views.as_deref().map(|it| client.names(&foreign_views(it)));
        let foreign_views = views.transpose()?.unwrap_or_default();
        let planner = Planner::new(settings, home_database, ServerYears::ask(&client)?);
        Ok(Self { planner, system, inventory, foreign_views, named: BTreeMap::new() })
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
        let layout = match self.planner.plan(table, &bindings, None, true) {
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
        let is_foreign = |it: &Existing| it.note.as_ref().is_none_or(|it| it.system != self.system);
        let is_taken = self.inventory.named(&layout.name).is_some_and(is_foreign)
            || self.foreign_views.contains(&layout.name);
        let fault = "ClickHouse already has a table or view of that name, which walpump did not make for this cluster";
        is_taken.then(|| of(Problem::new(fault, FOREIGN_TABLE_REMEDY), layout))
    }
}
