//! Gives each row its version, and hands it to its table's block or to the pool.

use std::sync::Arc;

use super::block::Versions;
use super::gather::BUFFERED_BYTES;
use super::inventory::Version;
use super::replica::{ClickHouse, Leaf, about};
use super::tid::{self, RowKey};
use crate::decode::{OldRow, Op, Row, Table};
use crate::error::Result;
use crate::sink::identity::STALE_TIDS;
use crate::sink::pool::Lane;

impl Leaf {
    /// The next row's version, unless ClickHouse has that row already. `first` is that of its record,
    /// and `newest` is the sink's.
    #[inline(always)]
    fn number_row(&mut self, first: Option<Version>, newest: &mut Version) -> Option<Version> {
        let version = match first {
            // The rows of one record count up from its LSN. They are fewer than its bytes.
            Some(first) => {
                let earlier = if self.last_row.0 == first { self.last_row.1 + 1 } else { 0 };
                (self.last_row, *newest) = ((first, earlier), first.max(*newest));
                first + earlier
            }
            None => self.load.as_ref().map_or(0, |load| load.rows.into()),
        };
        self.load.iter_mut().for_each(|load| load.rows += 1);
        (version >= self.skip_before).then_some(version)
    }

    /// Whether an update or a delete is known to name its row as the table has it.
    #[inline(always)]
    fn finds(&self, row: &Row<'_>) -> bool {
        !self.layout.needs_full_identity
            && match self.layout.row_key {
                RowKey::Columns => true,
                RowKey::Tid => row.tids.old.is_some() && self.has_all_tids,
                RowKey::Version => false,
            }
    }
}

impl ClickHouse {
    #[inline]
    pub(super) fn take_row(&mut self, table: &Arc<Table>, row: &Row<'_>) -> Result<()> {
        let is_pooled = self.lane.as_ref().is_some_and(|lane| lane.takes(table, row));
        if !is_pooled {
            self.empty_lane()?;
        }
        let is_ready = |leaf: &&mut Leaf| Arc::ptr_eq(&leaf.layout.table, table);
        let leaf = match self.leaves.get_mut(&table.id).filter(is_ready) {
            Some(leaf) => leaf,
            None if self.awaiting.contains(&table.id) => return Ok(()),
            None => {
                self.empty_lane()?;
                about(table, self.prepare(table, row.stamp))?;
                match self.leaves.get_mut(&table.id).filter(is_ready) {
                    Some(leaf) => leaf,
                    None => return Ok(()),
                }
            }
        };
        if matches!(row.op, Op::Update | Op::Delete) && !leaf.finds(row) {
            return self.take_doubtful_row(table, row);
        }
        let deletes = match (row.op, row.old) {
            // Every update gives its row another tuple id.
            (Op::Update, _) if leaf.layout.is_by_tid() => true,
            (Op::Update, OldRow::Key(_) | OldRow::Full(_)) => {
                match self.scratch.key_changed(&leaf.layout, row) {
                    Ok(is_changed) => is_changed,
                    // An earlier row's error comes first.
                    Err(error) => return self.empty_lane().and(Err(error)),
                }
            }
            (op, _) => op == Op::Delete,
        };
        let first = row.stamp.map(|it| self.state.era.version_of(it));
        let newest = &mut self.state.version;
        let versions = Versions {
            deleted: if deletes { leaf.number_row(first, newest) } else { None },
            new: if row.op == Op::Delete { None } else { leaf.number_row(first, newest) },
        };
        if let Some(lane) = self.lane.as_mut().filter(|_| is_pooled) {
            lane.filling.push_row(&leaf.layout, row, versions);
            return self.absorb_all(Lane::take_excess);
        }
        let bytes_before = leaf.block.bytes;
        let outcome = leaf.block.push(&leaf.layout, row, versions, &mut self.scratch);
        self.buffered_bytes += leaf.block.bytes - bytes_before;
        let has_room =
            leaf.ticket.is_some() && !leaf.is_full() && self.buffered_bytes <= BUFFERED_BYTES;
        outcome?;
        if has_room { Ok(()) } else { self.note_rows(table.id) }
    }

    /// Takes an update or a delete if the table proves to have its row's id, or else asks for a load.
    #[cold]
    fn take_doubtful_row(&mut self, table: &Arc<Table>, row: &Row<'_>) -> Result<()> {
        let leaf = self.leaves.get_mut(&table.id).expect("it is ready for rows");
        let (layout, client) = (Arc::clone(&leaf.layout), &self.ddl.client);
        if layout.is_by_tid() && !layout.needs_full_identity && row.tids.old.is_some() {
            // The subscription cannot know which rows 0.1.0 sent after its last checkpoint.
            let (into, rows) = (self.ddl.qualified(&leaf.into), layout.own_rows());
            let lacking = format!("{rows} AND {}", tid::is_lacking());
            leaf.has_all_tids = !about(table, client.has_row(&into, &lacking))?;
            if leaf.has_all_tids {
                return self.take_row(table, row);
            }
        }
        self.planner.not_append_only.insert(layout.owner);
        self.empty_lane()?;
        // The staging table has all that came before this change. If it were dropped, a table that is
        // changed during every load would never get newer.
        if self.copying.contains(&table.id) {
            self.finish_load(table.id)?;
        }
        let lacks_values = "an update or a delete lacked the old values of `order_by`";
        self.ask_for_load(
            table.id,
            if layout.needs_full_identity { lacks_values } else { STALE_TIDS },
        );
        Ok(())
    }
}
