//! Which databases the names on the command line stand for.

use crate::catalog::{DescriptorLog, Entry, Event};
use crate::error::Result;
use crate::pgwire::ConnInfo;
use crate::wal::Oid;

#[derive(Default)]
pub struct Databases {
    /// Each with the name that it has on the source now.
    pub followed: Vec<(Oid, String)>,
    /// Named, but not created yet.
    pub pending: Vec<String>,
}

impl Databases {
    /// `existing` are the source's. Databases of the log that are not named are detached from it.
    pub fn resolve(
        names: &[String],
        existing: &[(Oid, String)],
        log: &DescriptorLog,
    ) -> Result<Self> {
        let mut head = log.head();
        let mut databases = Self::default();
        for name in names {
            let mut attached = head.catalogs.databases.iter();
            let logged =
                attached.find(|(_, it)| it.catalog.database.name == *name).map(|(&oid, _)| oid);
            let by_oid = existing.iter().find(|&&(oid, _)| Some(oid) == logged);
            let by_name = existing.iter().find(|(_, existing)| existing == name);
            match (logged, by_oid, by_name) {
                // It has been dropped, which the stream will come to.
                (Some(oid), None, _) => databases.followed.push((oid, name.clone())),
                (_, _, Some(found)) | (_, Some(found), _) => databases.followed.push(found.clone()),
                (None, None, None) => databases.pending.push(name.clone()),
            }
        }
        databases.followed.sort();
        databases.followed.dedup();
        for database in Vec::from_iter(head.catalogs.databases.keys().copied()) {
            if !databases.oids().contains(&database) {
                let at = head.covered();
                head.append(Entry { at, database, event: Event::Detached })?;
            }
        }
        Ok(databases)
    }

    pub fn oids(&self) -> Vec<Oid> {
        self.followed.iter().map(|&(oid, _)| oid).collect()
    }
}

/// The database whose tables get no prefix in ClickHouse: the URL's if it is followed, and
/// otherwise the first one `named`.
pub fn home_database(source: &ConnInfo, named: &[String], existing: &[(Oid, String)]) -> Oid {
    let oid = |name: &String| existing.iter().find(|(_, it)| it == name).map(|&(oid, _)| oid);
    let of_url = named.iter().find(|name| *name == source.database());
    of_url.and_then(oid).or_else(|| oid(named.first()?)).unwrap_or_default()
}
