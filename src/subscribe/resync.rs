//! Carries a subscription's tables over to a resynced source.

use std::collections::{BTreeMap, BTreeSet};

use super::roster::Roster;
use super::table_state::{LoadReason, TableState};
use super::tids::SinkTids;
use crate::catalog::{Catalog, ObjectId, Relation, TypeForm};
use crate::decode::{Table, TableId};
use crate::resolve::is_visible;
use crate::rules::Bindings;
use crate::selection::Counterparts;

impl Roster {
    /// The same choice of tables, by their new ids. Each needs a load, unless the sink `keeps_rows`.
    /// `rules` are by the old ids.
    pub fn resynced(&self, pairs: &Counterparts, rules: &Bindings, keeps_rows: bool) -> Self {
        let mut new = Self::default();
        new.selection = self.selection.clone();
        new.past_matches = self.past_matches.resynced(&self.selection, pairs);
        new.rules = rules.resynced(pairs);
        // A followed table stays so under any name.
        let followed = self.tables.iter().filter_map(|&old| Some((old, pairs.of(old)?.id)));
        followed.clone().for_each(|(_, id)| new.set_state(id, Some(TableState::Streaming)));
        let state = match keeps_rows {
            true => TableState::Streaming,
            false => TableState::NeedsCopy(LoadReason::Resync),
        };
        for (&database, catalog) in &pairs.new {
            for (oid, relation) in catalog.relations() {
                let is_wanted = is_visible(relation) && new.wants(catalog, oid);
                new.set_state(TableId { database, oid }, is_wanted.then(|| state.clone()));
            }
        }
        let foreign = SinkTids::foreign();
        for (old, id) in followed.filter(|_| keeps_rows) {
            new.set_tids(id, if pairs.is_same(old) { self.tids(old) } else { foreign });
            if self.with_skipped_origin.contains(&old) {
                new.note_skipped_origin(id);
            }
        }
        new
    }

    /// Why the sink's rows are not those of the tables that it follows in `new`.
    pub fn differences(&self, new: &Self, pairs: &Counterparts) -> Vec<String> {
        let (mut found, mut newcomers) = (Vec::new(), BTreeSet::from_iter(new.tables.iter()));
        for &id in self.tables.iter() {
            let before = pairs.old.get(&id.database).and_then(|it| Shape::of(it, id));
            let Some(before) = before else {
                found.push(format!("the descriptor log lacks table {}", id.oid));
                continue;
            };
            let new_id = pairs.of(id).map(|it| it.id).filter(|it| newcomers.remove(it));
            let now = new_id.and_then(|it| Shape::of(&pairs.new[&it.database], it));
            let file = |relation: Option<&Relation>| Some(relation?.file?.file);
            let fault = match now {
                None => "is gone from the source",
                Some(now) if now.names != before.names => "has another name or root on the source",
                Some(now) if now != before => "has other columns or another key on the source",
                _ if pairs.is_same(id)
                    && file(pairs.old_relation(id)) != file(pairs.new_relation(id)) =>
                {
                    "has been emptied or rewritten on the source"
                }
                _ => continue,
            };
            found.push(format!("{} {fault}", before.names[0]));
        }
        found.extend(newcomers.into_iter().map(|&id| format!("{} is new", pairs.new_name(id))));
        found
    }
}

/// What a table's rows mean to a sink, without any OID or column number.
#[derive(PartialEq)]
struct Shape {
    /// Its own, and its root's.
    names: Vec<String>,
    /// By name: type, modifier and whether it may be null.
    columns: BTreeMap<String, (String, i32, bool)>,
    key: Vec<String>,
    has_usable_key: bool,
    labels: BTreeSet<String>,
}

impl Shape {
    fn of(catalog: &Catalog, id: TableId) -> Option<Self> {
        let table = Table::build(catalog, id.oid).ok()?;
        let columns = (table.columns.iter())
            .map(|it| (it.name.clone(), (it.type_name.clone(), it.modifier, it.nullable)));
        let labels = catalog.reach(ObjectId::Relation(id.oid)).into_iter().filter_map(|id| {
            let ObjectId::Type(oid) = id else { return None };
            let TypeForm::Enum(labels) = &catalog.type_(oid)?.form else { return None };
            Some(labels.iter().map(|(_, label)| label.clone()))
        });
        Some(Self {
            names: [&table]
                .into_iter()
                .chain(table.root.as_deref())
                .map(Table::to_string)
                .collect(),
            columns: columns.collect(),
            key: table.key.iter().map(|&place| table.columns[place].name.clone()).collect(),
            has_usable_key: table.has_usable_key(),
            labels: labels.flatten().collect(),
        })
    }
}
