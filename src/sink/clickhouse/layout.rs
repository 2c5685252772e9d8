//! The ClickHouse table that a source table should have: name, columns and sort key.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Arc;

use super::bindings::Bindings;
use super::cell::Way;
use super::inventory::{Column, Existing};
use super::kind::Kind;
use super::settings::{Settings, TableSettings};
use super::sql;
use crate::advice::Problem;
use crate::catalog::ReplicaIdentity;
use crate::decode::{Table, TableColumn, TableId};
use crate::pgwire::quote_ident;
use crate::sink::RowMatching;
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
/// The virtual columns that ClickHouse stores. Others, such as `_part`, give way to a real column.
const PERSISTENT_VIRTUAL_COLUMNS: [&str; 3] = ["_block_number", "_block_offset", "_row_exists"];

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
    /// A rule hashes its values, or withholds a part of them.
    pub withholds: bool,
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
        let comment = Column::comment(self.attnum, &self.natural, self.withholds);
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
    /// `order_by` has columns outside the key, and WAL does not have their old values.
    needs_full_identity: bool,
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

fn is_reserved(column: &str) -> bool {
    let own = OWN_COLUMNS.iter().chain([&LEAF_COLUMN]).map(|&(name, _)| name);
    own.chain(PERSISTENT_VIRTUAL_COLUMNS).any(|name| name == column)
}

/// Whether a rule treats the table's column otherwise than its owner's.
fn has_own_rule(table: &Table, owners: &TableColumn) -> bool {
    match table.columns.iter().find(|it| it.name == owners.name) {
        Some(own) => own.codec.withholds() && own.codec != owners.codec,
        None => table.relation.columns.iter().any(|it| it.name == owners.name && !it.is_virtual),
    }
}

fn reserved_names(owner: &Table, columns: &[&TableColumn]) -> Problem {
    let problem = Problem::new(
        "a column has a name that walpump or ClickHouse reserves",
        "Unless it is in the key, `columns` in the [clickhouse] settings can leave it out. Or rename it:",
    );
    columns.iter().fold(problem, |problem, TableColumn { name, .. }| {
        let mut free = name.trim_start_matches('_').to_owned();
        while owner.relation.columns.iter().any(|column| column.name == free) {
            free.push('_');
        }
        let rename = format!("RENAME COLUMN {} TO {}", quote_ident(name), quote_ident(&free));
        let sql = owner.full_name().alter_table(rename);
        problem.of(&owner.database, format_args!("column {name} of {owner}"), Some(sql))
    })
}

impl Planner {
    pub fn plan(
        &self,
        table: &Arc<Table>,
        bindings: &Bindings,
        existing: Option<&Existing>,
    ) -> Result<Layout, Problem> {
        let owner = table.root.as_deref().unwrap_or(table);
        let (source, settings) = (owner.to_string(), &bindings.resolve(&self.settings, owner));
        let partition_settings =
            table.root.as_ref().map(|_| bindings.resolve(&self.settings, table));
        let refuse = |fault, remedy, object: &dyn Display| {
            Problem::new(fault, remedy).of(&owner.database, object, None)
        };
        if let Some(name) = bindings.unknown_column(&self.settings, owner.id) {
            return Err(refuse(
                "the [clickhouse] settings name a column that the table does not have",
                "Correct the settings",
                &format_args!("column {name} of {owner}"),
            ));
        }
        let place = |name: &String| owner.columns.iter().position(|column| column.name == *name);
        let mut key: Vec<_> = settings.order_by.iter().filter_map(place).collect();
        if !key.is_empty() && owner.key.is_empty() {
            return Err(refuse(
                "`order_by` needs a key that tells rows apart",
                "Take `order_by` out of the table's settings",
                owner,
            ));
        }
        key.extend(owner.key.iter().filter(|place| !key.contains(place)).collect::<Vec<_>>());

        let (mut fields, mut field_of) = (Vec::new(), vec![None; table.columns.len()]);
        let (mut key_fields, mut reserved) = (vec![0; key.len()], Vec::new());
        for (place, column) in owner.columns.iter().enumerate() {
            let in_key = key.iter().position(|&it| it == place);
            let is_withheld = |by: &TableSettings| in_key.is_none() && by.withholds(&column.name);
            if is_withheld(settings) {
                continue;
            } else if partition_settings.as_ref().is_some_and(is_withheld) {
                return Err(refuse(
                    "a partition's [clickhouse] settings withhold a column that its partitioned table sends",
                    "Leave it out with `columns` for the partitioned table too",
                    &format_args!("column {} of {table}, in {owner}", column.name),
                ));
            } else if is_reserved(&column.name) {
                reserved.push(column);
            }
            if has_own_rule(table, column) {
                return Err(refuse(
                    "a partition's rule withholds what its partitioned table sends",
                    "They share a table in ClickHouse, so write the rule for the partitioned table",
                    &format_args!("column {} of {table}, in {owner}", column.name),
                ));
            }
            let Some(index) = table.columns.iter().position(|it| it.name == column.name) else {
                return Err(refuse(
                    "a partition does not store a column of its partitioned table",
                    "Leave the column out with `columns` in the [clickhouse] settings",
                    &format_args!("column {} of {table}", column.name),
                ));
            };
            in_key.inspect(|&position| key_fields[position] = fields.len());
            field_of[index] = Some(fields.len());
            let existing = existing.and_then(|existing| existing.column(column.attnum));
            fields.push(self.field(owner, column, index, settings, existing));
        }
        if !reserved.is_empty() {
            return Err(reserved_names(owner, &reserved));
        }
        let needs_full_identity =
            key.len() > owner.key.len() && table.relation.identity != ReplicaIdentity::Full;
        let can_identify = !needs_full_identity && RowMatching::Key.problem(table).is_none();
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
            needs_full_identity,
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
            withholds: column.codec.withholds(),
            kind,
            natural,
        }
    }
}

impl Layout {
    /// Only a load from the source is refused for this. A new partition cannot be created with
    /// FULL, so the stream always meets it without, and its inserts need no identity.
    pub fn require_identity_for_order_by(&self) -> Result<(), Problem> {
        if !self.needs_full_identity {
            return Ok(());
        }
        let problem = Problem::new(
            "`order_by` has columns outside the key, whose old values WAL lacks",
            "Take them out of `order_by`, or run:",
        );
        let sql = self.table.full_name().alter_table("REPLICA IDENTITY FULL");
        Err(problem.of(&self.table.database, &self.table, Some(sql)))
    }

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
