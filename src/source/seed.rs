//! Asks the source which files the shadow needs beyond those with a catalog's number: catalogs that
//! were rewritten before the base backup, and shadow relations.

use std::collections::BTreeMap;

use super::session::{self, ask};
use super::shadow_relations::{self, ShadowRelationFilter, ShadowRelations};
use super::standby::FLUSHED;
use super::writers::wait_for_transactions;
use crate::error::{Context, Result};
use crate::pgwire::{ConnInfo, Connection, PgError};
use crate::pump::Keep;
use crate::wal::{Locator, Lsn, Oid};

/// Whoever may be rewriting a catalog, or creating or moving a database. A transaction keeps its
/// virtual id when it is prepared.
const WRITERS: &str = "
    SELECT DISTINCT virtualtransaction,
           coalesce('process ' || pid, 'a prepared transaction (see pg_prepared_xacts)')
    FROM pg_locks
    WHERE locktype = 'relation' AND granted
      AND (relation < 16384 AND mode = 'AccessExclusiveLock'
           OR relation = 'pg_database'::regclass AND mode = 'RowExclusiveLock')";

/// A connection limit of -2 marks a database that is half dropped.
const DATABASES: &str = "
    SELECT datname, datallowconn, datconnlimit >= 0 FROM pg_database
    WHERE (datallowconn OR datname <> 'template0') AND datconnlimit <> -2";

const REWRITTEN: &str = "
    SELECT c.oid, coalesce(nullif(c.reltablespace, 0), d.dattablespace),
           CASE WHEN c.relisshared THEN 0::oid ELSE d.oid END, file
    FROM pg_class c, pg_relation_filenode(c.oid) file, pg_database d
    WHERE c.oid < 16384 AND file >= 16384 AND d.datname = current_database()";

#[derive(Clone, Debug)]
pub struct Seed {
    /// The catalog files that cannot be told from a user's by their number.
    pub files: Vec<(Locator, Keep)>,
    pub shadow_relations: ShadowRelations,
    /// The source's flush position once they were all read.
    pub as_of: Lsn,
}

/// Call it once the backup's start is known: rewrites that begin later show in the WAL.
pub fn read(
    source: &ConnInfo,
    choice: &ShadowRelationFilter<'_>,
    keep_going: &dyn Fn() -> bool,
) -> Result<Seed> {
    let mut home = session::open(source)?;
    // Their new files may predate the backup's start, and no query sees those until they commit.
    wait_for_transactions(&mut home, WRITERS, "have locked a catalog", keep_going)?;
    let mut files = BTreeMap::from_iter(rewritten(&mut home, keep_going)?);
    let mut unread = Vec::new();
    for row in ask(&mut home, DATABASES, keep_going)? {
        let (name, open, limited) = (session::shared_name(&row, 0), row.flag(1)?, row.flag(2)?);
        if !open {
            unread.push(format!("{name} (it allows no connections)"));
        } else if name != source.database() {
            let mut look = || -> Result<()> {
                match session::open(&source.with_database(&name)) {
                    Ok(mut other) => files.extend(rewritten(&mut other, keep_going)?),
                    Err(error) if refuses_login(&error, limited) => {
                        unread.push(format!("{name} ({error})"));
                    }
                    Err(error) => return Err(error.into()),
                }
                Ok(())
            };
            // Dropping a database can end our session in it. The next login is then refused.
            look().or_else(|_| look()).context(|| format!("in database {name}"))?;
        }
    }
    if !unread.is_empty() {
        tracing::warn!(
            "cannot look into these databases, so do not follow them or copies of them \
             without letting role {} in and running `walpump resync`: {}",
            source.user(),
            unread.join(", ")
        );
    }
    let shadow_relations = shadow_relations::read_after_writers(source, choice, keep_going)?;
    let flushed = ask(&mut home, &format!("SELECT {FLUSHED}"), keep_going)?;
    Ok(Seed {
        files: files.into_iter().collect(),
        shadow_relations,
        as_of: session::first(&flushed)?.get(0)?,
    })
}

/// Each database's OID and default tablespace, by its name.
pub fn database_places(source: &ConnInfo) -> Result<BTreeMap<String, (Oid, Oid)>> {
    let rows =
        session::open(source)?.simple("SELECT datname, oid, dattablespace FROM pg_database")?;
    rows.iter().map(|row| Ok((session::shared_name(row, 0), (row.get(1)?, row.get(2)?)))).collect()
}

fn rewritten(
    database: &mut Connection,
    keep_going: &dyn Fn() -> bool,
) -> Result<Vec<(Locator, Keep)>> {
    let mut files = Vec::new();
    for row in ask(database, REWRITTEN, keep_going)? {
        let (tablespace, database, file) = (row.get(1)?, row.get(2)?, row.get(3)?);
        files.push((Locator { tablespace, database, file }, Keep::of_relation(row.get(0)?)));
    }
    Ok(files)
}

/// The relations that have any of these files now. None, if the database refuses our login.
pub fn relations_of(database: &ConnInfo, files: &[Locator]) -> Result<Vec<(Locator, Oid)>> {
    const RELATION: &str = "SELECT pg_filenode_relation($1, $2)::oid";
    let mut connection = match session::open(database) {
        Err(error) if refuses_login(&error, false) => return Ok(Vec::new()),
        opened => opened?,
    };
    let mut relations = Vec::new();
    for &file in files {
        let rows =
            connection.query(RELATION, &[&file.tablespace.to_string(), &file.file.to_string()])?;
        relations.extend(session::first(&rows)?.opt(0)?.map(|relation| (file, relation)));
    }
    Ok(relations)
}

/// Whether a refusal is about this database, rather than a passing state of the server.
fn refuses_login(error: &PgError, has_connection_limit: bool) -> bool {
    match error.sqlstate() {
        None => matches!(error, PgError::Auth(_)),
        Some("53300") => has_connection_limit,
        // Connection failures, exhausted resources and shutdowns.
        Some(sqlstate) => !["08", "53", "57"].iter().any(|class| sqlstate.starts_with(class)),
    }
}
