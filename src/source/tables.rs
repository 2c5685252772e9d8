//! Lists a database's tables, with what would keep each from being loaded or keyed.

use std::collections::BTreeMap;

use super::session;
use crate::error::Result;
use crate::pgwire::{ConnInfo, Row, quote_ident};
use crate::wal::Oid;

const TABLES: &str = "
    SELECT c.oid, nspname, relname,
           CASE WHEN relispartition THEN (SELECT inhparent FROM pg_inherits WHERE inhrelid = c.oid) END,
           relkind IN ('r', 'm') AND relpersistence = 'p',
           has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT'),
           row_security_active(c.oid),
           relkind = 'm' OR relreplident = 'f' OR relreplident = 'd' AND has_primary
               OR relreplident = 'i' AND has_chosen,
           has_primary, relkind = 'f' OR relkind = 'r' AND relpersistence = 'u'
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace, LATERAL (
        SELECT count(*) FILTER (WHERE indisprimary) > 0 AS has_primary,
               count(*) FILTER (WHERE indisreplident) > 0 AS has_chosen
        FROM pg_index WHERE indrelid = c.oid AND indisvalid AND indimmediate) keys
    WHERE c.oid >= 16384 AND relkind IN ('r', 'm', 'p', 'f')";

pub struct Listed {
    schema: String,
    name: String,
    parent: Option<Oid>,
    /// WAL logs rows under its own name.
    pub has_rows: bool,
    pub may_select: bool,
    pub has_row_security: bool,
    pub has_identity: bool,
    pub has_primary_key: bool,
    /// It is unlogged or foreign: it has rows, but WAL does not.
    pub is_unfollowable: bool,
}

impl Listed {
    fn read(row: &Row) -> Result<(Oid, Self)> {
        let table = Self {
            schema: row.get(1)?,
            name: row.get(2)?,
            parent: row.opt(3)?,
            has_rows: row.flag(4)?,
            may_select: row.flag(5)?,
            has_row_security: row.flag(6)?,
            has_identity: row.flag(7)?,
            has_primary_key: row.flag(8)?,
            is_unfollowable: row.flag(9)?,
        };
        Ok((row.get(0)?, table))
    }

    /// Its schema and name, then those of each table that it is a partition of.
    pub fn names<'a>(&'a self, all: &'a BTreeMap<Oid, Self>) -> Vec<(&'a str, &'a str)> {
        let lineage = std::iter::successors(Some(self), |table| all.get(&table.parent?));
        lineage.take(all.len() + 1).map(|table| (&*table.schema, &*table.name)).collect()
    }

    pub fn quoted_schema(&self) -> String {
        quote_ident(&self.schema)
    }

    pub fn quoted(&self) -> String {
        format!("{}.{}", self.quoted_schema(), quote_ident(&self.name))
    }
}

impl std::fmt::Display for Listed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.schema, self.name)
    }
}

pub fn list(database: &ConnInfo) -> Result<BTreeMap<Oid, Listed>> {
    session::open(database)?.simple(TABLES)?.iter().map(Listed::read).collect()
}
