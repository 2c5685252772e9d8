//! Recognises the tables into which pg_repack and pg_squeeze copy another table's rows.
//!
//! To PostgreSQL they are ordinary tables, so only their names tell.

use crate::catalog::Hierarchy;
use crate::wal::Oid;

#[derive(Clone, Copy)]
pub enum Tool {
    /// Makes `repack.table_OID` and `repack.log_OID`.
    Repack,
    /// Makes `tmp_OID` in the schema of the table with that OID.
    Squeeze,
}

/// The tool whose working table this is.
pub fn made_by(tables: &impl Hierarchy, oid: Oid) -> Option<Tool> {
    let (schema, name) = tables.name(oid)?;
    let (prefix, number) = name.split_once('_')?;
    let original = number.parse().ok().filter(|&it| it >= Oid::FIRST_USER && it != oid)?;
    match prefix {
        "table" | "log" if schema == "repack" => Some(Tool::Repack),
        "tmp" if tables.name(original)?.0 == schema => Some(Tool::Squeeze),
        _ => None,
    }
}
