//! Whether the role may read single files, and what a first start costs if it may not.

use indicatif::HumanBytes;

use super::files::{FUNCTIONS, login};
use crate::error::Result;
use crate::pgwire::{ConnInfo, Connection, quote_ident};
use crate::source::session;

const DENIED: &str = "
    SELECT name FROM json_array_elements_text($1::json) name
    WHERE NOT has_function_privilege(name, 'EXECUTE')";

/// A role may measure the databases that it may enter, and its own database's tablespace.
const SIZE: &str = "
    SELECT greatest(
               sum(pg_database_size(oid)) FILTER (WHERE is_open),
               sum(pg_tablespace_size(dattablespace)) FILTER (WHERE datname = current_database())),
           bool_and(is_open)
    FROM pg_database, has_database_privilege(oid, 'CONNECT') is_open";

/// A warning, if a first start would have to take a base backup of the whole cluster.
pub fn whole_cluster_warning(source: &ConnInfo) -> Result<Option<String>> {
    let mut connection = session::open(&login(source))?;
    let denied = connection.query(DENIED, &[&serde_json::json!(FUNCTIONS).to_string()])?;
    if denied.is_empty() {
        return Ok(None);
    }
    let (role, database) = (source.user(), source.database());
    // Advice is no reason to fail, as it might when a database is dropped meanwhile.
    let size = cluster_size(&mut connection).unwrap_or_else(|_| "of unknown size".into());
    let mut warning = format!(
        "role {role} has no access to single files, so the first start reads a base backup of the \
         whole cluster, {size}, and keeps only the catalogs. To have it read just those, run this \
         on the primary, in database {database}:"
    );
    for row in denied {
        let (function, role): (String, _) = (row.get(0)?, quote_ident(role));
        warning += &format!("\n    GRANT EXECUTE ON FUNCTION pg_catalog.{function} TO {role};");
    }
    Ok(Some(warning))
}

fn cluster_size(connection: &mut Connection) -> Result<String> {
    let rows = connection.simple(SIZE)?;
    let row = session::first(&rows)?;
    Ok(format!("{} {}", if row.flag(1)? { "about" } else { "at least" }, HumanBytes(row.get(0)?)))
}
