//! Makes whole rows of heap records: with their TOAST values, and once `ON CONFLICT` has confirmed them.

use std::fmt::Display;

use crate::decode::{NewRow, Op, Row, Stamp, Tids, Toast};
use crate::error::{Error, Result};
use crate::wal::Lsn;
use crate::wal::heap::{OldRow, RowChange};

#[derive(Default)]
pub(super) struct RowAssembler {
    /// The values that were logged since the last row.
    pub toast: Toast,
    speculative: Vec<u8>,
}

impl RowAssembler {
    /// Gives `emit` each row that the record completes. `insert` is what an inserted row counts as.
    #[inline(always)]
    pub fn assemble(
        &mut self,
        change: RowChange<'_>,
        insert: Op,
        stamp: Stamp,
        mut tids: Tids,
        mut emit: impl FnMut(&Row<'_>) -> Result<()>,
    ) -> Result<()> {
        let toast = &self.toast;
        let mut emit =
            |op, new, old, tids| emit(&Row { op, stamp: Some(stamp), new, old, tids, toast });
        match change {
            RowChange::Insert(new) => emit(insert, NewRow::Tuple(new), OldRow::None, tids)?,
            RowChange::Update { new, old } => emit(Op::Update, NewRow::Tuple(new), old, tids)?,
            RowChange::Delete(old) => emit(Op::Delete, NewRow::None, old, tids)?,
            RowChange::MultiInsert { tuples, offsets, ends_batch } => {
                for (index, tuple) in tuples.enumerate() {
                    let tuple = tuple.map_err(|why| damaged(stamp.lsn, why))?;
                    tids.new.offset = offsets.of(index);
                    emit(insert, NewRow::Tuple(tuple), OldRow::None, tids)?;
                }
                if !ends_batch {
                    return Ok(());
                }
            }
            RowChange::Speculative(new) => {
                new.clone_into(&mut self.speculative);
                return Ok(());
            }
            RowChange::Confirm => {
                emit(insert, NewRow::Tuple(&self.speculative), OldRow::None, tids)?
            }
            RowChange::Retract => {}
            RowChange::ToastChunk(_) | RowChange::Truncate(_) => {
                return Err(damaged(stamp.lsn, "it is not a row, though its file holds rows"));
            }
        }
        self.toast.clear();
        Ok(())
    }
}

pub(super) fn damaged(lsn: Lsn, why: impl Display) -> Error {
    Error::permanent(format!("the row record at {lsn} is damaged: {why}. Run `walpump resync`"))
}
