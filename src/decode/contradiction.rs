//! Rows that their table's descriptor rules out. A sink would store such a row wrongly.
//!
//! They come from catalog edits that take no lock, which a transaction can be open across.

use std::fmt::Display;

use super::{OldRow, Op, Stamp, Table, is_null};
use crate::catalog::ReplicaIdentity;
use crate::error::{Error, Result};

impl Table {
    /// Checks that WAL has as much of the old row as the replica identity promises.
    #[inline]
    pub fn check_old_row(&self, op: Op, old: OldRow<'_>, stamp: Stamp) -> Result<()> {
        let stop = |cause: &dyn Display| Err(self.contradicted(Some(stamp), cause));
        match (op, self.relation.identity, old) {
            (Op::Insert | Op::Load, ..)
            | (_, ReplicaIdentity::Nothing, _)
            | (.., OldRow::Full(_)) => Ok(()),
            (_, ReplicaIdentity::Full, _) => {
                stop(&"WAL lacks its old row, under REPLICA IDENTITY FULL")
            }
            // An update logs the old key only if it changes it.
            (Op::Update, ReplicaIdentity::Key, OldRow::None) => Ok(()),
            (Op::Delete, ReplicaIdentity::Key, OldRow::None) => stop(&"WAL lacks its old key"),
            (_, ReplicaIdentity::Key, OldRow::Key(tuple)) => {
                let mut key = self.key.iter().map(|&index| &self.columns[index]);
                match key.find(|column| is_null(tuple, column.attnum)) {
                    Some(column) => stop(&format_args!("its old key lacks column {}", column.name)),
                    None => Ok(()),
                }
            }
        }
    }

    #[cold]
    pub(super) fn contradicted(&self, stamp: Option<Stamp>, cause: impl Display) -> Error {
        Error::permanent(format_args!(
            "{} contradicts the table's definition: {cause}. If the source still has such rows, \
             correct them or the definition. Then run {} and start again",
            self.place(None, stamp),
            self.full_name().reload_command()
        ))
    }
}
