//! The names of replication origins at each position of WAL.
//!
//! A record has only its origin's id, which the next origin takes as soon as one is dropped. So
//! `pg_replication_origin` is read after each commit that changes it, and the readings are logged.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::wal::frame::Span;
use crate::wal::{Lsn, OriginId, Xid};

/// A row of `pg_replication_origin`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicationOrigin {
    pub id: OriginId,
    pub name: Arc<str>,
    pub created_by: Xid,
}

/// All origins, as they are from `at` until the next reading.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OriginReading {
    pub at: Lsn,
    /// In the order of their ids. `None` if the shadow could not be read.
    pub origins: Option<Vec<ReplicationOrigin>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OriginName {
    Named(Arc<str>),
    /// No committed origin has the id. A session keeps one whose creation was rolled back.
    Nameless,
    /// The log cannot tell.
    Unknown,
}

/// Oldest first.
#[derive(Clone, Debug, Default)]
pub struct OriginHistory(Vec<OriginReading>);

fn find(origins: &[ReplicationOrigin], id: OriginId) -> Option<&ReplicationOrigin> {
    origins.binary_search_by_key(&id, |origin| origin.id).ok().map(|index| &origins[index])
}

impl OriginHistory {
    pub fn push(&mut self, reading: OriginReading) {
        self.0.push(reading);
    }

    /// The position of the last reading. A log of version 0.1.0 has none.
    pub fn last_read_at(&self) -> Option<Lsn> {
        self.0.last().map(|reading| reading.at)
    }

    /// Whether the last reading failed.
    pub fn is_outdated(&self) -> bool {
        self.0.last().is_some_and(|reading| reading.origins.is_none())
    }

    /// Keeps the reading that is in force at `lsn`, and all later ones.
    pub fn forget_before(&mut self, lsn: Lsn) {
        self.0.drain(..self.0.partition_point(|reading| reading.at <= lsn).saturating_sub(1));
    }

    pub fn readings(&self) -> &[OriginReading] {
        &self.0
    }

    /// The committed name of `id` at `lsn`, where transaction `xid` uses it.
    pub fn name_at(&self, id: OriginId, lsn: Lsn, xid: Xid) -> OriginName {
        let named = |origin: &ReplicationOrigin| OriginName::Named(Arc::clone(&origin.name));
        let (past, later) = self.0.split_at(self.0.partition_point(|reading| reading.at <= lsn));
        if let Some(origins) = past.last().and_then(|reading| reading.origins.as_ref()) {
            return find(origins, id).map_or(OriginName::Nameless, named);
        }
        // Nothing was read there. A later reading serves, if its origin is as old as the transaction.
        let origins = later.iter().find_map(|reading| reading.origins.as_ref());
        let is_older = |it: &&ReplicationOrigin| xid.is_some() && !xid.precedes(it.created_by);
        origins.and_then(|it| find(it, id)).filter(is_older).map_or(OriginName::Unknown, named)
    }

    /// Like [`Self::name_at`], for a record of a transaction that may itself have created the origin.
    pub fn name_inside(&self, id: OriginId, lsn: Lsn, xid: Xid, commit: Span) -> OriginName {
        let committed = self.name_at(id, lsn, xid);
        match [commit.start, commit.end].map(|lsn| self.name_at(id, lsn, xid)) {
            [OriginName::Nameless, created] if committed == OriginName::Nameless => created,
            // The transaction gave the id to another origin, either before the record or after it.
            [before, after @ OriginName::Named(_)] if before != after => OriginName::Unknown,
            _ => committed,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: OriginId = OriginId(1);

    fn history(readings: &[(u64, Option<&str>)]) -> OriginHistory {
        let reading = |&(at, name): &(u64, Option<&str>)| {
            let origin = |name: &str| ReplicationOrigin {
                id: ID,
                name: name.into(),
                created_by: Xid(at as u32),
            };
            let origins = name.map(|it| Vec::from_iter((!it.is_empty()).then(|| origin(it))));
            OriginReading { at: Lsn(at), origins }
        };
        OriginHistory(readings.iter().map(reading).collect())
    }

    fn named(name: &str) -> OriginName {
        OriginName::Named(name.into())
    }

    #[test]
    fn an_id_has_the_name_that_it_had_at_the_position_also_after_compaction() {
        let mut history = history(&[(10, Some("a")), (20, Some("")), (30, Some("b"))]);
        let names = |it: &OriginHistory| [19, 20, 30].map(|at| it.name_at(ID, Lsn(at), Xid(5)));
        assert_eq!(names(&history), [named("a"), OriginName::Nameless, named("b")]);
        history.forget_before(Lsn(19));
        assert_eq!(names(&history), [named("a"), OriginName::Nameless, named("b")]);
        history.forget_before(Lsn(20));
        assert_eq!(history.readings().len(), 2);
    }

    #[test]
    fn a_later_reading_names_only_an_origin_that_is_as_old_as_the_transaction() {
        let history = history(&[(10, Some("a")), (20, None), (30, Some("b"))]);
        assert_eq!(history.name_at(ID, Lsn(5), Xid(11)), named("a"));
        assert_eq!(history.name_at(ID, Lsn(25), Xid(31)), named("b"));
        for xid in [Xid(29), Xid::NONE] {
            assert_eq!(history.name_at(ID, Lsn(25), xid), OriginName::Unknown);
        }
    }

    #[test]
    fn a_record_is_named_by_its_own_commit_and_by_no_other() {
        let history = history(&[(10, Some("")), (20, Some("a")), (30, Some("b")), (40, Some(""))]);
        let name = |lsn, end| {
            history.name_inside(ID, Lsn(lsn), Xid(5), Span { start: Lsn(end - 2), end: Lsn(end) })
        };
        assert_eq!([name(15, 20), name(25, 35), name(35, 40)], ["a", "a", "b"].map(named));
        assert_eq!([name(15, 25), name(25, 30)], [OriginName::Nameless, OriginName::Unknown]);
    }
}
