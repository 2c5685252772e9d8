//! Gathers rows into blocks, and decides when each is sent.

use std::sync::Arc;
use std::time::Instant;

use super::block::{Block, Misfit};
use super::carry::carry_forward;
use super::layout::Layout;
use super::sender::Insert;
use super::{ClickHouse, Leaf, about, version_of};
use crate::decode::{OldRow, Op, Row, Table, TableId};
use crate::error::{Error, Result};
use crate::sink::RowMatching;
use crate::wal::Lsn;

/// Well below the million rows at which ClickHouse splits an insert, so each lands whole.
const BLOCK_ROWS: usize = 500_000;
const BLOCK_BYTES: usize = 16 << 20;
const BUFFERED_BYTES: usize = 32 << 20;

impl ClickHouse {
    #[inline]
    pub(super) fn take_row(&mut self, table: &Arc<Table>, row: &Row<'_>) -> Result<()> {
        let is_ready = |leaf: &&mut Leaf| Arc::ptr_eq(&leaf.layout.table, table);
        let leaf = match self.leaves.get_mut(&table.id).filter(is_ready) {
            Some(leaf) => leaf,
            None => {
                about(table, self.prepare(table, row.stamp))?;
                match self.leaves.get_mut(&table.id).filter(is_ready) {
                    Some(leaf) => leaf,
                    None => return Ok(()),
                }
            }
        };
        let layout = &*leaf.layout;
        if matches!(row.op, Op::Update | Op::Delete) && !layout.can_identify {
            self.reload_keyless(table);
            return Ok(());
        }
        let deletes = match (row.op, row.old) {
            (Op::Update, OldRow::Key(_) | OldRow::Full(_)) => {
                self.scratch.key_changed(layout, row)?
            }
            (op, _) => op == Op::Delete,
        };
        let bytes_before = leaf.block.bytes;
        for is_deleted in [true, false] {
            if is_deleted && !deletes || !is_deleted && row.op == Op::Delete {
                continue;
            }
            // The rows of one record count up from its LSN. They are fewer than its bytes.
            let version = match (row.stamp, &mut leaf.load) {
                (Some(stamp), _) => {
                    let first = version_of(stamp);
                    leaf.last_row = if leaf.last_row.0 == first {
                        (first, leaf.last_row.1 + 1)
                    } else {
                        (first, 0)
                    };
                    self.state.version = self.state.version.max(first);
                    first + leaf.last_row.1
                }
                (None, load) => load.as_ref().map_or(0, |load| load.rows.into()),
            };
            if version < leaf.skip_before {
                continue;
            }
            if !is_deleted && deletes && leaf.block.rows > 0 {
                leaf.block.moved.push(leaf.block.rows);
            }
            leaf.load.iter_mut().for_each(|load| load.rows += 1);
            if let Some(misfit) =
                leaf.block.push(layout, row, is_deleted, version, &mut self.scratch)?
            {
                self.buffered_bytes += leaf.block.bytes - bytes_before;
                let (layout, name) =
                    (Arc::clone(&leaf.layout), self.scratch.reader.name_row(&layout.table, row));
                self.note_rows(table.id);
                return self.widen(&layout, &misfit, &name);
            }
        }
        self.buffered_bytes += leaf.block.bytes - bytes_before;
        let is_full = leaf.block.rows >= BLOCK_ROWS || leaf.block.bytes >= BLOCK_BYTES;
        if leaf.ticket.is_none() {
            self.note_rows(table.id);
        }
        if is_full {
            self.send(table.id)?;
        } else if self.buffered_bytes > BUFFERED_BYTES {
            let average = self.buffered_bytes / self.filling.len();
            self.send_where(|leaf| leaf.block.bytes >= average)?;
        }
        Ok(())
    }

    fn note_rows(&mut self, id: TableId) {
        let leaf = self.leaves.get_mut(&id).expect("it has just taken a row");
        if leaf.ticket.is_none() && leaf.block.rows > 0 {
            self.filling.insert(*leaf.ticket.insert(self.sender.ticket()), id);
        }
    }

    #[cold]
    fn reload_keyless(&mut self, table: &Table) {
        if let Some(problem) = RowMatching::Key.problem(table)
            && self.warned.insert(table.id)
        {
            eprintln!("walpump: warning: {problem}");
        }
        self.ask_for_load(table.id, "an update or a delete did not say which row it changed");
    }

    /// ClickHouse prints old values otherwise than PostgreSQL, so they are loaded again as text.
    #[cold]
    pub(super) fn widen(
        &mut self,
        layout: &Layout,
        Misfit { field, text }: &Misfit,
        row: &str,
    ) -> Result<()> {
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
        eprintln!("walpump: {what}. The column becomes a String, and the table is loaded again");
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
        if !self.sender.is_idle(streamed().next().is_some())? {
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

    fn send(&mut self, id: TableId) -> Result<()> {
        let Some(leaf) = self.leaves.get_mut(&id) else { return Ok(()) };
        let Some(ticket) = leaf.ticket else { return Ok(()) };
        let (layout, table) = (Arc::clone(&leaf.layout), self.ddl.qualified(&leaf.into));
        if let Some(misfit) = leaf.block.fill_foreign(&layout, &mut *self.printer)? {
            return self.widen(&layout, &misfit, "");
        }
        if !leaf.block.unchanged.is_empty() {
            self.sender.wait_idle()?;
            if !about(
                &layout.table,
                carry_forward(&mut leaf.block, &layout, &self.ddl.client, &table),
            )? {
                eprintln!(
                    "walpump: ClickHouse lacks a row of {} that was updated. Loading the table",
                    layout.table
                );
                self.ask_for_load(id, "ClickHouse lacks a row that was updated");
                return Ok(());
            }
        }
        let block = std::mem::replace(&mut leaf.block, Block::new(&layout));
        (leaf.ticket, leaf.sent) = (None, Some(Instant::now()));
        self.filling.remove(&ticket);
        self.buffered_bytes -= block.bytes;
        let mut pieces = block.into_native(&layout);
        pieces.insert(0, format!("INSERT INTO {table} FORMAT Native\n").into_bytes());
        let commit = Some(Lsn((leaf.last_row.0 >> 64) as u64)).filter(|&lsn| lsn != Lsn::NONE);
        self.sender.send(Insert { ticket, source: Arc::clone(&layout.table), commit, pieces })
    }
}
