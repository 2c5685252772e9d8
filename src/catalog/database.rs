//! One database's objects at one moment.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::{Change, Charset, Hierarchy, Object, ObjectId, Relation, Type, TypeForm};
use crate::stored::since;
use crate::wal::{Locator, Major, Oid};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Database {
    pub oid: Oid,
    pub name: String,
    pub major: Major,
    pub tablespace: Oid,
    pub charset: Arc<Charset>,
    #[serde(deserialize_with = "since::<2, _, _>")]
    pub money_decimals: MoneyDecimals,
    /// False until its descriptors, which an older release captured, have been read afresh.
    #[serde(deserialize_with = "since::<2, _, _>")]
    pub has_current_descriptors: bool,
}

/// How many digits of a stored `money` value lie after the point, as `lc_monetary` has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MoneyDecimals(pub u8);

impl MoneyDecimals {
    pub const C_LOCALE: Self = Self(2);
}

impl Default for MoneyDecimals {
    fn default() -> Self {
        Self::C_LOCALE
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileRole {
    Rows(Oid),
    Toast(Oid),
}

#[derive(Clone, Debug)]
pub struct Catalog {
    pub database: Database,
    objects: HashMap<ObjectId, Object>,
    files: HashMap<Locator, FileRole>,
    /// The table of each file that another access method than heap fills.
    non_heap_files: HashMap<Locator, Oid>,
    /// The table of each key's index.
    keyed: HashMap<Oid, Oid>,
    /// Each object, and one that refers to it. It is made when first asked for, as most catalogs never are.
    referrers: OnceLock<BTreeSet<(ObjectId, ObjectId)>>,
}

fn references(id: ObjectId, object: &Object) -> impl Iterator<Item = (ObjectId, ObjectId)> {
    object.references().into_iter().map(move |target| (target, id))
}

fn files(oid: Oid, relation: &Relation) -> impl Iterator<Item = (Locator, FileRole)> {
    let rows = relation.file.map(|file| (file, FileRole::Rows(oid)));
    rows.into_iter().chain(relation.toast_file.map(|file| (file, FileRole::Toast(oid))))
}

impl Catalog {
    pub fn new(database: Database) -> Self {
        let (objects, files, non_heap_files, keyed, referrers) = Default::default();
        Self { database, objects, files, non_heap_files, keyed, referrers }
    }

    /// Returns what the object was before.
    pub fn apply(&mut self, (id, object): Change) -> Option<Object> {
        let before = match object {
            Some(object) => self.objects.insert(id, object),
            None => self.objects.remove(&id),
        };
        if let Some(referrers) = self.referrers.get_mut() {
            before
                .iter()
                .flat_map(|old| references(id, old))
                .for_each(|it| _ = referrers.remove(&it));
            referrers.extend(self.objects.get(&id).into_iter().flat_map(|new| references(id, new)));
        }
        let ObjectId::Relation(oid) = id else { return before };
        if let Some(Object::Relation(old)) = &before {
            self.keyed.remove(&old.key_index);
            for file in &old.non_heap_files {
                if self.non_heap_files.get(file) == Some(&oid) {
                    self.non_heap_files.remove(file);
                }
            }
            for (file, role) in files(oid, old) {
                // A rewrite swaps files, so another relation may have taken this one already.
                if self.files.get(&file) == Some(&role) {
                    self.files.remove(&file);
                }
            }
        }
        if let Some(Object::Relation(new)) = self.objects.get(&id) {
            self.files.extend(files(oid, new));
            self.non_heap_files.extend(new.non_heap_files.iter().map(|&file| (file, oid)));
            self.keyed.extend(new.key_index.is_some().then_some((new.key_index, oid)));
        }
        before
    }

    pub fn get(&self, id: ObjectId) -> Option<&Object> {
        self.objects.get(&id)
    }

    pub fn objects(&self) -> impl Iterator<Item = (ObjectId, &Object)> {
        self.objects.iter().map(|(&id, object)| (id, object))
    }

    pub fn relations(&self) -> impl Iterator<Item = (Oid, &Arc<Relation>)> {
        self.objects().filter_map(|(id, object)| id.relation().zip(object.relation()))
    }

    pub fn relation(&self, oid: Oid) -> Option<&Arc<Relation>> {
        self.get(ObjectId::Relation(oid))?.relation()
    }

    /// A relation, then each table that it is a partition of. It ends even if they form a circle.
    pub fn lineage(&self, oid: Oid) -> impl Iterator<Item = (Oid, &Arc<Relation>)> {
        let with_oid = |oid| Some((oid, self.relation(oid)?));
        std::iter::successors(with_oid(oid), move |(_, it)| with_oid(it.parent))
            .take(self.objects.len())
    }

    pub fn type_(&self, oid: Oid) -> Option<&Arc<Type>> {
        match self.get(ObjectId::Type(oid))? {
            Object::Type(type_) => Some(type_),
            Object::Relation(_) | Object::Schema(_) => None,
        }
    }

    /// What is under all of a type's domains. Still a domain only if they form a circle.
    pub fn base_type(&self, oid: Oid) -> Oid {
        let base = |&oid: &Oid| match self.type_(oid)?.form {
            TypeForm::Domain { base, .. } => Some(base),
            _ => None,
        };
        std::iter::successors(Some(oid), base).take(self.objects.len() + 1).last().unwrap_or(oid)
    }

    pub fn schema(&self, oid: Oid) -> Option<&str> {
        match self.get(ObjectId::Schema(oid))? {
            Object::Schema(name) => Some(name),
            Object::Relation(_) | Object::Type(_) => None,
        }
    }

    pub fn file(&self, locator: Locator) -> Option<FileRole> {
        self.files.get(&locator).copied()
    }

    pub fn is_non_heap(&self, file: Locator) -> bool {
        self.non_heap_files.contains_key(&file)
    }

    pub fn table_keyed_by(&self, index: Oid) -> Option<Oid> {
        self.keyed.get(&index).copied()
    }

    /// The objects that refer to any of `ids`, directly or not.
    pub fn dependents(&self, ids: &[ObjectId]) -> BTreeSet<ObjectId> {
        let all = || self.objects().flat_map(|(id, object)| references(id, object)).collect();
        let (mut found, mut next) = (BTreeSet::new(), ids.to_vec());
        while let Some(target) = next.pop() {
            let from =
                self.referrers.get_or_init(all).range((target, ObjectId::Relation(Oid::NONE))..);
            let users = from.take_while(|it| it.0 == target).map(|&(_, user)| user);
            next.extend(users.filter(|&user| found.insert(user)));
        }
        found
    }

    /// The object and all that it refers to, directly or not: for a table, its descriptor.
    pub fn reach(&self, id: ObjectId) -> BTreeSet<ObjectId> {
        let (mut reached, mut next) = (BTreeSet::new(), vec![id]);
        while let Some(id) = next.pop() {
            if reached.insert(id) {
                next.extend(self.get(id).map(Object::references).unwrap_or_default());
            }
        }
        reached
    }
}

impl Hierarchy for Catalog {
    fn name(&self, oid: Oid) -> Option<(&str, &str)> {
        self.relation(oid).map(|it| (self.schema(it.schema).unwrap_or_default(), it.name.as_str()))
    }

    fn parents(&self, oid: Oid) -> &[Oid] {
        self.relation(oid).map_or(&[], |it| it.parents())
    }
}
