//! The tables that a subscription follows, as the checkpoint stores them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::table_state::TableState;
use super::tids::SinkTids;
use crate::catalog::{Catalog, Hierarchy};
use crate::decode::TableId;
use crate::rules::Bindings;
use crate::selection::{PastMatches, Selection};
use crate::source::reading::Snapshot;
use crate::stored::since;
use crate::wal::{Lsn, Oid, Xid};

/// A table stays in it through renames. A clone shares what has not changed since.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roster {
    /// What the tables were chosen by.
    pub selection: Selection,
    pub tables: Arc<BTreeSet<TableId>>,
    /// The state of each that is not simply streaming.
    pub unsynced: Arc<BTreeMap<TableId, TableState>>,
    /// The commits that made tables stale. They may have locked none of them.
    pub(super) staling_commits: Vec<(Xid, Lsn)>,
    /// Where each table's last load was read, which tells it from any other.
    pub loaded_at: Arc<BTreeMap<TableId, Lsn>>,
    /// Of the loads that have the changes of commits which the stream has yet to pass.
    pub(super) load_snapshots: Arc<BTreeMap<TableId, Arc<Snapshot>>>,
    #[serde(deserialize_with = "since::<2, _, _>")]
    pub(super) past_matches: PastMatches,
    /// The tables that `--skip-origin` has left out changes of, and that so may differ from the source.
    #[serde(deserialize_with = "since::<3, _, _>")]
    pub with_skipped_origin: Arc<BTreeSet<TableId>>,
    /// What the sink's rows were withheld by.
    #[serde(deserialize_with = "since::<3, _, _>")]
    pub rules: Bindings,
    /// A table that is not listed has stale ids.
    #[serde(deserialize_with = "since::<3, _, _>")]
    tids: Arc<BTreeMap<TableId, SinkTids>>,
}

impl Roster {
    /// `None` if the table is not followed.
    pub fn state(&self, id: TableId) -> Option<&TableState> {
        self.tables.contains(&id).then(|| self.unsynced.get(&id).unwrap_or(&TableState::Streaming))
    }

    pub(super) fn set_state(&mut self, id: TableId, state: Option<TableState>) {
        if state.is_none() {
            Arc::make_mut(&mut self.tables).remove(&id);
            Arc::make_mut(&mut self.loaded_at).remove(&id);
            Arc::make_mut(&mut self.with_skipped_origin).remove(&id);
            Arc::make_mut(&mut self.tids).remove(&id);
        } else if !self.tables.contains(&id) {
            Arc::make_mut(&mut self.tables).insert(id);
        }
        let unsynced = Arc::make_mut(&mut self.unsynced);
        match state.filter(|state| *state != TableState::Streaming) {
            Some(state) => _ = unsynced.insert(id, state),
            None => {
                unsynced.remove(&id);
                Arc::make_mut(&mut self.load_snapshots).remove(&id);
            }
        }
    }

    pub(super) fn tids(&self, id: TableId) -> SinkTids {
        self.tids.get(&id).copied().unwrap_or_default()
    }

    pub(super) fn set_tids(&mut self, id: TableId, tids: SinkTids) {
        if self.tids(id) != tids && self.tables.contains(&id) {
            Arc::make_mut(&mut self.tids).insert(id, tids);
        }
    }

    pub(super) fn note_skipped_origin(&mut self, id: TableId) {
        if !self.with_skipped_origin.contains(&id) && self.tables.contains(&id) {
            Arc::make_mut(&mut self.with_skipped_origin).insert(id);
        }
    }

    /// Whether an `--exclude-table` has stayed with the table since it matched.
    pub fn was_excluded(&self, id: TableId) -> bool {
        self.past_matches.excludes(id)
    }

    /// Whether the table belongs in the roster, if WAL has its rows.
    pub fn wants(&self, catalog: &Catalog, oid: Oid) -> bool {
        let (database, ancestry) = (catalog.database.oid, catalog.ancestry(oid));
        let mut ids = ancestry.iter().map(|&oid| TableId { database, oid });
        let was_selected =
            |id| self.tables.contains(&id) || self.past_matches.selects_children_of(id);
        !ids.clone().any(|id| self.was_excluded(id))
            && !self.selection.excludes(&catalog.names(oid))
            && (ids.any(was_selected) || self.selection.selects(catalog, oid))
    }
}
