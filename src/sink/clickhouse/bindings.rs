//! Ties entries of `[clickhouse.tables]` to tables by OID, and to their columns by number.
//!
//! An entry is matched by name. From then on it stays, so a rename uncovers nothing that it withholds.

use std::collections::{BTreeMap, BTreeSet};

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use super::settings::{Settings, TableSettings};
use crate::catalog::{Catalog, Column, Hierarchy, Relation};
use crate::decode::{Table, TableId};
use crate::delta::retain;
use crate::selection::Counterparts;
use crate::wal::Oid;

/// How much of an entry applies to a table.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Scope {
    /// The entry is that of a table that it inherits from, or did.
    Columns,
    /// The entry is its root's, or another table has taken over the entry's name.
    AllButName,
    All,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Binding {
    /// The entry's `schema.table`.
    entry: String,
    scope: Scope,
    /// The column that each name in the entry stands for. It may have been dropped.
    attnums: BTreeMap<String, i16>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct BoundTable {
    /// The latest match by name comes first.
    bindings: Vec<Binding>,
    /// The columns of its parents' keys. The parents send them unlisted, but a key is not inherited.
    parents_key: BTreeSet<i16>,
    last_attnum: i16,
}

#[derive(Default, Deserialize)]
pub struct Bindings(pub OrdMap<TableId, BoundTable>);

/// What an update means for tables that ClickHouse has.
#[derive(Default)]
pub struct Rebound {
    /// Another table has taken over their `name`.
    pub displaced: BTreeSet<TableId>,
    /// They are to have a column whose values were withheld so far.
    pub incomplete: BTreeSet<TableId>,
}

impl Bindings {
    /// Takes note of relations that are new, changed or gone.
    pub fn update(
        &mut self,
        settings: &Settings,
        catalog: &Catalog,
        oids: &BTreeSet<Oid>,
    ) -> Rebound {
        let mut rebound = Rebound::default();
        if settings.tables.is_empty() {
            return rebound;
        }
        for &oid in oids {
            // Ancestors go first, as their entries pass to their children.
            for oid in catalog.ancestry(oid).into_iter().rev() {
                let id = TableId { database: catalog.database.oid, oid };
                match catalog.relation(oid) {
                    Some(relation) => self.bind(settings, catalog, id, relation, &mut rebound),
                    None => _ = self.0.remove(&id),
                }
            }
        }
        rebound
    }

    fn bind(
        &mut self,
        settings: &Settings,
        catalog: &Catalog,
        id: TableId,
        relation: &Relation,
        rebound: &mut Rebound,
    ) {
        let mut table = self.0.remove(&id).unwrap_or_default();
        let listed_before = table.listed_columns(settings);
        let most = if relation.parent.is_some() { Scope::AllButName } else { Scope::Columns };
        for &oid in relation.parents() {
            let Some(parent) = catalog.relation(oid) else { continue };
            let Some(bound) = self.0.get(&TableId { oid, ..id }) else { continue };
            let key = parent.key.iter().chain(&bound.parents_key);
            let key = key.filter_map(|&attnum| live_column(parent, attnum));
            table.parents_key.extend(key.filter_map(|column| attnum_of(relation, &column.name)));
            for inherited in &bound.bindings {
                let binding = table.attach(&inherited.entry, inherited.scope.min(most));
                binding.bind_columns(settings, relation, |name| {
                    Some(live_column(parent, *inherited.attnums.get(name)?)?.name.clone())
                });
            }
        }
        let name = catalog.name(id.oid).map(|(schema, name)| format!("{schema}.{name}"));
        if let Some(entry) = name.filter(|name| settings.tables.contains_key(name)) {
            if !table.bindings.iter().any(|it| it.entry == entry && it.scope == Scope::All) {
                rebound.displaced.extend(self.displace(id.database, &entry));
            }
            table.attach(&entry, Scope::All);
            table.bindings.sort_by_key(|binding| binding.entry != entry);
        }
        for binding in &mut table.bindings {
            binding.bind_columns(settings, relation, |name| Some(name.into()));
        }
        if let Some((before, now)) = listed_before.zip(table.listed_columns(settings))
            && now.difference(&before).any(|&attnum| attnum <= table.last_attnum)
        {
            rebound.incomplete.insert(id);
        }
        table.last_attnum = relation.columns.len() as i16;
        if !table.bindings.is_empty() {
            self.0.insert(id, table);
        }
    }

    /// Takes the entry's `name` from the table that has it, and returns that table.
    fn displace(&mut self, database: Oid, entry: &str) -> Option<TableId> {
        let (id, place) = self.0.iter().find_map(|(&id, table)| {
            let place =
                table.bindings.iter().position(|it| it.entry == entry && it.scope == Scope::All);
            Some((id, place.filter(|_| id.database == database)?))
        })?;
        self.0.get_mut(&id)?.bindings[place].scope = Scope::AllButName;
        Some(id)
    }

    /// The same ties on a resynced source. A table that only may be the old one gets its `columns`.
    pub fn resynced(&self, pairs: &Counterparts) -> Self {
        let mut new = Self::default();
        for (&id, old) in &self.0 {
            for candidate in pairs.candidates(id).into_iter().map(|it| it.it) {
                let counterpart = pairs.of(id).filter(|it| it.id == candidate);
                let renumber = |attnum: &i16| match counterpart {
                    Some(it) => it.attnums.get(attnum).copied(),
                    None => {
                        let column = live_column(pairs.old_relation(id)?, *attnum)?;
                        attnum_of(pairs.new_relation(candidate)?, &column.name)
                    }
                };
                let table = new.0.entry(candidate).or_default();
                for Binding { entry, scope, attnums } in &old.bindings {
                    let scope = if counterpart.is_some() { *scope } else { Scope::Columns };
                    // A name whose column is gone stays known, under a number that none has.
                    let attnums = attnums
                        .iter()
                        .map(|(name, it)| (name.clone(), renumber(it).unwrap_or(i16::MAX)));
                    table.attach(entry, scope).attnums.extend(attnums);
                }
                table.parents_key.extend(old.parents_key.iter().filter_map(renumber));
                table.last_attnum =
                    pairs.new_relation(candidate).map_or(0, |it| it.columns.len() as i16);
            }
        }
        new
    }

    pub fn keeps_dropped_partitions(&self, settings: &Settings, root: TableId) -> bool {
        let mut entries = self.entries(root).filter_map(|entry| settings.tables.get(entry));
        entries.any(|entry| entry.keep_dropped_partitions)
    }

    /// Forgets the entries that the settings no longer have.
    pub fn prune(&mut self, settings: &Settings) {
        for (_, table) in &mut self.0 {
            table.bindings.retain(|binding| settings.tables.contains_key(&binding.entry));
        }
        retain(&mut self.0, |_, table| !table.bindings.is_empty());
    }

    /// The `schema.table` of each entry that applies to the table.
    pub fn entries(&self, id: TableId) -> impl Iterator<Item = &str> {
        self.0
            .get(&id)
            .into_iter()
            .flat_map(|it| &it.bindings)
            .map(|binding| binding.entry.as_str())
    }

    /// Whether one of the tables has taken over an entry from the other.
    pub fn share_entry(&self, one: TableId, other: TableId) -> bool {
        self.entries(one).any(|entry| self.entries(other).any(|it| it == entry))
    }

    /// All that applies to the table, under its columns' present names.
    pub fn resolve(&self, settings: &Settings, table: &Table) -> TableSettings {
        let mut resolved = TableSettings::default();
        let Some(bound) = self.0.get(&table.id) else { return resolved };
        let name_of = |attnum: &i16| Some(live_column(&table.relation, *attnum)?.name.clone());
        resolved.columns =
            bound.listed_columns(settings).map(|it| it.iter().filter_map(name_of).collect());
        // The latest match goes last, and so wins.
        for (binding, entry) in bound.entries(settings).rev() {
            let present = |name: &String| name_of(binding.attnums.get(name)?);
            if binding.scope >= Scope::AllButName {
                let types = entry.types.iter();
                resolved
                    .types
                    .extend(types.filter_map(|(name, it)| Some((present(name)?, it.clone()))));
                if !entry.order_by.is_empty() {
                    resolved.order_by = entry.order_by.iter().filter_map(present).collect();
                }
            }
            if binding.scope == Scope::All && entry.name.is_some() {
                resolved.name.clone_from(&entry.name);
            }
        }
        resolved
    }

    /// A name in the table's own entry that has never been a column's, and so may be mistyped.
    pub fn unknown_column<'a>(&'a self, settings: &'a Settings, id: TableId) -> Option<&'a String> {
        let mut own = self.0.get(&id)?.entries(settings).filter(|(it, _)| it.scope == Scope::All);
        own.find_map(|(it, entry)| {
            entry.column_names().find(|name| !it.attnums.contains_key(*name))
        })
    }
}

impl BoundTable {
    fn entries<'a>(
        &'a self,
        settings: &'a Settings,
    ) -> impl DoubleEndedIterator<Item = (&'a Binding, &'a TableSettings)> {
        self.bindings.iter().filter_map(|it| Some((it, settings.tables.get(&it.entry)?)))
    }

    fn attach(&mut self, entry: &str, scope: Scope) -> &mut Binding {
        let place = self.bindings.iter().position(|it| it.entry == entry).unwrap_or_else(|| {
            self.bindings.push(Binding { entry: entry.into(), scope, attnums: BTreeMap::new() });
            self.bindings.len() - 1
        });
        let binding = &mut self.bindings[place];
        binding.scope = binding.scope.max(scope);
        binding
    }

    /// The columns that every `columns` has, if there is any. A child's own list replaces its parents'.
    fn listed_columns(&self, settings: &Settings) -> Option<BTreeSet<i16>> {
        let common = |is_inherited: bool| {
            self.entries(settings)
                .filter(|(binding, _)| (binding.scope == Scope::Columns) == is_inherited)
                .filter_map(|(binding, entry)| {
                    let names = entry.columns.as_ref()?.iter();
                    Some(BTreeSet::from_iter(
                        names.filter_map(|it| binding.attnums.get(it)).copied(),
                    ))
                })
                .reduce(|all, next| &all & &next)
        };
        common(false).or_else(|| Some(&common(true)? | &self.parents_key))
    }
}

impl Binding {
    /// Finds a column for each name in the entry that has none, or only a dropped one.
    /// `present_name` says what that column is called now.
    fn bind_columns(
        &mut self,
        settings: &Settings,
        relation: &Relation,
        present_name: impl Fn(&str) -> Option<String>,
    ) {
        let Some(entry) = settings.tables.get(&self.entry) else { return };
        self.attnums.retain(|name, _| entry.column_names().any(|it| it == name));
        for name in entry.column_names() {
            let is_bound =
                self.attnums.get(name).is_some_and(|&it| live_column(relation, it).is_some());
            if !is_bound
                && let Some(attnum) = present_name(name).and_then(|it| attnum_of(relation, &it))
            {
                self.attnums.insert(name.clone(), attnum);
            }
        }
    }
}

/// The column, if it has stored values.
fn live_column(relation: &Relation, attnum: i16) -> Option<&Column> {
    relation.columns.get(attnum as usize - 1).filter(|it| !it.is_dropped() && !it.is_virtual)
}

fn attnum_of(relation: &Relation, name: &str) -> Option<i16> {
    let mut attnums = 1..=relation.columns.len() as i16;
    attnums.find(|&attnum| live_column(relation, attnum).is_some_and(|it| it.name == name))
}
