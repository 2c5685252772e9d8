//! The catalogs at the resolver's position, asked by table.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::catalog::{
    Blindness, Catalog, Catalogs, Change, Hierarchy, Object, ObjectId, Relation, RelationKind,
};
use crate::decode::{Table, TableId};
use crate::wal::{Lsn, Oid};

/// Whether WAL has the relation's rows, under its own name.
pub fn is_visible(relation: &Relation) -> bool {
    relation.file.is_some()
        && !relation.rewrite_of.is_some()
        && relation.kind != RelationKind::RowType
}

#[derive(Default)]
pub struct Descriptors {
    pub catalogs: Catalogs,
}

impl Descriptors {
    pub fn catalog(&self, database: Oid) -> &Catalog {
        &self.catalogs.databases[&database].catalog
    }

    pub(super) fn catalog_mut(&mut self, database: Oid) -> &mut Catalog {
        &mut self.catalogs.databases.get_mut(&database).expect("it is attached").catalog
    }

    /// Commits that end after this are emitted. `None` until the database has started.
    pub fn start_of(&self, database: Oid) -> Option<Lsn> {
        self.catalogs.databases.get(&database)?.start
    }

    /// Set while a commit has gone uncaptured, so that descriptors may be out of date.
    pub fn blindness(&self, database: Oid) -> Option<&Blindness> {
        self.catalogs.databases.get(&database)?.blindness.as_ref()
    }

    pub fn blind_databases(&self) -> Vec<Oid> {
        self.catalogs.databases.keys().copied().filter(|&it| self.blindness(it).is_some()).collect()
    }

    pub fn relation(&self, id: TableId) -> Option<&Arc<Relation>> {
        self.catalogs.databases.get(&id.database)?.catalog.relation(id.oid)
    }

    pub fn is_visible(&self, id: TableId) -> bool {
        self.relation(id).is_some_and(|it| is_visible(it))
    }

    /// A load that came before its database's start would miss the commits between the two.
    pub fn can_load(&self, id: TableId) -> bool {
        self.start_of(id.database).is_some() && self.is_visible(id)
    }

    /// `schema.table`, or the OID of a table that does not exist here.
    pub fn name(&self, id: TableId) -> String {
        let name = self.relation(id).and_then(|_| self.catalog(id.database).name(id.oid));
        name.map_or_else(
            || format!("table {}", id.oid),
            |(schema, name)| format!("{schema}.{name}"),
        )
    }

    pub fn has_root_of(&self, table: &Table) -> bool {
        table.root.as_ref().is_some_and(|root| self.relation(root.id).is_some())
    }

    /// The partitioned tables that `changes` will drop.
    pub(super) fn roots_dropped_by(&self, database: Oid, changes: &[Change]) -> Vec<TableId> {
        let dropped = changes.iter().filter(|(_, new)| new.is_none());
        let ids = dropped.filter_map(|(id, _)| Some(TableId { database, oid: id.relation()? }));
        ids.filter(|&id| self.relation(id).is_some_and(|it| it.kind == RelationKind::Partitioned))
            .collect()
    }

    /// The tables whose descriptors `changes` will touch.
    pub(super) fn affected_by<'a>(
        &self,
        database: Oid,
        changes: impl IntoIterator<Item = &'a Change, IntoIter: Clone>,
    ) -> BTreeSet<Oid> {
        let (catalog, changes) = (self.catalog(database), changes.into_iter());
        let is_shared = |(id, new): &&Change| match (catalog.get(*id), new) {
            (Some(old), Some(new)) if old == new => false,
            (Some(Object::Relation(old)), Some(Object::Relation(new))) => {
                // Inheritance children are selected by their ancestors' names.
                (old.schema, &old.name, &old.inherits) != (new.schema, &new.name, &new.inherits)
                    || old.kind == RelationKind::Partitioned
                    || catalog.type_(old.row_type).is_some()
            }
            (old, new) => old.is_some() && new.is_some(),
        };
        let shared: Vec<_> = changes.clone().filter(is_shared).map(|&(id, _)| id).collect();
        let changed = changes.map(|&(id, _)| id).chain(catalog.dependents(&shared));
        changed.filter_map(ObjectId::relation).collect()
    }
}
