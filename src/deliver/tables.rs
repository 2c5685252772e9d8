//! The catalogs as of the last delivered commit, which tables are followed, and their decode plans.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::Selection;
use super::past_matches::PastMatches;
use crate::catalog::{
    Catalog, Catalogs, Change, FileRole, Hierarchy, Object, ObjectId, Relation, RelationKind,
};
use crate::decode::{Table, TableId};
use crate::error::Result;
use crate::source::reading::Snapshot;
use crate::stored::since;
use crate::telemetry::RowSkip;
use crate::wal::{Locator, Lsn, Oid, Xid};

/// The tables that are followed. A table stays in it through renames.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roster {
    /// What the tables were chosen by.
    pub selection: Selection,
    pub tables: Arc<BTreeSet<TableId>>,
    /// Those that wait for a load.
    pub owed: Arc<BTreeMap<TableId, Owed>>,
    /// The commits since which tables print differently, while any load is owed.
    pub(super) causes: Vec<(Xid, Lsn)>,
    /// Where each table's last load was read, which tells it from any other.
    pub loaded_at: Arc<BTreeMap<TableId, Lsn>>,
    /// Those whose load has the changes of commits that the stream has yet to pass.
    seams: Arc<BTreeMap<TableId, Arc<Snapshot>>>,
    #[serde(deserialize_with = "since::<2, _, _>")]
    past_matches: PastMatches,
}

impl Roster {
    /// Whether an `--exclude-table` has stayed with the table since it matched.
    pub fn was_excluded(&self, id: TableId) -> bool {
        self.past_matches.excludes(id)
    }

    /// Whether the table belongs in the roster, if WAL has its rows.
    pub fn wants(&self, catalog: &Catalog, oid: Oid) -> bool {
        let (database, ancestry) = (catalog.database.oid, catalog.ancestry(oid));
        let mut ids = ancestry.iter().map(|&oid| TableId { database, oid });
        let was_selected =
            |id| self.tables.contains(&id) || self.past_matches.selects_children_of(id);
        !ids.clone().any(|id| self.was_excluded(id))
            && !self.selection.excludes(&catalog.names(oid))
            && (ids.any(was_selected) || self.selection.selects(catalog, oid))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Owed {
    /// The sink has the rows, but they would print differently now. Changes go on meanwhile.
    Fresher,
    /// The sink lacks rows. Changes are left out, as the load will have them.
    Rows,
}

/// What becomes of the rows in a file.
#[derive(Clone)]
pub(super) enum Target {
    Rows(Arc<Table>),
    /// They are this table's rewritten rows.
    Rewrite(Arc<Table>),
    /// The rows of the file's table are wanted, and so are these parts of them.
    Toast,
    Skip(RowSkip),
    Unknown,
}

pub(super) struct Tables {
    pub catalogs: Catalogs,
    pub roster: Roster,
    /// The databases whose tables are loaded when they are first followed.
    pub loads_at_first: Vec<Oid>,
    built: HashMap<TableId, Arc<Table>>,
    targets: HashMap<Locator, Target>,
    /// The transaction that is being emitted, and its commit.
    current: (Xid, Lsn),
}

/// Whether WAL has the relation's rows, under its own name.
pub fn is_visible(relation: &Relation) -> bool {
    relation.file.is_some()
        && !relation.rewrite_of.is_some()
        && relation.kind != RelationKind::RowType
}

impl Tables {
    pub fn new(catalogs: Catalogs, roster: Roster, loads_at_first: Vec<Oid>) -> Self {
        let (built, targets, current) = Default::default();
        Self { catalogs, roster, loads_at_first, built, targets, current }
    }

    pub fn catalog(&self, database: Oid) -> &Catalog {
        &self.catalogs.databases[&database].catalog
    }

    pub fn catalog_mut(&mut self, database: Oid) -> &mut Catalog {
        &mut self.catalogs.databases.get_mut(&database).expect("it is attached").catalog
    }

    /// Whether a commit went uncaptured, so that descriptors may be out of date.
    pub fn is_blind(&self, database: Oid) -> bool {
        self.catalogs.databases[&database].blindness.is_some()
    }

    pub fn relation(&self, id: TableId) -> Option<&Arc<Relation>> {
        self.catalogs.databases.get(&id.database)?.catalog.relation(id.oid)
    }

    pub fn table(&mut self, id: TableId) -> Result<Arc<Table>> {
        if let Some(table) = self.built.get(&id) {
            return Ok(Arc::clone(table));
        }
        let table = Arc::new(Table::build(self.catalog(id.database), id.oid)?);
        self.built.insert(id, Arc::clone(&table));
        Ok(table)
    }

    pub fn has_root_of(&self, table: &Table) -> bool {
        table.root.as_ref().is_some_and(|root| self.relation(root.id).is_some())
    }

    /// The selected partitioned tables that `changes` will drop.
    pub fn roots_dropped_by(&self, database: Oid, changes: &[Change]) -> Vec<TableId> {
        let dropped = changes.iter().filter(|(_, new)| new.is_none());
        let ids = dropped.filter_map(|(id, _)| Some(TableId { database, oid: id.relation()? }));
        let is_root = |id| self.relation(id).is_some_and(|it| it.kind == RelationKind::Partitioned);
        ids.filter(|&id| is_root(id) && self.is_wanted(id)).collect()
    }

    pub fn follows(&self, id: TableId) -> bool {
        self.roster.tables.contains(&id)
    }

    pub fn set_followed(&mut self, id: TableId, followed: bool) {
        let tables = Arc::make_mut(&mut self.roster.tables);
        if followed {
            tables.insert(id);
        } else {
            tables.remove(&id);
            Arc::make_mut(&mut self.roster.loaded_at).remove(&id);
            self.loaded(id, None);
        }
        self.targets.clear();
    }

    pub fn is_in_sink(&self, id: TableId) -> bool {
        self.follows(id) && self.roster.owed.get(&id) != Some(&Owed::Rows)
    }

    /// Whether the current transaction's changes to the table go to the sink.
    pub fn emits(&self, id: TableId) -> bool {
        let (xid, commit) = self.current;
        self.is_in_sink(id)
            && self.roster.seams.get(&id).is_none_or(|snapshot| !snapshot.sees(xid, commit))
    }

    pub fn why_skipped(&self, id: TableId) -> RowSkip {
        match self.roster.owed.get(&id) {
            _ if !self.follows(id) => RowSkip::UnselectedTable,
            Some(Owed::Rows) => RowSkip::AwaitingLoad,
            Some(Owed::Fresher) | None => RowSkip::AlreadyLoaded,
        }
    }

    #[inline]
    pub fn begin_transaction(&mut self, xid: Xid, commit: Lsn) {
        self.current = (xid, commit);
        if !self.roster.seams.is_empty() {
            self.targets.clear();
        }
    }

    pub fn enrol(&mut self, id: TableId, has_rows: bool) {
        match has_rows && self.loads_at_first.contains(&id.database) {
            true => self.owe(id, Owed::Rows),
            false => self.set_followed(id, true),
        }
    }

    /// The table need not exist yet: it may be one that a stuck transaction creates.
    pub fn owe(&mut self, id: TableId, owed: Owed) {
        let entry = Arc::make_mut(&mut self.roster.owed).entry(id).or_insert(owed);
        *entry = owed.max(*entry);
        self.set_followed(id, true);
    }

    /// The current transaction changes how the table's rows print.
    pub fn owe_fresher(&mut self, id: TableId) {
        self.owe(id, Owed::Fresher);
        if self.roster.causes.last() != Some(&self.current) {
            self.roster.causes.push(self.current);
        }
    }

    pub fn loaded(&mut self, id: TableId, seam: Option<Arc<Snapshot>>) {
        Arc::make_mut(&mut self.roster.owed).remove(&id);
        if !self.owes_rows() {
            self.roster.causes.clear();
        }
        if let Some(snapshot) = &seam {
            Arc::make_mut(&mut self.roster.loaded_at).insert(id, snapshot.end);
        }
        let seams = Arc::make_mut(&mut self.roster.seams);
        _ = match seam {
            Some(snapshot) => seams.insert(id, snapshot),
            None => seams.remove(&id),
        };
        self.targets.clear();
    }

    pub fn can_load(&self, id: TableId) -> bool {
        self.roster.owed.contains_key(&id) && self.relation(id).is_some_and(|it| is_visible(it))
    }

    #[inline]
    pub fn owes_rows(&self) -> bool {
        self.roster.owed.keys().any(|&id| self.can_load(id))
    }

    pub fn forget_seams_before(&mut self, lsn: Lsn) {
        if self.roster.seams.values().any(|snapshot| snapshot.end <= lsn) {
            Arc::make_mut(&mut self.roster.seams).retain(|_, snapshot| snapshot.end > lsn);
            self.targets.clear();
        }
    }

    pub fn is_wanted(&self, id: TableId) -> bool {
        self.roster.wants(self.catalog(id.database), id.oid)
    }

    /// Says why, of each of these tables that is left out although its name is selected.
    pub fn left_out(&self, database: Oid, oids: &BTreeSet<Oid>) -> BTreeSet<String> {
        let catalog = self.catalog(database);
        let explain = |&oid: &Oid| {
            let id = TableId { database, oid };
            let relation = catalog.relation(oid).filter(|it| !it.rewrite_of.is_some())?;
            let why = if !relation.non_heap_files.is_empty() && self.is_wanted(id) {
                "only the heap access method can be decoded"
            } else if self.roster.was_excluded(id) && self.roster.selection.selects(catalog, oid) {
                "an --exclude-table that matched it earlier stays with it"
            } else {
                return None;
            };
            let (schema, name) = catalog.name(oid)?;
            Some(format!("{schema}.{name} is not followed, as {why}"))
        };
        oids.iter().filter_map(explain).collect()
    }

    /// Unfollows what a start with these options leaves out. With other `--table` patterns than
    /// before, tables are chosen afresh by name.
    pub fn select(&mut self, selection: Selection, databases: &[Oid]) {
        let is_new = self.roster.selection.include != selection.include;
        self.roster.past_matches.reselect(&self.roster.selection, &selection);
        self.roster.selection = selection;
        for &id in &*Arc::clone(&self.roster.tables) {
            let is_selected = match self.catalogs.databases.get(&id.database) {
                Some(it) if is_new && !self.roster.selection.selects(&it.catalog, id.oid) => false,
                Some(_) => self.is_wanted(id),
                None => !is_new,
            };
            if !is_selected || !databases.contains(&id.database) {
                self.set_followed(id, false);
            }
        }
    }

    /// Takes note of the names that these relations have now, or that they are gone.
    pub fn note_matches(&mut self, database: Oid, oids: &BTreeSet<Oid>) {
        let (roster, catalog) = (&mut self.roster, &self.catalogs.databases[&database].catalog);
        oids.iter().for_each(|&oid| roster.past_matches.update(&roster.selection, catalog, oid));
    }

    /// The tables whose descriptors `changes` will touch.
    pub fn affected_by(&self, database: Oid, changes: &[Change]) -> BTreeSet<Oid> {
        let catalog = self.catalog(database);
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
        let shared: Vec<_> = changes.iter().filter(is_shared).map(|&(id, _)| id).collect();
        let changed = changes.iter().map(|&(id, _)| id).chain(catalog.dependents(&shared));
        changed.filter_map(ObjectId::relation).collect()
    }

    pub fn apply(&mut self, database: Oid, changes: Vec<Change>, affected: &BTreeSet<Oid>) {
        self.catalogs.commit(database, changes);
        self.note_matches(database, affected);
        affected.iter().for_each(|&oid| _ = self.built.remove(&TableId { database, oid }));
        self.targets.clear();
    }

    pub fn forget_plans(&mut self) {
        self.built.clear();
        self.targets.clear();
    }

    #[inline]
    pub fn cached_target(&self, file: Locator) -> Option<&Target> {
        self.targets.get(&file)
    }

    #[cold]
    pub fn resolve(&mut self, file: Locator) -> Result<()> {
        let database = file.database;
        let followed = self.catalogs.databases.get(&database);
        let target = match followed.and_then(|it| it.catalog.file(file)) {
            None if followed.is_some_and(|it| it.catalog.is_non_heap(file)) => {
                Target::Skip(RowSkip::UnselectedTable)
            }
            None => Target::Unknown,
            Some(role @ (FileRole::Rows(oid) | FileRole::Toast(oid))) => {
                let rewritten = self.catalog(database).relation(oid).map(|it| it.rewrite_of);
                let rewritten = rewritten.filter(|oid| oid.is_some());
                let id = TableId { database, oid: rewritten.unwrap_or(oid) };
                // SET LOGGED or SET ACCESS METHOD fills a table that is not in the stream yet.
                let joins =
                    self.relation(id).is_some_and(|it| it.file.is_none()) && self.is_wanted(id);
                match role {
                    _ if !(self.emits(id) || joins && !self.follows(id)) => {
                        Target::Skip(self.why_skipped(id))
                    }
                    FileRole::Toast(_) => Target::Toast,
                    FileRole::Rows(_) if rewritten.is_some() => Target::Rewrite(self.table(id)?),
                    FileRole::Rows(_) => Target::Rows(self.table(id)?),
                }
            }
        };
        self.targets.insert(file, target);
        Ok(())
    }
}
