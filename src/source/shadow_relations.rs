//! Asks the source which relations and files belong to the tables that the shadow is to keep.

use std::collections::BTreeSet;

use super::session::{self, ask};
use super::writers::wait_for_transactions;
use crate::error::{Context, Error, Result};
use crate::pgwire::{ConnInfo, Connection};
use crate::wal::{Locator, Oid};

const TABLES: &str = "
    SELECT c.oid, nspname, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE c.oid >= 16384 AND relkind IN ('r', 'm', 'p') AND relpersistence <> 't'";

/// One statement, so that it sees a rewrite whole or not at all.
const FAMILIES: &str = "
    WITH RECURSIVE tables AS (
        SELECT unnest(:oids) AS oid
        UNION SELECT inhrelid FROM tables JOIN pg_inherits ON inhparent = tables.oid
            JOIN pg_class c ON c.oid = inhrelid AND relispartition
    ), heaps AS (
        SELECT oid FROM tables UNION SELECT reltoastrelid FROM tables JOIN pg_class USING (oid)
    ), family AS (
        SELECT oid FROM heaps UNION SELECT indexrelid FROM heaps JOIN pg_index ON indrelid = oid
    )
    SELECT c.oid, coalesce(nullif(reltablespace, 0), dattablespace), d.oid, relfilenode,
           relpersistence = 'u' AND relkind = 'r', c.oid::regclass
    FROM family JOIN pg_class c USING (oid), pg_database d WHERE datname = current_database()";

/// Whoever uses one of the relations, and has made or is about to make a file.
const WRITERS: &str = "
    SELECT virtualtransaction,
           coalesce('process ' || min(pid), 'a prepared transaction (see pg_prepared_xacts)')
    FROM pg_locks JOIN pg_database d ON d.oid = database AND datname = current_database()
    WHERE locktype = 'relation' AND granted
    GROUP BY virtualtransaction
    HAVING bool_or(relation = ANY (:oids))
       AND bool_or(mode = 'AccessExclusiveLock'
                   OR relation = 'pg_class'::regclass AND mode = 'RowExclusiveLock')";

/// The tables that are asked for.
pub struct ShadowRelationFilter<'a> {
    pub databases: &'a [String],
    /// Whether the table with this schema and name is wanted.
    pub chooses: &'a dyn Fn(&str, &str) -> bool,
}

impl ShadowRelationFilter<'_> {
    pub const NONE: Self = Self { databases: &[], chooses: &|_, _| false };
}

/// The chosen tables with their partitions, TOAST and indexes.
#[derive(Clone, Debug, Default)]
pub struct ShadowRelations {
    /// Each with its database first.
    pub relations: BTreeSet<(Oid, Oid)>,
    pub files: Vec<Locator>,
}

/// Refuses a choice that cannot be kept. It does not wait for open transactions.
pub fn check(
    source: &ConnInfo,
    choice: &ShadowRelationFilter<'_>,
    keep_going: &dyn Fn() -> bool,
) -> Result<()> {
    in_each_database(source, choice, |database| read(database, choice, keep_going).map(drop))
}

/// Call it once the backup's start is known: files that are made later show in the WAL.
pub(super) fn read_after_writers(
    source: &ConnInfo,
    choice: &ShadowRelationFilter<'_>,
    keep_going: &dyn Fn() -> bool,
) -> Result<ShadowRelations> {
    let mut all = ShadowRelations::default();
    in_each_database(source, choice, |database| {
        let before = read(database, choice, keep_going)?;
        let writers = with_oids(WRITERS, before.relations.iter().map(|&(_, oid)| oid));
        wait_for_transactions(database, &writers, "are changing a shadow relation", keep_going)?;
        let after = read(database, choice, keep_going)?;
        all.relations.extend(after.relations);
        all.files.extend(after.files);
        Ok(())
    })?;
    Ok(all)
}

fn in_each_database(
    source: &ConnInfo,
    choice: &ShadowRelationFilter<'_>,
    mut visit: impl FnMut(&mut Connection) -> Result<()>,
) -> Result<()> {
    choice.databases.iter().try_for_each(|name| {
        let within = || format!("in database {name}");
        visit(&mut session::open(&source.with_database(name)).context(within)?).context(within)
    })
}

fn read(
    database: &mut Connection,
    choice: &ShadowRelationFilter<'_>,
    keep_going: &dyn Fn() -> bool,
) -> Result<ShadowRelations> {
    let mut tables = Vec::new();
    for row in ask(database, TABLES, keep_going)? {
        if (choice.chooses)(&session::shared_name(&row, 1), &session::shared_name(&row, 2)) {
            tables.push(row.get(0)?);
        }
    }
    let mut chosen = ShadowRelations::default();
    for row in ask(database, &with_oids(FAMILIES, tables.into_iter()), keep_going)? {
        if row.flag(4)? {
            return Err(Error::usage(format!(
                "--shadow-rel chooses {}, which is unlogged, so its rows are not in the WAL. \
                 Narrow the pattern, or run ALTER TABLE ... SET LOGGED",
                session::shared_name(&row, 5)
            )));
        }
        let locator = Locator { tablespace: row.get(1)?, database: row.get(2)?, file: row.get(3)? };
        chosen.relations.insert((locator.database, row.get(0)?));
        chosen.files.extend(locator.file.is_some().then_some(locator));
    }
    Ok(chosen)
}

fn with_oids(sql: &str, oids: impl Iterator<Item = Oid>) -> String {
    let list = oids.map(|oid| oid.to_string()).collect::<Vec<_>>().join(",");
    sql.replace(":oids", &format!("'{{{list}}}'::oid[]"))
}
