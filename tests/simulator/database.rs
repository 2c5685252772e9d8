//! The model of a database, and its descriptors.

use std::collections::BTreeMap;
use std::sync::Arc;

use walpump::catalog::{
    self, Charset, Column, Event, Object, ObjectId, OutputFunction, Relation, RelationKind,
    ReplicaIdentity, Storage, Type, TypeForm,
};
use walpump::decode::TableId;
use walpump::wal::{Locator, Lsn, Major, Oid, Xid};

pub const DATABASE: Oid = Oid(5);
pub const TABLESPACE: Oid = Oid(1663);
pub const ENUM: Oid = Oid(17_000);
/// It gets rows and nothing else: no DDL, no reload, no failure. Nothing may ever delay it.
pub const CALM: Oid = Oid(20_001);
const SCHEMA: Oid = Oid(2200);
const INT4: Oid = Oid(23);
const INT8: Oid = Oid(20);

/// Values by key. No value is written twice.
pub type Rows = BTreeMap<u32, u32>;

#[derive(Clone, Debug)]
pub struct Table {
    pub name: String,
    pub file: Oid,
    /// Of the key, the value, a column that rewrites retype, and those that were added.
    pub types: Vec<Oid>,
    pub rewrite_of: Oid,
    pub rows: Rows,
}

#[derive(Clone, Default)]
pub struct Database {
    pub tables: BTreeMap<Oid, Table>,
    /// The enum's only label.
    pub label: u32,
}

#[derive(Clone, Debug)]
pub enum Edit {
    Row {
        table: Oid,
        key: u32,
        value: Option<u32>,
    },
    Table(Oid, Option<Table>),
    Label(u32),
    /// By where its record ends.
    Message(Lsn),
}

pub fn id(oid: Oid) -> TableId {
    TableId { database: DATABASE, oid }
}

pub fn locator(file: Oid) -> Locator {
    Locator { tablespace: TABLESPACE, database: DATABASE, file }
}

fn storage(type_oid: Oid) -> Storage {
    let length = if type_oid == INT8 { 8 } else { 4 };
    Storage { length, align: length as u8, by_value: true }
}

impl Table {
    /// Those with an even OID use the enum.
    pub fn new(oid: Oid) -> Self {
        let types = vec![INT4, if oid.0.is_multiple_of(2) { ENUM } else { INT4 }, INT4];
        Self { name: format!("t{oid}"), file: oid, types, rewrite_of: Oid::NONE, rows: Rows::new() }
    }

    /// Whether its name keeps it from every sink.
    pub fn is_excluded(&self) -> bool {
        self.name.starts_with('x')
    }

    pub fn add_column(&mut self) {
        self.types.push(INT4);
    }

    pub fn retype(&mut self) {
        self.types[2] = if self.types[2] == INT4 { INT8 } else { INT4 };
    }

    fn relation(&self, oid: Oid) -> Relation {
        let column = |(number, &type_oid): (usize, &Oid)| Column {
            name: format!("c{number}"),
            type_oid,
            type_modifier: -1,
            builtin_type_name: None,
            storage: storage(type_oid),
            nullable: number > 0,
            is_virtual: false,
            missing: None,
        };
        Relation {
            schema: SCHEMA,
            name: self.name.clone(),
            kind: RelationKind::Table,
            file: Some(locator(self.file)),
            toast_file: None,
            identity: ReplicaIdentity::Key,
            key: vec![1],
            key_index: Oid(oid.0 + 100_000),
            parent: Oid::NONE,
            rewrite_of: self.rewrite_of,
            row_type: Oid::NONE,
            columns: self.types.iter().enumerate().map(column).collect(),
            inherits: Vec::new(),
            non_heap_files: Vec::new(),
        }
    }
}

impl Edit {
    /// What it changes in the catalog.
    pub fn object(&self) -> Option<ObjectId> {
        match *self {
            Self::Row { .. } | Self::Message(_) => None,
            Self::Table(oid, _) => Some(ObjectId::Relation(oid)),
            Self::Label(_) => Some(ObjectId::Type(ENUM)),
        }
    }
}

impl Database {
    pub fn apply(&mut self, edit: &Edit) {
        match edit {
            Edit::Row { table, key, value } => {
                let rows = &mut self.tables.get_mut(table).unwrap().rows;
                _ = value.map_or(rows.remove(key), |value| rows.insert(*key, value));
            }
            Edit::Table(oid, Some(table)) => _ = self.tables.insert(*oid, table.clone()),
            Edit::Table(oid, None) => _ = self.tables.remove(oid),
            Edit::Label(label) => self.label = *label,
            Edit::Message(_) => {}
        }
    }

    pub fn followed(&self) -> impl Iterator<Item = (Oid, &Table)> {
        self.tables.iter().filter(|(_, it)| !it.is_excluded()).map(|(&oid, it)| (oid, it))
    }

    /// The label that the table's rows print with, or 0 if it has no use for one.
    pub fn label_of(&self, oid: Oid) -> u32 {
        if self.tables[&oid].types[1] == ENUM { self.label } else { 0 }
    }

    pub fn object(&self, id: ObjectId) -> Option<Object> {
        let base =
            |symbol: &str| TypeForm::Base(OutputFunction { library: None, symbol: symbol.into() });
        Some(match id {
            ObjectId::Schema(_) => Object::Schema("public".into()),
            ObjectId::Relation(oid) => {
                Object::Relation(self.tables.get(&oid)?.relation(oid).into())
            }
            ObjectId::Type(oid) => {
                let form = match oid {
                    ENUM => TypeForm::Enum(vec![(Oid(17_001), self.label.to_string())]),
                    INT4 => base("int4out"),
                    _ => base("int8out"),
                };
                let (name, storage) = (format!("type{oid}"), storage(oid));
                Object::Type(Type { schema: SCHEMA, name, storage, delimiter: b',', form }.into())
            }
        })
    }

    /// The log's entry for a first capture.
    pub fn attach(&self) -> Event {
        let database = catalog::Database {
            oid: DATABASE,
            name: "app".into(),
            major: Major::V18,
            tablespace: TABLESPACE,
            charset: Arc::new(Charset::Utf8),
            money_decimals: Default::default(),
            has_current_descriptors: true,
        };
        let ids = (self.tables.keys().copied().map(ObjectId::Relation))
            .chain([ENUM, INT4, INT8].map(ObjectId::Type))
            .chain([ObjectId::Schema(SCHEMA)]);
        let objects = ids.map(|id| (id, self.object(id))).collect();
        Event::Attach { database, horizon: Xid(3), objects }
    }
}
