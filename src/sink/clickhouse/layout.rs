//! The ClickHouse table that a source table should have: name, columns and sort key.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::cell::Way;
use super::inventory::{Column, Existing};
use super::kind::Kind;
use super::settings::{Settings, TableSettings};
use super::sql;
use crate::catalog::Identity;
use crate::decode::{Table, TableColumn, TableId};
use crate::error::{Error, Result};
use crate::wal::Oid;

/// What every table has after the source's columns, in the order that blocks have them.
pub const OWN_COLUMNS: [(&str, &str); 4] = [
    ("_lsn", "UInt128"),
    ("_xid", "UInt32"),
    ("_commit_ts", "DateTime64(6, 'UTC')"),
    ("_is_deleted", "UInt8"),
];
/// The OID of a row's partition.
pub const LEAF_COLUMN: (&str, &str) = ("_leaf", "UInt32");

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    /// The owner's number for the column.
    pub attnum: i16,
    pub name: String,
    /// Its place in the columns of the table that rows come from.
    pub column: usize,
    pub kind: Kind,
    /// What `kind` is unless a value did not fit.
    pub natural: Kind,
    /// The operator chose the type, so a value that does not fit is an error.
    pub is_chosen: bool,
    pub is_low_cardinality: bool,
    pub nullable: bool,
    pub way: Way,
}

impl Field {
    /// The type in a block.
    pub fn sent_type(&self) -> String {
        if self.nullable { format!("Nullable({})", self.kind) } else { self.kind.to_string() }
    }

    pub fn type_name(&self) -> String {
        if self.is_low_cardinality {
            format!("LowCardinality({})", self.sent_type())
        } else {
            self.sent_type()
        }
    }

    /// `default` is an expression, or empty.
    pub fn definition(&self, default: &str) -> String {
        let default =
            if default.is_empty() { String::new() } else { format!(" DEFAULT {default}") };
        let comment = Column::comment(self.attnum, &self.natural);
        format!("{} {}{default} COMMENT {comment}", sql::name(&self.name), self.type_name())
    }
}

#[derive(Clone, Debug)]
pub struct Layout {
    pub table: Arc<Table>,
    pub owner: TableId,
    /// The owner's `schema.table`.
    pub source: String,
    pub name: String,
    pub fields: Vec<Field>,
    /// For each of the table's columns, its place in `fields`.
    pub field_of: Vec<Option<usize>>,
    /// Places in `fields`. Empty: every row is its own, told apart by `_lsn`.
    pub key: Vec<usize>,
    /// WAL says which row an update or a delete is about.
    pub can_identify: bool,
}

/// Columns in which a value did not fit: the owner, the column's number, and the type it had.
pub type Widened = BTreeSet<(TableId, i16, String)>;

pub struct Planner {
    pub settings: Settings,
    /// Tables of other databases have theirs in front of their names.
    pub home_database: Oid,
    pub widened: Widened,
}

pub fn owner_of(table: &Table) -> TableId {
    table.root.as_deref().unwrap_or(table).id
}

impl Planner {
    pub fn plan(&self, table: &Arc<Table>, existing: Option<&Existing>) -> Result<Layout> {
        let owner = table.root.as_deref().unwrap_or(table);
        let (source, nothing) = (owner.to_string(), TableSettings::default());
        let settings = self.settings.tables.get(&source).unwrap_or(&nothing);
        let refuse =
            |why: String| Error::permanent(format!("cannot send {source} to ClickHouse: {why}"));
        let place = |name: &String| {
            let place = owner.columns.iter().position(|column| column.name == *name);
            place.ok_or_else(|| {
                refuse(format!("its settings name a column {name}, which it does not have"))
            })
        };
        let mut key = settings.order_by.iter().map(place).collect::<Result<Vec<_>>>()?;
        if !key.is_empty() && owner.key.is_empty() {
            return Err(refuse("order_by needs a primary key to tell rows apart".into()));
        }
        key.extend(owner.key.iter().filter(|place| !key.contains(place)).collect::<Vec<_>>());
        let chosen = settings.columns.iter().flatten().chain(settings.types.keys());
        chosen.map(place).try_for_each(|found| found.map(|_| ()))?;

        let (mut fields, mut field_of) = (Vec::new(), vec![None; table.columns.len()]);
        let mut key_fields = vec![0; key.len()];
        for (place, column) in owner.columns.iter().enumerate() {
            let in_key = key.iter().position(|&it| it == place);
            if in_key.is_none()
                && settings.columns.as_ref().is_some_and(|only| !only.contains(&column.name))
            {
                continue;
            } else if OWN_COLUMNS.iter().chain([&LEAF_COLUMN]).any(|(name, _)| *name == column.name)
            {
                return Err(refuse(format!(
                    "its column {} has the name of one of walpump's. Rename it, or leave it out with `columns`",
                    column.name
                )));
            }
            let Some(index) = table.columns.iter().position(|it| it.name == column.name) else {
                return Err(refuse(format!(
                    "its partition {table} does not store column {}",
                    column.name
                )));
            };
            in_key.inspect(|&position| key_fields[position] = fields.len());
            field_of[index] = Some(fields.len());
            let existing = existing.and_then(|existing| existing.column(column.attnum));
            fields.push(self.field(owner, column, index, settings, existing));
        }
        let identity = table.relation.identity;
        let is_logged = |&field: &usize| {
            identity == Identity::Full || table.key.contains(&fields[field].column)
        };
        let is_identified = !key.is_empty() && identity != Identity::Nothing;
        if key.len() > owner.key.len() && identity != Identity::Full {
            return Err(refuse(format!(
                "order_by has columns outside the key, so it needs: ALTER TABLE {table} REPLICA IDENTITY FULL"
            )));
        }
        let can_identify = is_identified && key_fields.iter().all(is_logged);
        let name = settings.name.clone().unwrap_or_else(|| self.name(owner));
        Ok(Layout {
            table: Arc::clone(table),
            owner: owner.id,
            source,
            name,
            fields,
            field_of,
            key: key_fields,
            can_identify,
        })
    }

    fn name(&self, owner: &Table) -> String {
        let database = (owner.id.database != self.home_database).then_some(&owner.database);
        let schema = (owner.schema != "public").then_some(&owner.schema);
        let parts = database.into_iter().chain(schema).chain([&owner.name]);
        parts.map(String::as_str).collect::<Vec<_>>().join("__")
    }

    fn field(
        &self,
        owner: &Table,
        column: &TableColumn,
        index: usize,
        settings: &TableSettings,
        existing: Option<&Column>,
    ) -> Field {
        let chosen = settings.types.get(&column.name);
        let modifier = owner.relation.columns[column.attnum as usize - 1].type_modifier;
        let natural =
            chosen.map_or_else(|| Kind::natural(&column.codec, modifier), |it| it.kind.clone());
        let was_widened = existing.is_some_and(|it| {
            let same_source =
                it.origin.as_ref().is_some_and(|(_, kind)| *kind == natural.to_string());
            same_source && it.type_name.parse() == Ok(Kind::String)
        });
        let is_wide =
            was_widened || self.widened.contains(&(owner.id, column.attnum, natural.to_string()));
        let kind = if is_wide && chosen.is_none() { Kind::String } else { natural.clone() };
        // Older versions of rows may hold nulls, so a column that has been nullable stays so.
        let was_nullable = existing.is_some_and(|it| {
            it.type_name.contains("Nullable(") && !it.type_name.starts_with("Array")
        });
        let is_key = owner.key.iter().any(|&place| owner.columns[place].attnum == column.attnum);
        Field {
            attnum: column.attnum,
            name: column.name.clone(),
            column: index,
            nullable: (column.nullable || was_nullable && !is_key)
                && !matches!(kind, Kind::Array(_)),
            way: Way::between(&column.codec, &kind),
            is_chosen: chosen.is_some(),
            is_low_cardinality: chosen.is_some_and(|it| it.is_low_cardinality),
            kind,
            natural,
        }
    }
}

impl Layout {
    pub fn is_partition(&self) -> bool {
        self.owner != self.table.id
    }

    pub fn key_attnums(&self) -> Vec<i16> {
        self.key.iter().map(|&field| self.fields[field].attnum).collect()
    }

    pub fn key_names(&self) -> String {
        sql::list(self.key.iter().map(|&field| sql::name(&self.fields[field].name)))
    }

    /// Whether rows under both layouts can share a block.
    pub fn is_like(&self, other: &Self) -> bool {
        (self.owner, &self.name, &self.fields, &self.key)
            == (other.owner, &other.name, &other.fields, &other.key)
    }

    /// A condition that picks this table's rows out of the owner's.
    pub fn own_rows(&self) -> String {
        if self.is_partition() { format!("_leaf = {}", self.table.id.oid) } else { "true".into() }
    }
}
