//! Keeps the descriptor log's decimals for `money` equal to the source's.
//!
//! When the locale changes, the same stored numbers mean other amounts, in old rows too.

use std::collections::BTreeMap;
use std::path::Path;

use crate::catalog::{Catalog, DescriptorLog, MoneyDecimals, ObjectId};
use crate::decode::TableId;
use crate::error::Result;
use crate::state::request_reload;
use crate::wal::Oid;

const MONEY: Oid = Oid(790);

pub type Decimals = BTreeMap<Oid, MoneyDecimals>;

pub fn is_used(log: &DescriptorLog) -> bool {
    log.head().catalogs.databases.values().any(|it| it.catalog.type_(MONEY).is_some())
}

fn is_outdated(catalog: &Catalog, source: &Decimals) -> bool {
    source.get(&catalog.database.oid).is_some_and(|&it| it != catalog.database.money_decimals)
}

pub fn has_changed(log: &DescriptorLog, source: &Decimals) -> bool {
    log.head().catalogs.databases.values().any(|it| is_outdated(&it.catalog, source))
}

/// Asks for a reload of each table whose amounts now print differently, then corrects the log.
pub fn adopt(state_dir: &Path, log: &mut DescriptorLog, source: &Decimals) -> Result<()> {
    if !has_changed(log, source) {
        return Ok(());
    }
    for (&database, followed) in &log.head().catalogs.databases {
        let catalog = &followed.catalog;
        if is_outdated(catalog, source) {
            let users = catalog.dependents(&[ObjectId::Type(MONEY)]);
            for oid in users.into_iter().filter_map(ObjectId::relation) {
                request_reload(state_dir, TableId { database, oid })?;
            }
            tracing::info!(
                "lc_monetary gives database {} another number of decimals. Its tables \
                 with money are loaded again",
                catalog.database.name
            );
        }
    }
    log.amend_databases(|database| {
        if let Some(&decimals) = source.get(&database.oid) {
            database.money_decimals = decimals;
        }
    })
}
