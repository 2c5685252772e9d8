//! Reads descriptors from the shadow's catalog, while its replay is parked.
//!
//! The server's caches know only committed state, so statements select plain columns.

mod encoding;
mod missing;
mod reading;
mod relations;
mod row;
mod types;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::sync::Arc;

use self::reading::Reading;
use self::row::{name, only, shared_name};
use crate::catalog::{
    Catalog, Change, Charset, Database, Object, ObjectId, RelationKind, ReplicationOrigin, Wanted,
};
use crate::pgwire::{Connection, PgError, Row};
use crate::shadow::Module;
use crate::wal::{Lsn, Major, Oid, Xid};

/// Leaves the planner only index scans, whatever the statistics say, and plans each statement once.
/// Printing a shadow relation's row type takes its lock, which parked replay would never release.
const SETTINGS: &str = "SET statement_timeout = '60s'; SET plan_cache_mode = force_generic_plan;
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_indexonlyscan = off;
    SET enable_memoize = off; SET lock_timeout = '1s'";
/// Gives replay's position and names the writers.
const PREAMBLE: &str = "SELECT pg_last_wal_replay_lsn(), set_config('walpump.xids', $1, true)";
const SCHEMAS: &str = "SELECT oid, nspname FROM pg_namespace WHERE oid = ANY ($1)";
/// A TOAST table or an index can change by itself, and no invalidation then names its table.
const OWNERS: &str = "SELECT refobjid FROM pg_depend
    WHERE classid = 1259 AND objid = ANY ($1) AND deptype = 'i' AND refobjid >= 16384
    AND (SELECT relkind = 't' AND relpersistence = 'p' FROM pg_class WHERE oid = objid)
    UNION ALL SELECT indrelid FROM pg_index
    WHERE indexrelid = ANY ($1) AND (indisprimary OR indisreplident) AND indrelid >= 16384
    AND (SELECT relkind <> 't' AND relpersistence = 'p' FROM pg_class WHERE oid = indrelid)";
const DATABASE: &str = "SELECT oid, datname, dattablespace, getdatabaseencoding(),
    current_setting('server_version_num')::int / 10000
    FROM pg_database WHERE datname = current_database()";
const ORIGINS: &str = "SELECT roident, roname, xmin FROM pg_replication_origin ORDER BY roident";

/// More would keep all their rows in memory at once, and could outlast the statement timeout.
const TABLES_PER_ROUND_TRIP: usize = 200;
const PG_CATALOG: Oid = Oid(11);
/// Types below this are compiled into the server.
const FIRST_UNPINNED: Oid = Oid(10000);

/// One session in one database of the shadow.
pub struct Capture {
    connection: Connection,
    has_module: bool,
    /// That of the text which the session gets.
    charset: Option<Arc<Charset>>,
    database: Option<Database>,
    builtins: BTreeMap<ObjectId, Object>,
    /// Where replay must stand. The next read checks that once: replay has no WAL to go further.
    pub parked_at: Option<Lsn>,
}

impl Capture {
    pub fn new(mut connection: Connection, module: Option<&Module>) -> Result<Self, PgError> {
        connection.simple(SETTINGS)?;
        if let Some(module) = module {
            module.load(&mut connection)?;
            connection.simple("SET walpump.raw_arrays = on")?;
        }
        let has_module = module.is_some();
        Ok(Self {
            connection,
            has_module,
            charset: None,
            database: None,
            builtins: BTreeMap::new(),
            parked_at: None,
        })
    }

    /// The committed tables of one of the source's databases, from a session that gets UTF-8.
    pub fn read_source(connection: Connection) -> Result<Catalog, PgError> {
        let mut capture = Self::new(connection, None)?;
        capture.charset = Some(Arc::new(Charset::Utf8));
        let mut catalog = Catalog::new(capture.database()?);
        capture.read_all()?.into_iter().for_each(|change| _ = catalog.apply(change));
        Ok(catalog)
    }

    /// An encoding with no way to UTF-8 is an error with SQLSTATE 0A000.
    pub fn database(&mut self) -> Result<Database, PgError> {
        let row = only(self.connection.query(DATABASE, &[])?)?;
        let charset = match &self.charset {
            Some(known) => known.clone(),
            None => Arc::new(encoding::charset(&mut self.connection, &row.get::<String>(3)?)?),
        };
        self.charset = Some(charset.clone());
        let name = shared_name(&row, 1, &charset);
        let major = Major::from_number(row.get(4)?);
        let major =
            major.ok_or_else(|| PgError::Protocol("the shadow's version is unknown".into()))?;
        let database = Database {
            oid: row.get(0)?,
            name,
            major,
            tablespace: row.get(2)?,
            charset,
            money_decimals: Default::default(),
            has_current_descriptors: true,
        };
        Ok(self.database.insert(database).clone())
    }

    /// The cluster's committed replication origins, in the order of their ids.
    pub fn origins(&mut self) -> Result<Vec<ReplicationOrigin>, PgError> {
        let charset = self.database.clone().map_or_else(|| self.database(), Ok)?.charset;
        // With no statements, this only checks where replay stands.
        self.select([], "")?;
        let origin = |row: &Row| {
            let name = shared_name(row, 1, &charset).into();
            Ok(ReplicationOrigin { id: row.get(0)?, name, created_by: row.get(2)? })
        };
        self.connection.query(ORIGINS, &[])?.iter().map(origin).collect()
    }

    /// Above every xid that the shadow has replayed.
    pub fn next_xid(&mut self) -> Result<Xid, PgError> {
        // Without an xid of its own, a transaction measures age from the next one.
        let age = only(self.connection.query("SELECT age('3'::xid)", &[])?)?.get(0)?;
        Ok(Xid(3u32.wrapping_add_signed(age)))
    }

    /// Every committed table, materialized view and partitioned table that is neither temporary
    /// nor a system catalog, and all that they reach.
    pub fn read_all(&mut self) -> Result<Vec<Change>, PgError> {
        let rows = self.connection.query(relations::CANDIDATES, &[])?;
        let tables = rows.iter().map(|row| row.get(0)).collect::<Result<_, _>>()?;
        self.read(&Wanted { tables, ..Wanted::default() }, &[])
    }

    /// What is wanted and all that it reaches, as committed transactions and `writers` have left
    /// it. Any `writers` need the module.
    pub fn read(&mut self, wanted: &Wanted, writers: &[Xid]) -> Result<Vec<Change>, PgError> {
        if !writers.is_empty() && !self.has_module {
            return Err(PgError::Protocol("reading uncommitted DDL needs the module".into()));
        }
        let mut reading = Reading {
            database: self.database.clone().map_or_else(|| self.database(), Ok)?,
            writers: join(writers),
            found: BTreeMap::new(),
            unread_missing: Vec::new(),
        };
        let mut pieces = wanted.tables.chunks(TABLES_PER_ROUND_TRIP).map(<[Oid]>::to_vec);
        let (objects, labels) = (wanted.objects.clone(), wanted.labels.clone());
        let first = Wanted { tables: pieces.next().unwrap_or_default(), objects, labels };
        let mut next = self.read_level(&first, &mut reading)?;
        for tables in pieces {
            next.extend(self.read_level(&Wanted { tables, ..Wanted::default() }, &mut reading)?);
        }
        while let Some(objects) = self.still_to_read(next, &mut reading) {
            next = self.read_level(&Wanted { objects, ..Wanted::default() }, &mut reading)?;
        }
        missing::read_printed(&mut self.connection, &mut reading)?;
        Ok(reading.found.into_iter().collect())
    }

    /// Takes what it can of `next` from the built-in objects, and returns the rest, if any.
    fn still_to_read(
        &self,
        mut next: Vec<ObjectId>,
        reading: &mut Reading,
    ) -> Option<Vec<ObjectId>> {
        let mut rest = BTreeSet::new();
        while let Some(id) = next.pop() {
            if reading.found.contains_key(&id) {
                continue;
            }
            if let Some(builtin) = self.builtins.get(&id) {
                next.extend(builtin.references());
                reading.found.insert(id, Some(builtin.clone()));
            } else {
                rest.insert(id);
            }
        }
        (!rest.is_empty()).then(|| rest.into_iter().collect())
    }

    /// One round trip. Returns the objects that its results refer to.
    fn read_level(
        &mut self,
        wanted: &Wanted,
        reading: &mut Reading,
    ) -> Result<Vec<ObjectId>, PgError> {
        let (mut relations, mut types, mut schemas) = (wanted.tables.clone(), vec![], vec![]);
        for &id in &wanted.objects {
            reading.found.insert(id, None);
            match id {
                ObjectId::Relation(oid) => relations.push(oid),
                ObjectId::Type(oid) => types.push(oid),
                ObjectId::Schema(oid) => schemas.push(oid),
            }
        }
        let columns = if self.has_module { relations::COLUMNS } else { relations::PLAIN_COLUMNS };
        let statements = [
            (relations::CLASSES, &relations),
            (relations::KEYS, &relations),
            (columns, &relations),
            (types::TYPES, &types),
            (types::LABELS, &types),
            (types::TYPES_OF_LABELS, &wanted.labels),
            (SCHEMAS, &schemas),
            (OWNERS, &wanted.tables),
            (relations::CHILDREN_OF_COLUMNLESS, &relations),
        ];
        let [classes, keys, columns, types, labels, labelled, schemas, owners, children] =
            self.select(statements, &reading.writers)?;

        let (charset, mut read) = (&reading.database.charset, Vec::new());
        let (keys, columns, labels) = (by_owner(keys)?, by_owner(columns)?, by_owner(labels)?);
        let mut homes: Vec<_> = schemas.iter().map(|row| (row, 0)).collect();
        for row in &classes {
            let oid = row.get(0)?;
            let (id, columns) = (ObjectId::Relation(oid), owned(&columns, oid));
            let relation = relations::parse(row, owned(&keys, oid), columns, &reading.database)?;
            if relation.kind != RelationKind::RowType || reading.found.contains_key(&id) {
                let unread = relations::unread_missing(columns)?;
                reading.unread_missing.extend(unread.into_iter().map(|number| (oid, number)));
                read.push((id, Object::Relation(relation.into())));
                homes.push((row, 1));
            }
        }
        for row in &types {
            let oid = row.get(0)?;
            let type_ = types::parse(row, owned(&labels, oid), charset)?;
            read.push((ObjectId::Type(oid), Object::Type(type_.into())));
            homes.push((row, 1));
        }
        // Relations and types come with their schema's OID and name, which saves a round trip.
        for (row, at) in homes {
            read.push((ObjectId::Schema(row.get(at)?), Object::Schema(name(row, at + 1, charset))));
        }

        let labelled = labelled.iter().map(|row| row.get(0).map(ObjectId::Type));
        let tables = owners.iter().chain(&children).map(|row| row.get(0).map(ObjectId::Relation));
        let mut next = labelled.chain(tables).collect::<Result<Vec<_>, _>>()?;
        for (id, object) in read {
            next.extend(object.references());
            if is_builtin(id) {
                self.builtins.insert(id, object.clone());
            }
            reading.found.insert(id, Some(object));
        }
        Ok(next)
    }

    /// Runs each statement that has any OIDs for its one parameter, all in one transaction.
    fn select<const N: usize>(
        &mut self,
        statements: [(&str, &Vec<Oid>); N],
        writers: &str,
    ) -> Result<[Vec<Row>; N], PgError> {
        let needed = statements.iter().filter(|(_, oids)| !oids.is_empty());
        let arrays: Vec<_> =
            needed.map(|&(sql, oids)| (sql, format!("{{{}}}", join(oids)))).collect();
        let parked_at = self.parked_at.take();
        let preamble =
            (parked_at.is_some() || !writers.is_empty()).then_some((PREAMBLE, [writers]));
        let bound: Vec<_> = preamble
            .into_iter()
            .chain(arrays.iter().map(|(sql, oids)| (*sql, [&**oids])))
            .collect();
        let queries: Vec<_> = bound.iter().map(|(sql, values)| (*sql, &values[..])).collect();
        let mut results = self.connection.pipeline(&queries)?.into_iter();
        let position = preamble.and_then(|_| results.next());
        if let Some(expected) = parked_at {
            let found: Lsn = only(position.unwrap_or_default())?.get(0)?;
            if found != expected {
                let moved = format!("replay stands at {found}, and not at {expected}");
                return Err(std::io::Error::other(moved).into());
            }
        }
        Ok(statements.map(|(_, oids)| match oids.is_empty() {
            true => Vec::new(),
            false => results.next().unwrap_or_default(),
        }))
    }
}

fn is_builtin(id: ObjectId) -> bool {
    matches!(id, ObjectId::Type(oid) if oid < FIRST_UNPINNED) || id == ObjectId::Schema(PG_CATALOG)
}

fn join(items: &[impl Display]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}

/// Groups rows by the OID in their first column.
fn by_owner(rows: Vec<Row>) -> Result<BTreeMap<Oid, Vec<Row>>, PgError> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for row in rows {
        groups.entry(row.get(0)?).or_default().push(row);
    }
    Ok(groups)
}

fn owned(groups: &BTreeMap<Oid, Vec<Row>>, owner: Oid) -> &[Row] {
    groups.get(&owner).map_or(&[], Vec::as_slice)
}
