//! What a sink keeps in the checkpoint.

use std::path::Path;
use std::sync::Arc;

use imbl::OrdMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::decode::TableId;
use crate::delta::{changed_entries, delta_by_field, set_entry};
use crate::error::{Error, Result};
use crate::stored::{Format, RESTORE_OR_REMOVE, since};

/// As of one barrier.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SinkState {
    /// The sink's answer to the barrier. It is short, and names the format of both parts.
    pub bytes: Vec<u8>,
    #[serde(deserialize_with = "since::<4, _, _>")]
    pub tables: TableNotes,
}

delta_by_field!(SinkState { 1: bytes whole, 2: tables in_part, });

/// The part of a sink's state that grows with its tables. A clone is cheap.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableNotes {
    /// The entries of the sink's maps, which it tells apart by number.
    entries: OrdMap<(u8, TableId), Vec<u8>>,
    /// The settings of its tables.
    pub(super) settings: Arc<String>,
}

delta_by_field!(TableNotes { 1: entries in_part, 2: settings whole, });

fn damaged() -> Error {
    Error::permanent(format!("the sink's state in the checkpoint is damaged. {RESTORE_OR_REMOVE}"))
}

pub(super) fn read_state<T: DeserializeOwned>(format: &Format, state: &[u8]) -> Result<T> {
    let mut frames = format.open(Path::new("the sink's state in the checkpoint"), state)?;
    frames.take().map_err(|_| damaged())
}

impl TableNotes {
    pub(super) fn read<V: Clone + DeserializeOwned>(&self, map: u8) -> Result<OrdMap<TableId, V>> {
        let entries = self.entries.iter().filter(|((number, _), _)| *number == map);
        let read =
            entries.map(|(&(_, id), bytes)| Some((id, postcard::from_bytes::<V>(bytes).ok()?)));
        read.collect::<Option<_>>().ok_or_else(damaged)
    }

    /// Encodes what has changed in a map since it was `noted`, and brings that up to date too.
    pub(super) fn update<V: Clone + PartialEq + Serialize>(
        &mut self,
        map: u8,
        noted: &mut OrdMap<TableId, V>,
        new: &OrdMap<TableId, V>,
    ) {
        let encode = |value| postcard::to_stdvec(value).expect("stored values are plain data");
        for (&id, value) in changed_entries(noted, new) {
            set_entry(&mut self.entries, (map, id), value.map(encode));
        }
        *noted = new.clone();
    }
}
