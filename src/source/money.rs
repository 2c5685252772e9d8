//! Asks how many decimals `money` has in each database. That is a setting, which WAL does not have.

use std::collections::BTreeMap;

use super::session;
use crate::catalog::MoneyDecimals;
use crate::error::Result;
use crate::pgwire::ConnInfo;
use crate::wal::Oid;

/// What a session gets unless its role says otherwise: the database's setting, or else the server's.
const LOCALES: &str = "
    SELECT d.oid, coalesce(
        (SELECT split_part(setting, '=', 2) FROM pg_db_role_setting, unnest(setconfig) setting
         WHERE setrole = 0 AND setdatabase IN (0, d.oid) AND starts_with(setting, 'lc_monetary=')
         ORDER BY setdatabase DESC LIMIT 1),
        (SELECT setting FROM pg_settings WHERE name = 'lc_monetary'
         AND source IN ('default', 'environment variable', 'configuration file', 'command line')),
        $1)
    FROM pg_database d";

/// `server_locale` stands in where our own session's settings hide the server's.
pub fn decimals(source: &ConnInfo, server_locale: &str) -> Result<BTreeMap<Oid, MoneyDecimals>> {
    const INVALID_PARAMETER_VALUE: &str = "22023";
    let mut connection = session::open(source)?;
    let mut databases = BTreeMap::<String, Vec<Oid>>::new();
    for row in connection.query(LOCALES, &[server_locale])? {
        databases.entry(row.get(1)?).or_default().push(row.get(0)?);
    }
    let mut ask = |locale: &str| {
        let set = ("SELECT set_config('lc_monetary', $1, true)", &[locale][..]);
        connection.pipeline(&[set, ("SELECT scale(0::money::numeric)", &[])])
    };
    let mut decimals = BTreeMap::new();
    for (locale, oids) in databases {
        let results = match ask(&locale) {
            // The server ignores a setting whose locale is no longer installed.
            Err(error) if error.sqlstate() == Some(INVALID_PARAMETER_VALUE) => ask(server_locale)?,
            results => results?,
        };
        let count = MoneyDecimals(session::first(&results.concat()[1..])?.get(0)?);
        decimals.extend(oids.into_iter().map(|oid| (oid, count)));
    }
    Ok(decimals)
}
