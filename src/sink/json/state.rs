//! What the sink keeps in the checkpoint, and the lines that a resync leaves there for it to write.

use std::collections::BTreeMap;
use std::sync::Arc;

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use super::block::Block;
use super::encoder::Encoder;
use super::file::Position;
use super::layout::Layout;
use crate::decode::{Shape, Table, TableId};
use crate::error::Result;
use crate::sink::handover::Handover;
use crate::sink::state::{SinkState, read_state};
use crate::stored::{Format, between, since};
use crate::wal::Oid;

pub(super) const STATE: Format = Format { name: "JSON lines state", version: 3 };
/// The number of the one map in the sink's notes.
pub(super) const ANNOUNCED: u8 = 0;

/// The shape that each table's last `schema` line gave.
pub(super) type Announced = OrdMap<TableId, Shape>;

/// What a barrier is answered with.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct State {
    pub position: Option<Position>,
    /// Later versions have them in the notes.
    #[serde(skip_serializing, deserialize_with = "between::<1, 2, _, _>")]
    pub announced: Announced,
    /// They come before all others.
    #[serde(deserialize_with = "since::<3, _, _>")]
    pub owed_lines: Vec<u8>,
}

/// The line that says which tables and columns the earlier lines were about.
#[derive(Serialize, Deserialize)]
#[serde(tag = "op", rename = "renumber")]
pub struct Renumbering {
    pub tables: Vec<Renumbered>,
}

#[derive(Serialize, Deserialize)]
pub struct Renumbered {
    pub db: String,
    schema: String,
    table: String,
    pub oid: Oid,
    pub former_db: String,
    pub former_oid: Oid,
    /// From the former number to the present one.
    pub attnums: BTreeMap<i16, i16>,
}

impl State {
    /// That of another kind of sink counts as none.
    pub fn read(saved: Option<&SinkState>) -> Result<Self> {
        let ours = saved.filter(|it| STATE.is_kind_of(&it.bytes));
        ours.map_or(Ok(Self::default()), |it| read_state(&STATE, &it.bytes))
    }

    /// Readers know a table by `db` and `oid`. Where those change, they are told to drop what they
    /// have under the old ones, or else what the new ones are.
    pub fn hand_over(mut self, handover: &Handover<'_>) -> Result<SinkState> {
        let Handover { counterparts, catalogs, keeps_rows, .. } = handover;
        let (mut drops, mut tables, mut is_renumbered) = (Block::default(), Vec::new(), false);
        for &id in handover.before {
            // A damaged descriptor log leaves no name to write.
            let Some(followed) = catalogs.databases.get(&id.database) else { continue };
            let Ok(old) = Table::build(&followed.catalog, id.oid).map(Arc::new) else { continue };
            let successor = handover.successor(id);
            let successor =
                successor.map(|it| (it, &counterparts.new[&it.id.database].database.name));
            let keeps_id =
                successor.is_some_and(|(it, db)| (it.id.oid, db) == (id.oid, &old.database));
            match successor {
                Some((new, db)) if *keeps_rows => {
                    is_renumbered |= !keeps_id || !counterparts.is_same(id);
                    tables.push(Renumbered {
                        db: db.clone(),
                        schema: old.schema.clone(),
                        table: old.name.clone(),
                        oid: new.id.oid,
                        former_db: old.database.clone(),
                        former_oid: id.oid,
                        attnums: new.attnums.clone(),
                    });
                }
                _ if keeps_id => {}
                _ => Encoder::default().event("drop", &Layout::new(&old), None, &mut drops)?,
            }
        }
        self.owed_lines.extend_from_slice(&drops.bytes[..]);
        if is_renumbered {
            let line = serde_json::to_vec(&Renumbering { tables }).expect("it is plain data");
            self.owed_lines.extend(line.into_iter().chain(*b"\n"));
        }
        // With no notes, every table gets a `schema` line again.
        Ok(SinkState { bytes: STATE.encode(&self), ..SinkState::default() })
    }
}
