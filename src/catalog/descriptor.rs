//! One table's descriptor by itself, and how it differs from another in words.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::{Column, Object, ObjectId, Relation, ReplicaIdentity, TypeForm};
use crate::wal::Oid;

pub(super) struct Descriptor {
    table: Arc<Relation>,
    /// All that the table refers to, directly or not.
    reached: BTreeMap<ObjectId, Object>,
}

fn changed<T: PartialEq + fmt::Display>(what: &str, old: T, new: T) -> Option<String> {
    (old != new).then(|| format!("{what} from {old} to {new}"))
}

impl Descriptor {
    pub fn gather<'a>(oid: Oid, get: impl Fn(ObjectId) -> Option<&'a Object>) -> Option<Self> {
        let object = get(ObjectId::Relation(oid))?;
        let (mut reached, mut next) = (BTreeMap::new(), object.references());
        while let Some(id) = next.pop() {
            if let Some(object) = get(id)
                && reached.insert(id, object.clone()).is_none()
            {
                next.extend(object.references());
            }
        }
        Some(Self { table: object.relation()?.clone(), reached })
    }

    /// Empty if they are the same for a reader of rows.
    pub fn changes(before: Option<&Self>, now: Option<&Self>) -> Vec<String> {
        match (before, now) {
            (None, None) => Vec::new(),
            (None, Some(new)) => vec![format!("created as {new}")],
            (Some(_), None) => vec!["dropped".into()],
            (Some(old), Some(new)) => {
                let mut changes = old.table_changes(new);
                changes.extend(column_changes((old, &old.table), (new, &new.table)));
                for (id, object) in &new.reached {
                    if let Some(earlier) = old.reached.get(id).filter(|&it| it != object) {
                        changes.extend(object_changes((old, earlier), (new, object)));
                    }
                }
                changes
            }
        }
    }

    fn table_changes(&self, now: &Self) -> Vec<String> {
        let (old, new) = (&self.table, &now.table);
        let file = match (old.file, new.file) {
            (Some(_), None) if new.non_heap_files.is_empty() => Some("made unlogged".into()),
            (Some(_), None) => Some("given an access method other than heap".into()),
            (None, Some(file)) if !old.non_heap_files.is_empty() => {
                Some(format!("given the heap access method, in file {file}"))
            }
            (None, Some(file)) => Some(format!("made logged, in file {file}")),
            (old, file) => file.filter(|_| old != file).map(|file| format!("new file {file}")),
        };
        let toast = new.toast_file.filter(|_| file.is_none() && old.toast_file != new.toast_file);
        let parent = (old.parent != new.parent).then(|| match new.parent.is_some() {
            true => format!("attached to {}", now.name(ObjectId::Relation(new.parent))),
            false => format!("detached from {}", self.name(ObjectId::Relation(old.parent))),
        });
        let schema = || now.name(ObjectId::Schema(new.schema));
        let changes = [
            changed("renamed", &old.name, &new.name),
            (old.schema != new.schema).then(|| format!("moved to schema {}", schema())),
            file,
            toast.map(|file| format!("new TOAST file {file}")),
            parent,
            (old.inherits != new.inherits)
                .then(|| format!("parents from {} to {}", self.inherits(), now.inherits())),
            (old.key != new.key).then(|| format!("key from {} to {}", self.key(), now.key())),
            changed("replica identity", identity(old), identity(new)),
        ];
        changes.into_iter().flatten().collect()
    }

    fn name(&self, id: ObjectId) -> String {
        match self.reached.get(&id) {
            Some(Object::Type(it)) if let TypeForm::Array { element } = it.form => {
                self.own_name(ObjectId::Type(element)) + "[]"
            }
            _ => self.own_name(id),
        }
    }

    fn own_name(&self, id: ObjectId) -> String {
        match self.reached.get(&id) {
            Some(Object::Schema(name)) => name.clone(),
            Some(Object::Relation(it)) => self.qualified(it.schema, &it.name),
            Some(Object::Type(it)) => self.qualified(it.schema, &it.name),
            None => "?".into(),
        }
    }

    fn qualified(&self, schema: Oid, name: &str) -> String {
        match self.reached.get(&ObjectId::Schema(schema)) {
            Some(Object::Schema(schema)) => format!("{schema}.{name}"),
            _ => format!("?.{name}"),
        }
    }

    fn type_of(&self, column: &Column) -> String {
        let builtin = column.builtin_type_name.clone();
        builtin.unwrap_or_else(|| self.name(ObjectId::Type(column.type_oid)))
    }

    fn key(&self) -> String {
        let numbered = || self.table.columns.iter().zip(1..=i16::MAX);
        let name = |key: &i16| Some(numbered().find(|(_, number)| number == key)?.0.name.as_str());
        list(self.table.key.iter().filter_map(name).map(String::from))
    }

    fn inherits(&self) -> String {
        list(self.table.inherits.iter().map(|&oid| self.name(ObjectId::Relation(oid))))
    }
}

fn list(names: impl Iterator<Item = String>) -> String {
    let names = Vec::from_iter(names);
    if names.is_empty() { "none".into() } else { format!("({})", names.join(", ")) }
}

impl fmt::Display for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let live = self.table.columns.iter().filter(|column| !column.is_dropped());
        let columns: Vec<_> = live.map(|it| format!("{} {}", it.name, self.type_of(it))).collect();
        let name = self.qualified(self.table.schema, &self.table.name);
        write!(f, "{name} ({}), key {}", columns.join(", "), self.key())
    }
}

fn identity(table: &Relation) -> &'static str {
    match table.identity {
        ReplicaIdentity::Nothing => "nothing",
        ReplicaIdentity::Key => "key",
        ReplicaIdentity::Full => "full",
    }
}

/// A part of a descriptor, with the whole in which its references are looked up.
type Within<'a, T> = (&'a Descriptor, &'a T);

fn column_changes((before, old): Within<Relation>, (now, new): Within<Relation>) -> Vec<String> {
    let mut changes = Vec::new();
    for (index, new) in new.columns.iter().enumerate() {
        let name = &new.name;
        match old.columns.get(index).filter(|old| !old.is_dropped()) {
            None if new.is_dropped() => {}
            None => {
                let missing =
                    if new.missing.is_some() { ", with a value for old rows" } else { "" };
                changes.push(format!("column {name} added as {}{missing}", now.type_of(new)));
            }
            Some(old) if new.is_dropped() => changes.push(format!("column {} dropped", old.name)),
            Some(old) => {
                changes.extend(changed("column renamed", &old.name, name));
                if (old.type_oid, old.type_modifier) != (new.type_oid, new.type_modifier) {
                    let (old, new) = (before.type_of(old), now.type_of(new));
                    changes.push(format!("column {name} retyped from {old} to {new}"));
                }
                if old.nullable != new.nullable {
                    let state = if new.nullable { "nullable" } else { "NOT NULL" };
                    changes.push(format!("column {name} made {state}"));
                }
            }
        }
    }
    changes
}

fn object_changes((before, old): Within<Object>, (now, new): Within<Object>) -> Vec<String> {
    let renamed = |what: &str, old: (Oid, &str), new: (Oid, &str)| {
        let names = || (before.qualified(old.0, old.1), now.qualified(new.0, new.1));
        (old != new).then(names).and_then(|(old, new)| changed(what, old, new))
    };
    match (old, new) {
        (Object::Schema(old), Object::Schema(new)) => {
            Vec::from_iter(changed("schema renamed", old, new))
        }
        (Object::Type(old), Object::Type(new)) => match (&old.form, &new.form) {
            // Its name follows its element's.
            (_, TypeForm::Array { .. }) => Vec::new(),
            (old_form, new_form) => {
                renamed("type renamed", (old.schema, &old.name), (new.schema, &new.name))
                    .into_iter()
                    .chain(label_changes(&new.name, old_form, new_form))
                    .collect()
            }
        },
        (Object::Relation(old), Object::Relation(new)) => {
            let is_type = now.reached.contains_key(&ObjectId::Type(new.row_type));
            if is_type {
                let fields = column_changes((before, old), (now, new));
                fields.iter().map(|change| format!("in type {}, {change}", new.name)).collect()
            } else {
                let (old, new) = ((old.schema, &*old.name), (new.schema, &*new.name));
                Vec::from_iter(renamed("parent renamed", old, new))
            }
        }
        _ => Vec::new(),
    }
}

fn label_changes(type_: &str, old: &TypeForm, new: &TypeForm) -> Vec<String> {
    let (TypeForm::Enum(old), TypeForm::Enum(new)) = (old, new) else { return Vec::new() };
    let old: BTreeMap<_, _> = old.iter().map(|(oid, label)| (oid, label)).collect();
    let change = |(oid, label): &(Oid, String)| match old.get(oid) {
        None => Some(format!("label {label} added to {type_}")),
        Some(&old) => changed(&format!("label of {type_} renamed"), old, label),
    };
    new.iter().filter_map(change).collect()
}
