//! What a subscription's position and the descriptor log say of its tables.

use super::report::{Attention, Reason};
use crate::catalog::{Catalogs, Entry, Followed};
use crate::decode::{Table, TableId};
use crate::resolve::is_visible;
use crate::sink::RowMatching;
use crate::subscribe::{Resume, TableState};
use crate::wal::Oid;

pub(super) struct Tables {
    pub attention: Vec<Attention>,
    /// Named databases that the log has not met.
    pub pending: Vec<String>,
    /// The checkpoint has every table that the first load is to read.
    pub is_enrolled: bool,
}

impl Tables {
    /// `requested` are the tables that `walpump reload` has named since the checkpoint.
    pub fn read(
        entries: &[Entry],
        resume: &Resume,
        awaited: &[String],
        requested: &[TableId],
        error: &str,
        row_matching: RowMatching,
    ) -> Self {
        let mut catalogs = Catalogs::default();
        let delivered = entries.iter().take_while(|entry| entry.at <= resume.delivered);
        delivered.for_each(|entry| catalogs.apply(entry.clone()));
        let mut attention = Vec::new();
        for id in resume.roster.tables.iter() {
            let Some(followed) = catalogs.databases.get(&id.database) else { continue };
            let catalog = &followed.catalog;
            let Some(relation) = catalog.relation(id.oid).filter(|it| is_visible(it)) else {
                continue;
            };
            let table =
                format!("{}.{}", catalog.schema(relation.schema).unwrap_or("?"), relation.name);
            let state = resume.roster.unsynced.get(id);
            let failure = state.and_then(TableState::failure).map(String::from);
            let problem =
                Table::build(catalog, id.oid).ok().and_then(|it| row_matching.problem(&it));
            let reasons = [
                (Reason::LastError, names(error, &table), None),
                (Reason::Suspended, failure.is_some(), failure),
                (Reason::AwaitingLoad, state.is_some() || requested.contains(id), None),
                (Reason::NoReplicaIdentity, problem.is_some(), problem.map(|it| it.to_string())),
            ];
            for (reason, _, advice) in reasons.into_iter().filter(|&(_, applies, _)| applies) {
                let (database, table) = (catalog.database.name.clone(), table.clone());
                attention.push(Attention { database, table, reason, advice });
            }
        }
        let databases = || catalogs.databases.values();
        let is_pending = |name: &&String| databases().all(|it| it.catalog.database.name != **name);
        // A database's start reaches the log before a checkpoint has its tables.
        let is_enrolled = |(&database, followed): (&Oid, &Followed)| {
            let (catalog, roster) = (&followed.catalog, &resume.roster);
            let mut stored = catalog.relations().filter(|(_, it)| is_visible(it));
            followed.start.is_some()
                && stored.all(|(oid, _)| {
                    roster.tables.contains(&TableId { database, oid })
                        || !roster.wants(catalog, oid)
                })
        };
        Self {
            attention,
            pending: awaited.iter().filter(is_pending).cloned().collect(),
            is_enrolled: databases().next().is_some() && catalogs.databases.iter().all(is_enrolled),
        }
    }
}

/// Whether `message` has the whole of this name, quoted or not.
fn names(message: &str, table: &str) -> bool {
    let message = message.replace('"', "");
    let in_name = |c: char| c.is_alphanumeric() || c == '_';
    message.match_indices(table).any(|(at, _)| {
        !message[..at].ends_with(in_name) && !message[at + table.len()..].starts_with(in_name)
    })
}
