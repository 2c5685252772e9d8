//! Gathers rows into blocks, and decides when each is sent.

use std::sync::Arc;
use std::time::Instant;

use tracing::{info, warn};

use super::block::{Block, Misfit, Versions};
use super::carry::carry_forward;
use super::inventory::Version;
use super::job::{Fragment, Fragments};
use super::layout::Layout;
use super::replica::{ClickHouse, Leaf, about, version_of};
use super::sender::Insert;
use crate::decode::{OldRow, Op, Row, Stamp, Table, TableId};
use crate::error::{Error, Result};
use crate::sink::identity::RowMatching;
use crate::sink::pool::{Job, Lane};

/// Well below the million rows at which ClickHouse splits an insert, so each lands whole.
const BLOCK_ROWS: usize = 500_000;
const BLOCK_BYTES: usize = 16 << 20;
const BUFFERED_BYTES: usize = 32 << 20;

impl Leaf {
    /// The next row's version, unless ClickHouse has that row already. `newest` is the sink's.
    #[inline(always)]
    fn number_row(&mut self, stamp: Option<Stamp>, newest: &mut Version) -> Option<Version> {
        let version = match stamp.map(version_of) {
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

    #[inline(always)]
    fn is_full(&self) -> bool {
        self.block.rows >= BLOCK_ROWS || self.block.bytes >= BLOCK_BYTES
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
        if matches!(row.op, Op::Update | Op::Delete) && !leaf.layout.can_identify {
            return self.reload_keyless(table);
        }
        let deletes = match (row.op, row.old) {
            (Op::Update, OldRow::Key(_) | OldRow::Full(_)) => {
                match self.scratch.key_changed(&leaf.layout, row) {
                    Ok(is_changed) => is_changed,
                    // An earlier row's error comes first.
                    Err(error) => return self.empty_lane().and(Err(error)),
                }
            }
            (op, _) => op == Op::Delete,
        };
        let newest = &mut self.state.version;
        let versions = Versions {
            deleted: if deletes { leaf.number_row(row.stamp, newest) } else { None },
            new: if row.op == Op::Delete { None } else { leaf.number_row(row.stamp, newest) },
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
        match outcome? {
            None if has_room => Ok(()),
            misfit => self.note_rows(table.id, misfit),
        }
    }

    /// Comes before anything that gives a table another leaf, and before rows are flushed.
    #[inline]
    pub(super) fn empty_lane(&mut self) -> Result<()> {
        self.absorb_all(Lane::take_oldest)
    }

    #[inline]
    fn absorb_all(
        &mut self,
        next: impl Fn(&mut Lane<Fragments>) -> Option<Job<Fragments>>,
    ) -> Result<()> {
        while let Some(job) = self.lane.as_mut().and_then(&next) {
            self.absorb(job)?;
        }
        Ok(())
    }

    fn absorb(&mut self, mut job: Job<Fragments>) -> Result<()> {
        for Fragment { layout, block, outcome } in job.work.tables.drain(..) {
            let id = layout.table.id;
            // Without a leaf, the table has come to need a load since these rows were taken.
            let Some(leaf) = self.leaves.get_mut(&id) else { continue };
            self.buffered_bytes += block.bytes;
            leaf.block.append(block);
            let noted = outcome.and_then(|misfit| self.note_rows(id, misfit));
            self.isolate(id, noted)?;
        }
        self.lane.as_mut().expect("the job came from it").give_back(job);
        Ok(())
    }

    /// The table's block has grown.
    fn note_rows(&mut self, id: TableId, misfit: Option<Misfit>) -> Result<()> {
        let leaf = self.leaves.get_mut(&id).expect("it has just taken rows");
        if let Some(misfit) = misfit {
            let layout = Arc::clone(&leaf.layout);
            return self.widen(&layout, &misfit);
        } else if leaf.ticket.is_none() && leaf.block.rows > 0 {
            self.filling.insert(*leaf.ticket.insert(self.sender.ticket(leaf.load.is_some())), id);
        }
        if leaf.is_full() {
            self.send(id)
        } else if self.buffered_bytes > BUFFERED_BYTES {
            let average = self.buffered_bytes / self.filling.len();
            self.send_where(|leaf| leaf.block.bytes >= average)
        } else {
            Ok(())
        }
    }

    #[cold]
    fn reload_keyless(&mut self, table: &Table) -> Result<()> {
        if let Some(problem) = RowMatching::Key.problem(table)
            && self.warned.insert(table.id)
        {
            warn!(%table, "{problem}");
        }
        self.empty_lane()?;
        // The staging table has all that came before this change. If it were dropped, a table that is
        // changed during every load would never get newer.
        if self.copying.contains(&table.id) {
            self.finish_load(table.id)?;
        }
        self.ask_for_load(table.id, "an update or a delete did not say which row it changed");
        Ok(())
    }

    /// ClickHouse prints old values otherwise than PostgreSQL, so they are loaded again as text.
    #[cold]
    fn widen(&mut self, layout: &Layout, Misfit { field, text, row }: &Misfit) -> Result<()> {
        let (table, field) = (&layout.table, &layout.fields[*field]);
        let what = format!(
            "{text} in column {} of {table}{row} does not fit {}",
            field.name,
            field.type_name()
        );
        if field.is_chosen
            || !self.planner.widened.insert((layout.owner, field.attnum, field.natural.to_string()))
        {
            return Err(Error::permanent(format!(
                "{what}. Give the column a wider type, such as String, in the [clickhouse] settings"
            )));
        }
        info!(%table, "{what}. The column becomes a String, and the table is loaded again");
        self.ask_for_owner(
            layout,
            &format!("a value did not fit the type of column {}", field.name),
        );
        Ok(())
    }

    /// While ClickHouse keeps up, a row is sent at once. While it is busy, rows gather.
    /// Returns when the next of the blocks that are still gathering is due.
    pub(super) fn send_due(&mut self) -> Result<Option<Instant>> {
        let streamed = || self.filling.values().filter(|id| self.leaves[*id].load.is_none());
        if !self.sender.has_room(streamed().next().is_some())? {
            return Ok(None);
        }
        let (now, mut due, mut later) = (Instant::now(), Vec::new(), Vec::new());
        for &id in streamed() {
            let leaf = &self.leaves[&id];
            match leaf.sent.map(|sent| sent + self.sender.delay(&leaf.into)) {
                Some(at) if at > now => later.push(at),
                _ => due.push(id),
            }
        }
        due.into_iter().try_for_each(|id| self.send(id))?;
        Ok(later.into_iter().min())
    }

    pub(super) fn send_where(&mut self, is_chosen: impl Fn(&Leaf) -> bool) -> Result<()> {
        let chosen: Vec<_> =
            self.filling.values().filter(|id| is_chosen(&self.leaves[*id])).copied().collect();
        chosen.into_iter().try_for_each(|id| self.send(id))
    }

    /// If the table's block cannot be completed, the table is suspended or asks for a load.
    pub(super) fn send(&mut self, id: TableId) -> Result<()> {
        let sent = self.complete_block(id).and_then(|()| self.send_block(id));
        self.isolate(id, sent)
    }

    /// Fills the block's holes.
    fn complete_block(&mut self, id: TableId) -> Result<()> {
        let Some(leaf) = self.leaves.get_mut(&id).filter(|it| it.ticket.is_some()) else {
            return Ok(());
        };
        let layout = Arc::clone(&leaf.layout);
        if let Some(misfit) = leaf.block.fill_foreign(&layout, &mut *self.printer)? {
            return self.widen(&layout, &misfit);
        } else if leaf.block.unchanged.is_empty() {
            return Ok(());
        }
        self.wait_for_sender()?;
        let Some(Leaf { block, into, .. }) = self.leaves.get_mut(&id) else { return Ok(()) };
        let carried = carry_forward(block, &layout, &self.ddl.client, &self.ddl.qualified(into));
        if !about(&layout.table, carried)? {
            self.ask_for_load(id, "ClickHouse lacks a row that was updated");
        }
        Ok(())
    }

    fn send_block(&mut self, id: TableId) -> Result<()> {
        let Some(leaf) = self.leaves.get_mut(&id) else { return Ok(()) };
        let Some(ticket) = leaf.ticket.take() else { return Ok(()) };
        let block = std::mem::replace(&mut leaf.block, Block::new(&leaf.layout));
        leaf.sent = Some(Instant::now());
        self.filling.remove(&ticket);
        self.buffered_bytes -= block.bytes;
        let (commit, source) = (block.last_commit(), Arc::clone(&leaf.layout.table));
        let mut pieces = block.into_native(&leaf.layout);
        let statement = format!("INSERT INTO {} FORMAT Native\n", self.ddl.qualified(&leaf.into));
        pieces.insert(0, statement.into_bytes());
        self.sender.send(Insert { ticket, is_load: leaf.load.is_some(), source, commit, pieces })
    }
}
