//! The catalog objects that decoding needs. These types are the descriptor log's format.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::stored::since;
use crate::wal::{Locator, Oid};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum ObjectId {
    Relation(Oid),
    Type(Oid),
    Schema(Oid),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Object {
    Relation(Arc<Relation>),
    Type(Arc<Type>),
    /// Its name.
    Schema(String),
}

/// An object's new state. `None`: it no longer exists.
pub type Change = (ObjectId, Option<Object>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RelationKind {
    Table,
    MaterializedView,
    Partitioned,
    /// A composite type, view or the like, which matters only as the type of some column.
    RowType,
}

/// What WAL has of the old row in an update or a delete.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReplicaIdentity {
    Nothing,
    Key,
    Full,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Relation {
    pub schema: Oid,
    pub name: String,
    pub kind: RelationKind,
    /// `None` unless it has heap rows of its own that WAL logs.
    pub file: Option<Locator>,
    pub toast_file: Option<Locator>,
    pub identity: ReplicaIdentity,
    /// The columns of the replica identity index, or else of an immediate primary key, in index order.
    pub key: Vec<i16>,
    /// The index of `key`, or of a deferrable primary key, which leaves `key` empty.
    pub key_index: Oid,
    /// The table that this is a partition of.
    pub parent: Oid,
    /// The table whose new rows this one collects, during a rewrite.
    pub rewrite_of: Oid,
    pub row_type: Oid,
    /// By number, dropped ones included.
    pub columns: Vec<Column>,
    /// Its parents by plain inheritance. A partition has none.
    #[serde(deserialize_with = "since::<2, _, _>")]
    pub inherits: Vec<Oid>,
    /// Its logged files, if its access method is not heap. They may still get heap records.
    #[serde(deserialize_with = "since::<2, _, _>")]
    pub non_heap_files: Vec<Locator>,
}

/// How a value lies in a tuple.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Storage {
    /// Bytes, or -1 for a varlena, or -2 for a C string.
    pub length: i16,
    /// 1, 2, 4 or 8.
    pub align: u8,
    pub by_value: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    /// [`Oid::NONE`] once the column is dropped.
    pub type_oid: Oid,
    pub type_modifier: i32,
    /// As `format_type` prints it, for a type in `pg_catalog`.
    pub builtin_type_name: Option<String>,
    pub storage: Storage,
    pub nullable: bool,
    /// A virtual generated column, which has no stored value.
    pub is_virtual: bool,
    pub missing: Option<Missing>,
}

/// The value of a column in rows that are older than it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Missing {
    /// The datum: for a varlena, its uncompressed content without the length word.
    Stored(Vec<u8>),
    /// As PostgreSQL printed it, which is all that can be had without the module.
    Text(String),
    /// Printing it failed, so a row that needs it cannot be decoded.
    Unreadable,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Type {
    pub schema: Oid,
    pub name: String,
    pub storage: Storage,
    /// What separates values of this type in an array.
    pub delimiter: u8,
    pub form: TypeForm,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TypeForm {
    Base(OutputFunction),
    /// The labels, by OID.
    Enum(Vec<(Oid, String)>),
    Domain {
        base: Oid,
        modifier: i32,
    },
    Array {
        element: Oid,
    },
    Range {
        subtype: Oid,
    },
    Multirange {
        range: Oid,
    },
    Composite {
        relation: Oid,
    },
}

/// Named by its C symbol, so that it can be called after the catalog has dropped it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct OutputFunction {
    /// `None` for a function built into the server.
    pub library: Option<String>,
    pub symbol: String,
}

impl Relation {
    pub fn has_deferrable_key(&self) -> bool {
        self.key.is_empty() && self.key_index.is_some()
    }

    /// The table that it is a partition of, or those that it inherits from.
    pub fn parents(&self) -> &[Oid] {
        if self.parent.is_some() { std::slice::from_ref(&self.parent) } else { &self.inherits }
    }
}

impl Column {
    pub fn is_dropped(&self) -> bool {
        !self.type_oid.is_some()
    }
}

impl ObjectId {
    pub fn relation(self) -> Option<Oid> {
        match self {
            Self::Relation(oid) => Some(oid),
            Self::Type(_) | Self::Schema(_) => None,
        }
    }
}

impl Object {
    pub fn relation(&self) -> Option<&Arc<Relation>> {
        match self {
            Self::Relation(relation) => Some(relation),
            Self::Type(_) | Self::Schema(_) => None,
        }
    }

    /// The objects that this one refers to.
    pub fn references(&self) -> Vec<ObjectId> {
        match self {
            Self::Relation(relation) => {
                let live = relation.columns.iter().filter(|column| !column.is_dropped());
                let others = relation.parents().iter().copied().chain([relation.rewrite_of]);
                (live.map(|column| ObjectId::Type(column.type_oid)))
                    .chain(others.filter(|oid| oid.is_some()).map(ObjectId::Relation))
                    .chain([ObjectId::Schema(relation.schema)])
                    .collect()
            }
            Self::Type(type_) => {
                let inner = match type_.form {
                    TypeForm::Base(_) | TypeForm::Enum(_) => None,
                    TypeForm::Domain { base: inner, .. }
                    | TypeForm::Array { element: inner }
                    | TypeForm::Range { subtype: inner }
                    | TypeForm::Multirange { range: inner } => Some(ObjectId::Type(inner)),
                    TypeForm::Composite { relation } => Some(ObjectId::Relation(relation)),
                };
                inner.into_iter().chain([ObjectId::Schema(type_.schema)]).collect()
            }
            Self::Schema(_) => Vec::new(),
        }
    }
}
