//! The column `_tid`, which tells rows apart where no key does. Every table has it, so that one which
//! loses its key can be sorted by it with no load.

use std::collections::BTreeSet;

use super::inventory::Version;
use super::members::Members;
use super::names::TID_COLUMN;
use crate::catalog::Catalog;
use crate::decode::{Table, TableId};
use crate::sink::RowMatching;
use crate::wal::{Ctid, Oid};

/// A row with no tuple id gets this and its version instead, which no other row has.
const NO_TID: u128 = 1 << 127;

/// What ends a table's sort key, and so makes two versions those of one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowKey {
    /// The source's key.
    Columns,
    Tid,
    /// `_lsn`, as 0.1.0 had it for a table without a key. That serves only inserts.
    Version,
}

#[inline]
pub fn cell(file: Oid, ctid: Ctid, version: Version) -> [u8; 16] {
    let tid = u128::from(file.0) << 64 | u128::from(ctid.block) << 16 | u128::from(ctid.offset);
    (if ctid.is_some() { tid } else { NO_TID | version }).to_le_bytes()
}

pub fn ctid_of(cell: [u8; 16]) -> Ctid {
    match u128::from_le_bytes(cell) {
        NO_TID.. => Ctid::NONE,
        tid => Ctid { block: (tid >> 16) as u32, offset: tid as u16 },
    }
}

/// Its default is for the rows of 0.1.0.
pub fn definition() -> String {
    let (name, type_name) = TID_COLUMN;
    format!("{name} {type_name} DEFAULT bitOr(_lsn, toUInt128('{NO_TID}'))")
}

/// A condition for the rows that have no tuple id.
pub fn is_lacking() -> String {
    format!("{} >= toUInt128('{NO_TID}')", TID_COLUMN.0)
}

/// The partitions whose replica identity leaves out their root's key, each with that root. All
/// partitions of a root share one sort key, so these have their siblings sorted by tuple id too.
#[derive(Default)]
pub struct KeylessPartitions(Members);

impl KeylessPartitions {
    /// These relations are new, changed or gone.
    pub fn update(&mut self, catalog: &Catalog, oids: &BTreeSet<Oid>) {
        for &oid in oids {
            let id = TableId { database: catalog.database.oid, oid };
            let relation =
                catalog.relation(oid).filter(|it| it.parent.is_some() && it.file.is_some());
            let table = relation.and_then(|_| Table::build(catalog, oid).ok());
            let root = table.filter(|it| RowMatching::Key.needs_tids(it)).and_then(|it| it.root);
            match root.filter(|root| !root.key.is_empty()) {
                Some(root) => self.0.insert(id, root.id),
                None => self.0.remove(id),
            }
        }
    }

    pub fn has_any_of(&self, root: TableId) -> bool {
        self.0.has_any_of(root)
    }
}
