//! Reads tables of the source through one SQL snapshot.

mod backends;
mod copy;
mod queue;
mod snapshot;
mod standby_snapshot;

pub use backends::Backends;
pub use copy::{Copied, Select, Selects};
pub use queue::LockQueue;
pub use snapshot::Snapshot;

use self::snapshot::BEGIN;
use super::session::{self, array};
use super::{recent, standby};
use crate::error::{Error, Result};
use crate::pgwire::{ConnInfo, Connection, PgError, Row};
use crate::wal::{Lsn, Oid, Xid};

/// A group of tables shares a snapshot up to this many blocks, going by the planner's estimate.
const GROUP_BLOCKS: u64 = 32 << 10;
const LOCK_NOT_AVAILABLE: &str = "55P03";

const LIST: &str = "
    SELECT oid, oid::regclass, relkind = 'm', greatest(relpages, 0),
           (has_any_column_privilege(oid, 'SELECT') AND NOT has_table_privilege(oid, 'SELECT')) IS TRUE,
           has_column_privilege(oid, -1::int2, 'SELECT') IS TRUE
    FROM pg_class WHERE oid = ANY ($1::oid[]) AND relpersistence = 'p'
    ORDER BY array_position($1::oid[], oid)";

/// Those that have written, or may have, to one of the tables. A lock outlasts its commit record.
const WRITERS: &str = "
    SELECT DISTINCT x.transactionid, coalesce('process ' || x.pid, 'prepared')
    FROM (SELECT * FROM pg_locks) t JOIN pg_locks x USING (virtualtransaction)
    WHERE t.locktype = 'relation' AND t.relation = ANY ($1::oid[]) AND t.granted
      AND t.database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND t.mode IN ('RowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')
      AND x.locktype = 'transactionid' AND x.mode = 'ExclusiveLock'
      AND NOT EXISTS (SELECT FROM pg_locks o WHERE o.virtualtransaction = x.virtualtransaction
                      AND o.mode = 'ExclusiveLock' AND o.transactionid = ANY ($2::xid[]))";

/// The functions see the present, and the columns see the snapshot.
const DESCRIBE: &str = "
    SELECT c.oid::regclass, c.relfilenode, c.relfilenode = pg_relation_filenode(c.oid),
           c.relispopulated, pg_relation_size(c.oid) / 8192,
           array_to_string(ARRAY(SELECT atttypid FROM pg_attribute
                                 WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum), ' ')
    FROM unnest($1::oid[]) WITH ORDINALITY u (oid, place) JOIN pg_class c USING (oid) ORDER BY place";

#[derive(Clone, Debug, Default)]
pub struct SourceTable {
    pub oid: Oid,
    /// Qualified and quoted.
    pub name: String,
    is_view: bool,
    /// Whether the leader can take the lock before its snapshot. LOCK takes no materialized view, and
    /// is not covered by grants on columns. On a standby, a snapshot can take several transactions.
    may_lock: bool,
    /// Otherwise the table cannot be read in ranges of blocks, and its rows get no tuple ids.
    pub may_read_ctid: bool,
    /// The rest is known once the snapshot is taken.
    pub file: Oid,
    /// By column number, with [`Oid::NONE`] for a dropped column.
    pub types: Vec<Oid>,
    /// Zero for a materialized view that is not populated.
    pub blocks: u32,
}

pub struct Reading {
    pub backends: Backends,
    leader: Connection,
    pub tables: Vec<SourceTable>,
    is_standby: bool,
    /// The name under which other sessions can share the snapshot, if they can.
    exported: Option<String>,
    /// Holds the locks that the leader cannot take until it has its snapshot.
    lock_holder: Option<Connection>,
}

fn changed() -> Error {
    Error::retry("a table was altered on the source just before its snapshot")
}

impl Reading {
    /// Each takes a lock on the source, and the source's lock table is shared.
    pub const MOST_TABLES: usize = 50;

    /// Takes as many of `oids`, from the front, as make a group. Tables that are gone are left out.
    ///
    /// A standby must first replay WAL `up_to` a position. Here and below, `waiting` is told what is
    /// being waited for, and may end the wait with an error.
    pub fn open(
        source: &ConnInfo,
        oids: &[Oid],
        up_to: Lsn,
        waiting: impl FnMut(&str) -> Result<()>,
    ) -> Result<Self> {
        let backends = Backends::new(source);
        let mut leader = backends.open_reader()?;
        standby::wait_for_replay(&mut leader, up_to, waiting)?;
        let is_standby = standby::is_standby(&leader);
        let (mut tables, mut blocks) = (Vec::new(), 0);
        for row in leader.query(LIST, &[&array(oids.iter())])? {
            blocks += row.get::<u64>(3)?;
            if blocks > GROUP_BLOCKS && !tables.is_empty() {
                break;
            }
            let (oid, name, is_view) = (row.get(0)?, row.get(1)?, row.flag(2)?);
            let (may_lock, may_read_ctid) =
                (!(is_standby || is_view || row.flag(4)?), row.flag(5)?);
            tables.push(SourceTable {
                oid,
                name,
                is_view,
                may_lock,
                may_read_ctid,
                ..SourceTable::default()
            });
        }
        Ok(Self { backends, leader, tables, is_standby, exported: None, lock_holder: None })
    }

    pub fn lock_queue(&self) -> LockQueue {
        LockQueue::new(self.backends.clone(), self.oids())
    }

    fn oids(&self) -> String {
        array(self.tables.iter().map(|table| table.oid))
    }

    /// Waits, holding no locks, until every commit to the tables that is in WAL now is visible.
    /// `open` transactions are known not to have committed. A standby shows commits as it replays them.
    pub fn wait_out_writers(
        &mut self,
        open: &[Xid],
        mut waiting: impl FnMut(&str) -> Result<()>,
    ) -> Result<()> {
        if self.is_standby {
            return Ok(());
        }
        let parameters = [self.oids(), array(open.iter())];
        let mut writers = || -> Result<Vec<(Xid, String)>> {
            let rows = self.leader.query(WRITERS, &[&parameters[0], &parameters[1]])?;
            rows.iter().map(|row| Ok((row.get(0)?, row.get(1)?))).collect()
        };
        let mut awaited = writers()?;
        while !awaited.is_empty() {
            let names = Vec::from_iter(awaited.iter().map(|(xid, who)| format!("{xid} ({who})")));
            waiting(&format!("transactions to end: {}", names.join(", ")))?;
            std::thread::sleep(session::POLL / 5);
            let still = writers()?;
            awaited.retain(|(xid, _)| still.iter().any(|(writer, _)| writer == xid));
        }
        Ok(())
    }

    /// Keeps the tables from being rewritten, which a snapshot alone would not. It never waits for
    /// one lock while it holds another, as a deadlock could cost the application its transaction.
    pub fn lock(&mut self) -> Result<()> {
        let mut result = self.begin(false);
        if result.as_ref().is_err_and(|error| error.sqlstate() == Some(LOCK_NOT_AVAILABLE)) {
            self.leader.simple("ROLLBACK")?;
            self.tables.truncate(1);
            result = self.begin(true);
        }
        result.map_err(|error| explain(&self.tables[0].name, error))
    }

    fn begin(&mut self, may_wait: bool) -> Result<(), PgError> {
        // A query would fix the leader's snapshot before it had the lock, and a column that was
        // dropped in between would shift the others. A materialized view cannot lose one.
        let queried = self.tables.iter().filter(|table| !table.may_lock && !table.is_view);
        let queries: String = queried.map(|table| table.locking_query() + ";").collect();
        self.lock_holder = None;
        if !queries.is_empty() {
            let timeout = if may_wait { "" } else { "SET lock_timeout = 1;" };
            let holder = self.lock_holder.insert(self.backends.open_reader()?);
            holder.simple(&format!("{BEGIN}; {timeout} {queries}"))?;
        }
        if self.is_standby {
            return Ok(());
        }
        let waiting = if may_wait { "" } else { " NOWAIT" };
        let tables = self.tables.iter().filter(|table| table.may_lock);
        let locks =
            tables.map(|table| format!("; LOCK ONLY {} IN ACCESS SHARE MODE{waiting}", table.name));
        self.leader.simple(&format!("{BEGIN}{}", locks.collect::<String>())).map(|_| ())
    }

    pub fn snapshot(&mut self, waiting: impl FnMut(&str) -> Result<()>) -> Result<Snapshot> {
        let snapshot;
        if self.is_standby {
            snapshot = standby_snapshot::take(&mut self.leader, waiting)?;
            self.exported = standby_snapshot::export(&mut self.leader, &snapshot)?;
        } else {
            let name;
            (snapshot, name) = Snapshot::take(&mut self.leader)?;
            self.exported = Some(name);
        }
        for table in self.tables.iter().filter(|table| !table.may_lock) {
            let locked = self.leader.simple(&table.locking_query());
            locked.map_err(|error| explain(&table.name, error))?;
        }
        self.lock_holder = None;
        let rows = self.leader.query(DESCRIBE, &[&self.oids()])?;
        if rows.len() != self.tables.len() {
            return Err(changed());
        }
        self.tables.iter_mut().zip(&rows).try_for_each(|(table, row)| table.complete(row))?;
        Ok(snapshot)
    }

    /// Lets go of the tables, then waits until no crash can undo a commit that the snapshot saw:
    /// an asynchronous one is visible before it is on disk. A crash meanwhile ends the session.
    pub fn finish(mut self, snapshot_end: Lsn, keep_going: &dyn Fn() -> bool) -> Result<()> {
        let ended = self.leader.simple("COMMIT");
        // A standby replays only what is on disk. All rows are out, so a conflict now costs nothing.
        if self.is_standby {
            return Ok(());
        }
        ended?;
        recent::wait_for_flush(&mut self.leader, snapshot_end, keep_going)
    }
}

impl SourceTable {
    /// Planning takes the lock. It needs a grant on any one column, and does not mind whether a
    /// materialized view is populated.
    fn locking_query(&self) -> String {
        format!("EXPLAIN SELECT FROM ONLY {}", self.name)
    }

    fn complete(&mut self, row: &Row) -> Result<()> {
        if row.get::<String>(0)? != self.name || row.bytes(2) != Some(b"t") {
            return Err(changed());
        }
        self.file = row.get(1)?;
        self.blocks = if row.flag(3)? { row.get(4)? } else { 0 };
        self.types = session::words(row, 5)?;
        Ok(())
    }
}

fn explain(table: &str, error: PgError) -> Error {
    const INSUFFICIENT_PRIVILEGE: &str = "42501";
    const DATA_EXCEPTIONS: &str = "22";
    match error.sqlstate() {
        Some(standby::RECOVERY_CONFLICT) => Error::retry(format!(
            "cannot load {table}: {error}. On the standby, set hot_standby_feedback = on, or raise \
             max_standby_streaming_delay above the time that the reading takes"
        )),
        Some(INSUFFICIENT_PRIVILEGE) => Error::permanent(format!(
            "cannot load the rows that are there: {error}. The role needs SELECT on each table \
             (GRANT pg_read_all_data TO ...) or on each of its columns that no rule excludes, and \
             BYPASSRLS where a table has row security (ALTER ROLE ... BYPASSRLS). Or leave the table out with --exclude-table"
        )),
        Some(state) if state.starts_with(DATA_EXCEPTIONS) => Error::permanent(format!(
            "cannot load {table}: {error}. Correct the value, or leave the table out with --exclude-table"
        )),
        _ => Error::retry(format!("cannot load {table}: {error}")),
    }
}
