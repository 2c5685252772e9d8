//! What the sink keeps in the checkpoint.

use std::sync::Arc;

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use super::bindings::{Bindings, BoundTable};
use super::inventory::Version;
use super::members::Members;
use crate::decode::TableId;
use crate::error::Result;
use crate::sink::state::{SinkState, TableNotes, read_state};
use crate::stored::{Format, between};

/// Since version 3, all that grows with the tables is in the notes.
const FORMAT: Format = Format { name: "ClickHouse state", version: 3 };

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
    #[serde(skip)]
    noted: Noted,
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

    /// From the answer to a barrier alone.
    pub fn loads_in(bytes: Option<&[u8]>) -> Result<Option<u64>> {
        let saved = bytes.map(|it| SinkState { bytes: it.into(), ..SinkState::default() });
        Ok(Self::read(saved.as_ref())?.map(|state| state.loads))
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
