//! The ClickHouse table that a source table should have: name, columns and sort key.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Arc;

use super::bindings::Bindings;
use super::calendar::ServerYears;
use super::field::{Circumstances, Field};
use super::inventory::Existing;
use super::names::{EXACT_KEY_COLUMN, TID_COLUMN, column_name};
use super::settings::{Settings, TableSettings};
use super::sql;
use super::tid::{KeylessPartitions, RowKey};
use crate::advice::Problem;
use crate::catalog::ReplicaIdentity;
use crate::decode::{Table, TableColumn, TableId};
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
    /// The source's columns in the sort key, by their places in `fields`.
    pub key: Vec<usize>,
    pub row_key: RowKey,
    /// `order_by` has columns outside the key, and WAL does not have their old values.
    pub needs_full_identity: bool,
}

pub struct Planner {
    pub settings: Settings,
    /// Tables of other databases have theirs in front of their names.
    pub home_database: Oid,
    pub years: ServerYears,
    /// Columns, by owner and number, that have had a value such as NaN and could not be altered for it.
    pub needing_nulls: BTreeSet<(TableId, i16)>,
    pub keyless_partitions: KeylessPartitions,
    /// Owners whose tables may no longer be sorted by [`RowKey::Version`], as their rows are changed.
    pub not_append_only: BTreeSet<TableId>,
}

pub fn owner_of(table: &Table) -> TableId {
    table.root.as_deref().unwrap_or(table).id
}

/// Whether a rule treats the table's column otherwise than its owner's.
fn has_own_rule(table: &Table, owners: &TableColumn) -> bool {
    match table.columns.iter().find(|it| it.name == owners.name) {
        Some(own) => own.codec.withholds() && own.codec != owners.codec,
        None => table.relation.columns.iter().any(|it| it.name == owners.name && !it.is_virtual),
    }
}

impl Planner {
    pub fn new(settings: &Settings, home_database: Oid, years: ServerYears) -> Self {
        let (needing_nulls, keyless_partitions, not_append_only) = Default::default();
        let settings = settings.clone();
        Self { settings, home_database, years, needing_nulls, keyless_partitions, not_append_only }
    }

    /// Unless it `starts_afresh`, the table keeps the types and names that 0.1.0 gave it.
    pub fn plan(
        &self,
        table: &Arc<Table>,
        bindings: &Bindings,
        existing: Option<&Existing>,
        starts_afresh: bool,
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
        let kept = existing.filter(|_| !starts_afresh && key.is_empty());
        let row_key = self.row_key(table, kept);
        let usable_key = if row_key == RowKey::Columns { &owner.key[..] } else { &[] };
        key.extend(usable_key.iter().filter(|place| !key.contains(place)).collect::<Vec<_>>());

        let (mut fields, mut field_of) = (Vec::new(), vec![None; table.columns.len()]);
        let mut key_fields = vec![0; key.len()];
        for (place, column) in owner.columns.iter().enumerate() {
            let in_key = key.iter().position(|&it| it == place);
            let is_key = owner.key.contains(&place);
            let is_withheld =
                |by: &TableSettings| in_key.is_none() && !is_key && by.withholds(&column.name);
            if is_withheld(settings) {
                continue;
            } else if partition_settings.as_ref().is_some_and(is_withheld) {
                return Err(refuse(
                    "a partition's [clickhouse] settings withhold a column that its partitioned table sends",
                    "Leave it out with `columns` for the partitioned table too",
                    &format_args!("column {} of {table}, in {owner}", column.name),
                ));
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
            let circumstances = Circumstances {
                chosen: settings.types.get(&column.name),
                existing: existing.and_then(|existing| existing.column(column.attnum)),
                starts_afresh,
                is_key,
                years: self.years,
            };
            let mut field = Field::new(column, index, circumstances);
            field.nullable |= self.needing_nulls.contains(&(owner.id, column.attnum))
                && field.kind.can_be_nullable();
            fields.push(field);
        }
        // A name that 0.1.0 left alone may be the one that the rule gives a newer column.
        if fields.iter().map(|it| &it.name).collect::<BTreeSet<_>>().len() < fields.len() {
            fields.iter_mut().for_each(|it| it.name = column_name(&table.columns[it.column].name));
        }
        let needs_full_identity =
            key.len() > usable_key.len() && table.relation.identity != ReplicaIdentity::Full;
        let name = settings.name.clone().unwrap_or_else(|| self.name(owner));
        Ok(Layout {
            table: Arc::clone(table),
            owner: owner.id,
            source,
            name,
            fields,
            field_of,
            key: key_fields,
            row_key,
            needs_full_identity,
        })
    }

    /// A table of 0.1.0 that is `kept` is not copied for as long as it is only appended to.
    fn row_key(&self, table: &Table, kept: Option<&Existing>) -> RowKey {
        let (owner, note) = (owner_of(table), kept.and_then(|it| it.note.as_ref()));
        if !RowMatching::Key.needs_tids(table) && !self.keyless_partitions.has_any_of(owner) {
            RowKey::Columns
        } else if note.is_some_and(|note| note.key.is_empty() && !note.is_by_tid)
            && !self.not_append_only.contains(&owner)
        {
            RowKey::Version
        } else {
            RowKey::Tid
        }
    }

    fn name(&self, owner: &Table) -> String {
        let database = (owner.id.database != self.home_database).then_some(&owner.database);
        let schema = (owner.schema != "public").then_some(&owner.schema);
        let parts = database.into_iter().chain(schema).chain([&owner.name]);
        parts.map(String::as_str).collect::<Vec<_>>().join("__")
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

    /// The source's columns in the sort key, and then `_tid` if that is in it.
    pub fn key_names(&self) -> String {
        let columns = self.key.iter().map(|&field| sql::name(&self.fields[field].name));
        sql::list(columns.chain(self.is_by_tid().then(|| TID_COLUMN.0.into())))
    }

    #[inline]
    pub fn is_by_tid(&self) -> bool {
        self.row_key == RowKey::Tid
    }

    /// Whether the sort key ends in `_exact_key`.
    pub fn has_exact_key(&self) -> bool {
        self.key.iter().any(|&field| self.fields[field].can_be_inexact())
    }

    /// The sort key without `_exact_key`, which tables of 0.1.0 gain in place.
    pub fn primary_key(&self) -> String {
        // A key that was deleted from one partition must not hide the row that another was loaded with.
        match (self.row_key == RowKey::Version, self.is_partition()) {
            (false, false) => self.key_names(),
            (false, true) => format!("{}, _leaf", self.key_names()),
            (true, false) => "_lsn".into(),
            (true, true) => "_leaf, _lsn".into(),
        }
    }

    pub fn sort_key(&self) -> String {
        let exact = self.has_exact_key().then(|| EXACT_KEY_COLUMN.0.into());
        sql::list([self.primary_key()].into_iter().chain(exact))
    }

    pub fn with_nullable(&self, attnum: i16) -> Self {
        let mut layout = self.clone();
        layout.fields.iter_mut().for_each(|field| field.nullable |= field.attnum == attnum);
        layout
    }

    /// Whether rows under both layouts can share a block.
    pub fn is_like(&self, other: &Self) -> bool {
        (self.owner, &self.name, &self.fields, &self.key, self.row_key)
            == (other.owner, &other.name, &other.fields, &other.key, other.row_key)
    }

    /// A condition that picks this table's rows out of the owner's.
    pub fn own_rows(&self) -> String {
        if self.is_partition() { format!("_leaf = {}", self.table.id.oid) } else { "true".into() }
    }
}
