//! What the sink keeps in the checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use super::bindings::{Bindings, BoundTable};
use super::inventory::{Era, Version};
use super::members::Members;
use super::settings::Settings;
use crate::decode::TableId;
use crate::error::Result;
use crate::pgwire::replication::now;
use crate::selection::Counterpart;
use crate::sink::handover::{Handover, not_handed_over};
use crate::sink::state::{SinkState, TableNotes, read_state};
use crate::stored::{Format, between, since};
use crate::wal::{Oid, SystemId};

/// Since version 3, all that grows with the tables is in the notes.
const FORMAT: Format = Format { name: "ClickHouse state", version: 4 };

/// The numbers of the maps in the notes.
const MEMBERS: u8 = 0;
const BINDINGS: u8 = 1;
const LEFTOVERS: u8 = 2;

#[derive(Default, Serialize, Deserialize)]
pub struct State {
    /// Of the last change.
    pub version: Version,
    pub loads: u64,
    /// Each table that has been sent, and its owner.
    #[serde(skip_serializing, deserialize_with = "between::<1, 3, _, _>")]
    pub members: Members,
    /// A change to them shows in a table only once it is described.
    #[serde(skip_serializing, deserialize_with = "between::<1, 3, _, _>")]
    pub settings: Arc<String>,
    #[serde(skip_serializing, deserialize_with = "between::<2, 3, _, _>")]
    pub bindings: Bindings,
    /// Partitions that have left, and the roots whose tables ClickHouse would not drop them from.
    #[serde(skip_serializing, deserialize_with = "between::<2, 3, _, _>")]
    pub leftovers: Members,
    #[serde(deserialize_with = "since::<4, _, _>")]
    pub era: Era,
    /// One for each resync since the sink was last opened.
    #[serde(deserialize_with = "since::<4, _, _>")]
    pub takeovers: Vec<Takeover>,
    #[serde(skip)]
    noted: Noted,
}

/// What a resync leaves to be done in ClickHouse.
#[derive(Serialize, Deserialize)]
pub struct Takeover {
    pub old_system: SystemId,
    /// The one that it begins.
    pub era: Era,
    /// The old databases that were followed.
    pub databases: BTreeSet<Oid>,
    /// What has become of their tables. One that is not listed is gone.
    pub tables: BTreeMap<TableId, Counterpart>,
    /// The old roots that keep the rows of dropped partitions.
    pub with_history: BTreeSet<TableId>,
    /// Every table of the new source.
    pub present: BTreeSet<TableId>,
}

/// The notes of the last barrier, and what they say.
#[derive(Default)]
struct Noted {
    notes: TableNotes,
    members: OrdMap<TableId, TableId>,
    bindings: OrdMap<TableId, BoundTable>,
    leftovers: OrdMap<TableId, TableId>,
}

impl State {
    /// Of a sink that has had nothing.
    pub fn new(loads: u64) -> Self {
        Self { loads, ..Self::default() }
    }

    /// `None` also if the state is another kind of sink's.
    pub fn read(saved: Option<&SinkState>) -> Result<Option<Self>> {
        let Some(SinkState { bytes, tables }) = saved.filter(|it| FORMAT.is_kind_of(&it.bytes))
        else {
            return Ok(None);
        };
        let mut state: Self = read_state(&FORMAT, bytes)?;
        // An older version has no notes.
        if *tables != TableNotes::default() {
            let noted = Noted {
                notes: tables.clone(),
                members: tables.read(MEMBERS)?,
                bindings: tables.read(BINDINGS)?,
                leftovers: tables.read(LEFTOVERS)?,
            };
            state.members = noted.members.clone().into();
            state.bindings = Bindings(noted.bindings.clone());
            state.leftovers = noted.leftovers.clone().into();
            (state.settings, state.noted) = (Arc::clone(&tables.settings), noted);
        }
        Ok(Some(state))
    }

    /// For one who reads the tables beside the sink.
    pub fn read_settled(saved: Option<&SinkState>) -> Result<Option<Self>> {
        match Self::read(saved)? {
            Some(state) if !state.takeovers.is_empty() => Err(not_handed_over()),
            state => Ok(state),
        }
    }

    /// The same state by the new source's ids.
    pub fn hand_over(mut self, handover: &Handover<'_>) -> Self {
        let Handover { counterparts, old_system, start, keeps_rows, .. } = *handover;
        // Where every table is loaded, no new row meets an old one, and versions can start again.
        let version = if keeps_rows { self.version } else { 0 };
        let offset = ((version >> 64) as u64 + 1).saturating_sub(start.0);
        let era = Era { began: now().max(self.era.began + 1), start, offset };
        let successors =
            counterparts.tables.keys().filter_map(|&id| Some((id, handover.successor(id)?)));
        let tables = BTreeMap::from_iter(successors.map(|(id, it)| (id, it.clone())));
        let mut members = Members::default();
        for (id, owner) in self.members.owners() {
            if let Some((it, owner)) = tables.get(id).zip(tables.get(owner))
                && it.root == owner.id
            {
                members.insert(it.id, it.root);
            }
        }
        let settings: Settings = serde_json::from_str(&self.settings).unwrap_or_default();
        let has_history = |id: &&TableId| self.bindings.keeps_dropped_partitions(&settings, **id);
        let with_history = tables.keys().filter(has_history).copied().collect();
        let present = counterparts.new.iter().flat_map(|(&database, catalog)| {
            catalog.relations().map(move |(oid, _)| TableId { database, oid })
        });
        let (databases, present) = (counterparts.old.keys().copied().collect(), present.collect());
        self.takeovers.push(Takeover { old_system, era, databases, tables, with_history, present });
        let bindings = self.bindings.resynced(counterparts);
        Self { version, members, bindings, leftovers: Members::default(), era, ..self }
    }

    /// It costs what has changed since the last call.
    pub fn save(&mut self) -> SinkState {
        let Noted { notes, members, bindings, leftovers } = &mut self.noted;
        notes.update(MEMBERS, members, self.members.owners());
        notes.update(BINDINGS, bindings, &self.bindings.0);
        notes.update(LEFTOVERS, leftovers, self.leftovers.owners());
        notes.settings = Arc::clone(&self.settings);
        SinkState { tables: notes.clone(), bytes: FORMAT.encode(self) }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::wal::Oid;

    #[test]
    fn the_maps_of_version_2_move_to_the_notes() {
        let [root, member, left] = [1, 2, 3].map(|oid| TableId { database: Oid(5), oid: Oid(oid) });
        let [members, leftovers] = [member, left].map(|id| BTreeMap::from([(id, root)]));
        let bindings = BTreeMap::from([(root, BoundTable::default())]);
        let old = (7 as Version, 8u64, members, "{}", bindings, leftovers);
        let bytes = Format { version: 2, ..FORMAT }.encode(&old);
        let mut saved = SinkState { bytes, ..SinkState::default() };
        for _ in 0..3 {
            let mut state = State::read(Some(&saved)).unwrap().unwrap();
            assert_eq!((state.version, state.loads, state.settings.as_str()), (7, 8, "{}"));
            assert!(state.members.of(root).eq([member]) && state.leftovers.of(root).eq([left]));
            assert!(state.bindings.0.keys().eq([&root]));
            saved = state.save();
        }
    }
}
