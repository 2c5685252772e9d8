//! What the sink keeps in the checkpoint.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::bindings::Bindings;
use super::inventory::Version;
use crate::decode::TableId;
use crate::error::Result;
use crate::sink::opening::read_state;
use crate::stored::{self, Format, since};

const FORMAT: Format = Format { name: "ClickHouse state", version: 2 };

#[derive(Default, Serialize, Deserialize)]
pub struct State {
    /// Of the last change.
    pub version: Version,
    pub loads: u64,
    /// Each table that has been sent, and its owner.
    pub members: BTreeMap<TableId, TableId>,
    /// A change to them shows in a table only once it is described.
    pub settings: String,
    #[serde(deserialize_with = "since::<2, _, _>")]
    pub bindings: Bindings,
    /// Partitions that have left, and the roots whose tables ClickHouse would not drop them from.
    #[serde(deserialize_with = "since::<2, _, _>")]
    pub leftovers: BTreeMap<TableId, TableId>,
}

impl State {
    /// `None` also if the state is another kind of sink's.
    pub fn read(bytes: Option<&[u8]>) -> Result<Option<Self>> {
        bytes.filter(|it| FORMAT.is_kind_of(it)).map(|it| read_state(&FORMAT, it)).transpose()
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = FORMAT.header();
        stored::append_frame(&mut bytes, self);
        bytes
    }

    /// The tables whose rows have gone to the ClickHouse table of any such owner.
    pub fn members_of(&self, is_owner: impl Fn(TableId) -> bool) -> Vec<TableId> {
        self.members.iter().filter(|&(_, &owner)| is_owner(owner)).map(|(&id, _)| id).collect()
    }
}
