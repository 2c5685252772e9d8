//! What a resync asks of a source: where it has come from, and whether its writers have stopped.

use super::session;
use super::standby::{XidRange, is_standby};
use crate::error::Result;
use crate::pgwire::ConnInfo;

/// Whether `pg_upgrade` has made the database, and so has kept OIDs, files and column numbers.
///
/// It sets `relfrozenxid` of every catalog in one UPDATE. Nothing else changes the `pg_class` rows of
/// many catalogs' TOAST tables in one transaction, and `initdb` leaves them with xid 1.
pub fn was_upgraded(database: &ConnInfo) -> Result<bool> {
    const SQL: &str = "SELECT FROM pg_class WHERE relkind = 't' AND oid < 10000 AND xmin <> '1' \
        GROUP BY xmin::text HAVING count(*) > 10";
    Ok(!session::open(database)?.simple(SQL)?.is_empty())
}

/// The transactions that have written in these databases and not ended, each as a clause. Those of
/// autovacuum, which has no user, are left out.
///
/// A standby knows only the oldest, of any database.
pub fn open_writers(source: &ConnInfo, databases: &[String]) -> Result<Vec<String>> {
    const SQL: &str = "
        SELECT database, 'transaction ' || transaction || ' is prepared' FROM pg_prepared_xacts
        UNION ALL SELECT datname, 'transaction ' || backend_xid || ' is open in process ' || pid
        FROM pg_stat_activity WHERE backend_xid IS NOT NULL AND usename IS NOT NULL AND datname IS NOT NULL";
    let mut connection = session::open(source)?;
    if is_standby(&connection) {
        let XidRange { oldest_open, next } = XidRange::read(&mut connection)?;
        let clause = format!("transaction {oldest_open} is open on the primary");
        return Ok(Vec::from_iter(oldest_open.precedes(next).then_some(clause)));
    }
    let rows = connection.simple(SQL)?;
    let followed = rows.iter().filter(|row| databases.contains(&session::shared_name(row, 0)));
    followed.map(|row| Ok(row.get(1)?)).collect()
}
