//! Lists a database's tables, with what would keep each from being followed or loaded.

use std::collections::BTreeMap;

use super::session::{self, words};
use crate::catalog::Hierarchy;
use crate::error::Result;
use crate::pgwire::{ConnInfo, Connection, Row};
use crate::wal::Oid;

const TABLES: &str = "
    SELECT c.oid, nspname, relname,
           array_to_string(ARRAY(SELECT inhparent FROM pg_inherits WHERE inhrelid = c.oid), ' '),
           is_logged AND method IS NULL,
           has_schema_privilege(n.oid, 'USAGE') AND has_any_column_privilege(c.oid, 'SELECT'),
           row_security_active(c.oid),
           relkind = 'f' OR relkind = 'r' AND relpersistence = 'u',
           relispartition, CASE WHEN is_logged THEN method END,
           CASE WHEN NOT has_table_privilege(c.oid, 'SELECT') THEN array_to_string(ARRAY(
               SELECT attnum FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0
               AND NOT has_column_privilege(c.oid, attnum, 'SELECT')), ' ') END,
           has_column_privilege(c.oid, -1::int2, 'SELECT') IS TRUE
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace, LATERAL (
        SELECT relkind IN ('r', 'm') AND relpersistence = 'p' AS is_logged,
               (SELECT amname FROM pg_am WHERE oid = relam
                AND amhandler <> 'pg_catalog.heap_tableam_handler'::regproc) AS method) storage
    WHERE c.oid >= 16384 AND relkind IN ('r', 'm', 'p', 'f')";

pub struct Listed {
    pub oid: Oid,
    pub schema: String,
    pub name: String,
    parents: Vec<Oid>,
    pub is_partition: bool,
    /// WAL logs heap rows under its own name.
    pub has_rows: bool,
    /// The role may read some of its columns.
    pub may_select: bool,
    /// The numbers of those that it may not.
    pub unreadable_columns: Vec<i16>,
    pub may_read_ctid: bool,
    pub has_row_security: bool,
    /// It is unlogged or foreign: it has rows, but WAL does not.
    pub is_unfollowable: bool,
    /// Its access method, if it is logged and that is not heap.
    pub non_heap_method: Option<String>,
}

impl Listed {
    fn read(row: &Row) -> Result<(Oid, Self)> {
        let table = Self {
            oid: row.get(0)?,
            schema: row.get(1)?,
            name: row.get(2)?,
            parents: words(row, 3)?,
            has_rows: row.flag(4)?,
            may_select: row.flag(5)?,
            unreadable_columns: words(row, 10)?,
            may_read_ctid: row.flag(11)?,
            has_row_security: row.flag(6)?,
            is_unfollowable: row.flag(7)?,
            is_partition: row.flag(8)?,
            non_heap_method: row.opt(9)?,
        };
        Ok((table.oid, table))
    }
}

impl std::fmt::Display for Listed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.schema, self.name)
    }
}

impl Hierarchy for BTreeMap<Oid, Listed> {
    fn name(&self, oid: Oid) -> Option<(&str, &str)> {
        self.get(&oid).map(|table| (&*table.schema, &*table.name))
    }

    fn parents(&self, oid: Oid) -> &[Oid] {
        self.get(&oid).map_or(&[], |table| &table.parents)
    }
}

pub fn list(database: &ConnInfo) -> Result<BTreeMap<Oid, Listed>> {
    session::open(database)?.simple(TABLES)?.iter().map(Listed::read).collect()
}

/// A stored generated column, and one of the columns that it is computed from.
pub struct Derivation {
    pub table: Oid,
    pub generated: i16,
    pub input: i16,
}

pub fn derivations(database: &ConnInfo) -> Result<Vec<Derivation>> {
    const SQL: &str = "
        SELECT adrelid, adnum, refobjsubid
        FROM pg_attrdef d JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
        JOIN pg_depend ON (classid, objid) = ('pg_attrdef'::regclass, d.oid)
        WHERE attgenerated = 's' AND (refclassid, refobjid) = ('pg_class'::regclass, adrelid)
          AND refobjsubid NOT IN (0, adnum)";
    let read = |row: &Row| {
        Ok(Derivation { table: row.get(0)?, generated: row.get(1)?, input: row.get(2)? })
    };
    session::open(database)?.simple(SQL)?.iter().map(read).collect()
}

/// Whether the role may read every table, also those that are yet to be made.
pub fn may_read_all(source: &ConnInfo) -> Result<bool> {
    let rows = session::open(source)?.simple("SELECT pg_has_role('pg_read_all_data', 'USAGE')")?;
    Ok(session::first(&rows)?.flag(0)?)
}

/// The session gets UTF-8, except for SQL_ASCII's stray bytes, which the server would refuse to send.
pub fn open_for_descriptors(database: &ConnInfo) -> Result<Connection> {
    let mut connection = session::open(database)?;
    if connection.parameter("server_encoding") == Some("SQL_ASCII") {
        connection.simple("SET client_encoding = SQL_ASCII")?;
    }
    Ok(connection)
}
