//! Ties rules to tables by OID, and to their columns by number.
//!
//! A rule is matched by name. From then on it stays, so no rename or detach uncovers a column.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use super::list::{Rule, Treatment};
use crate::catalog::{Catalog, Hierarchy, ObjectId};
use crate::decode::{HashKey, KeyDigest, Table, TableId, Withheld};
use crate::delta::delta_by_field;
use crate::error::{Error, Result};
use crate::selection::{Counterparts, live_columns};
use crate::wal::Oid;

pub const KEY_VARIABLE: &str = "WALPUMP_HASH_KEY";

/// For each rule whose pattern has matched a table, by its index: the columns that have had its name.
type BoundTable = BTreeMap<usize, BTreeSet<i16>>;

/// The rules, and all that they have matched. A clone is cheap.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bindings {
    rules: Arc<Vec<Rule>>,
    tables: OrdMap<TableId, BoundTable>,
    /// The rules that have matched a column, even if that has been dropped since.
    matched: Arc<BTreeSet<usize>>,
    /// Both are there only if some rule hashes.
    key_digest: Option<KeyDigest>,
    #[serde(skip)]
    key: Option<HashKey>,
}

delta_by_field!(Bindings {
    1: rules whole,
    2: tables in_part,
    3: matched whole,
    4: key_digest whole,
} never_stored: key);

fn key_from_environment() -> Result<HashKey> {
    let secret = std::env::var_os(KEY_VARIABLE).filter(|it| !it.as_bytes().trim_ascii().is_empty());
    secret.map(|secret| HashKey::new(secret.as_bytes())).ok_or_else(|| {
        Error::usage(format!(
            "hash_columns needs a key, and {KEY_VARIABLE} is not set or is empty. Set it to a \
             secret that stays the same from run to run. `openssl rand -hex 32` makes one"
        ))
    })
}

impl Bindings {
    /// Nothing is matched yet. The key comes from the environment.
    pub fn new(rules: Vec<Rule>) -> Result<Self> {
        let hashes = rules.iter().any(|rule| rule.treatment == Treatment::Hash);
        Ok(Self::with_key(rules, hashes.then(key_from_environment).transpose()?))
    }

    pub(super) fn with_key(rules: Vec<Rule>, key: Option<HashKey>) -> Self {
        let key_digest = key.as_ref().map(HashKey::digest);
        Self { rules: Arc::new(rules), key_digest, key, ..Self::default() }
    }

    /// Gives stored bindings their key back, from the environment.
    pub fn unlocked(mut self) -> Result<Self> {
        self.key = self.key_digest.map(|_| key_from_environment()).transpose()?;
        if self.key.as_ref().map(HashKey::digest) != self.key_digest {
            return Err(Error::usage(format!(
                "{KEY_VARIABLE} is not the key that the last run hashed with. Set it to that one"
            )));
        }
        Ok(self)
    }

    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    /// Takes over what `other` has matched, as far as these rules have its patterns and names.
    pub fn adopt(&mut self, other: &Self) {
        for (index, rule) in self.rules.iter().enumerate() {
            if other.matched.iter().any(|&it| other.rules[it].has_target_of(rule)) {
                Arc::make_mut(&mut self.matched).insert(index);
            }
            for (&id, table) in other.tables.iter() {
                for (&old, attnums) in table {
                    let old = &other.rules[old];
                    if old.pattern == rule.pattern {
                        let table = self.tables.entry(id).or_default();
                        let kept = attnums.iter().filter(|_| old.has_target_of(rule));
                        table.entry(index).or_default().extend(kept);
                    }
                }
            }
        }
    }

    /// The same matches on a resynced source. A rule gets every column that may be one that it had.
    pub fn resynced(&self, pairs: &Counterparts) -> Self {
        let mut new = Self { tables: OrdMap::new(), ..self.clone() };
        let bound = self.tables.iter().flat_map(|(&id, it)| it.iter().map(move |it| (id, it)));
        for (id, (&index, attnums)) in bound {
            for table in pairs.candidates(id) {
                let columns =
                    attnums.iter().flat_map(|&it| pairs.column_candidates(id, it, table.it));
                for column in columns {
                    new.tables
                        .entry(table.it)
                        .or_default()
                        .entry(index)
                        .or_default()
                        .insert(column.it);
                    if table.is_guess || column.is_guess {
                        let relation = pairs.new_relation(table.it).expect("it has the column");
                        tracing::warn!(
                            "column {} of {} may be what {} has matched under another name, so the \
                             rule applies to it. If it is not, give the rule the present names, and \
                             spell its pattern in another way",
                            relation.columns[column.it as usize - 1].name,
                            pairs.new_name(table.it),
                            self.rules[index]
                        );
                    }
                }
                if !table.is_guess {
                    new.tables.entry(table.it).or_default().entry(index).or_default();
                }
            }
        }
        new
    }

    /// Takes note of the names that all of a database's relations have now.
    pub fn update_all(&mut self, catalog: &Catalog) {
        self.update(catalog, catalog.relations().map(|(oid, _)| oid));
    }

    /// Takes note of relations that are new, changed or gone. It must come before their plans are
    /// built.
    pub fn update(&mut self, catalog: &Catalog, oids: impl IntoIterator<Item = Oid>) {
        if self.is_empty() {
            return;
        }
        let mut visited = BTreeSet::new();
        for oid in oids {
            let id = TableId { database: catalog.database.oid, oid };
            if catalog.relation(oid).is_some() {
                self.bind(catalog, id, &mut visited);
            } else if self.tables.contains_key(&id) {
                self.tables.remove(&id);
            }
        }
    }

    fn bind(&mut self, catalog: &Catalog, id: TableId, visited: &mut BTreeSet<Oid>) {
        let Some(relation) = catalog.relation(id.oid).filter(|_| visited.insert(id.oid)) else {
            return;
        };
        let mut table = self.tables.get(&id).cloned().unwrap_or_default();
        for &oid in relation.parents() {
            self.bind(catalog, TableId { oid, ..id }, visited);
            let Some(parent) = catalog.relation(oid) else { continue };
            for (&index, attnums) in self.tables.get(&TableId { oid, ..id }).into_iter().flatten() {
                // A child numbers its columns in its own way, but has its parent's names.
                let bound = live_columns(parent).filter(|(_, attnum)| attnums.contains(attnum));
                let names: Vec<_> = bound.map(|(column, _)| &column.name).collect();
                let own =
                    live_columns(relation).filter(|(column, _)| names.contains(&&column.name));
                table.entry(index).or_default().extend(own.map(|(_, attnum)| attnum));
            }
        }
        let (schema, name) = catalog.name(id.oid).unwrap_or_default();
        for (index, rule) in self.rules.iter().enumerate() {
            if table.contains_key(&index) || rule.pattern.matches(schema, name) {
                let named = live_columns(relation).filter(|(column, _)| rule.names(&column.name));
                let attnums = table.entry(index).or_default();
                attnums.extend(named.map(|(_, attnum)| attnum));
                if !attnums.is_empty() && !self.matched.contains(&index) {
                    Arc::make_mut(&mut self.matched).insert(index);
                }
            }
        }
        if !table.is_empty() && self.tables.get(&id) != Some(&table) {
            self.tables.insert(id, table);
        }
    }

    /// The rule that decides what becomes of a column.
    pub(super) fn rule_for(&self, id: TableId, attnum: i16) -> Option<&Rule> {
        let bound = self.tables.get(&id)?.iter().filter(|(_, attnums)| attnums.contains(&attnum));
        bound.map(|(&index, _)| &self.rules[index]).max_by_key(|rule| rule.treatment)
    }

    /// The table's decode plan, under the rules. Stored bindings must be [`Self::unlocked`] first.
    pub fn table(&self, catalog: &Catalog, oid: Oid) -> Result<Table> {
        Table::build_withholding(catalog, oid, &|oid, attnum| {
            let rule = self.rule_for(TableId { database: catalog.database.oid, oid }, attnum)?;
            Some(match rule.treatment {
                Treatment::Exclude => Withheld::Excluded,
                Treatment::Hash => Withheld::Hashed(self.key.clone().expect("it is unlocked")),
            })
        })
    }

    /// The relations whose rows come out otherwise than they did under `before`.
    pub fn changed_since(&self, before: &Self, catalog: &Catalog) -> BTreeSet<Oid> {
        if self.is_empty() && before.is_empty() {
            return BTreeSet::new();
        }
        let output = |bindings: &Self, id, attnum| {
            let treatment = bindings.rule_for(id, attnum)?.treatment;
            Some((treatment, bindings.key_digest.filter(|_| treatment == Treatment::Hash)))
        };
        let changed = catalog.relations().filter(|&(oid, relation)| {
            let id = TableId { database: catalog.database.oid, oid };
            live_columns(relation).any(|(column, attnum)| {
                !column.is_virtual && output(self, id, attnum) != output(before, id, attnum)
            })
        });
        let mut oids: BTreeSet<_> = changed.map(|(oid, _)| oid).collect();
        // Other tables may have columns of their row types.
        let row_types = oids.iter().filter_map(|&oid| catalog.relation(oid));
        let row_types: Vec<_> = row_types.map(|it| ObjectId::Type(it.row_type)).collect();
        oids.extend(catalog.dependents(&row_types).into_iter().filter_map(ObjectId::relation));
        oids
    }

    /// The rules that have never matched a column, each with the tables that its pattern has.
    pub(super) fn unmatched(&self) -> impl Iterator<Item = (&Rule, Vec<TableId>)> {
        let unmatched = (0..self.rules.len()).filter(|index| !self.matched.contains(index));
        unmatched.map(|index| {
            let tables = self.tables.iter().filter(|(_, table)| table.contains_key(&index));
            (&self.rules[index], tables.map(|(&id, _)| id).collect())
        })
    }
}
