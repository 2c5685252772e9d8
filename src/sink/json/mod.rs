//! The JSON lines sink: decides which lines there are, and when they are written.

mod block;
mod encoder;
mod file;
mod layout;
mod output;
mod pipe;
mod pool;
#[cfg(test)]
mod tests;
mod value;

use std::collections::hash_map::Entry;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use foldhash::HashMap;

use self::block::Block;
use self::encoder::Encoder;
use self::file::Position;
use self::layout::Layout;
use self::output::Output;
pub use self::output::Target;
use self::pool::{Job, Pool};
use super::{Barrier, Sink};
use crate::decode::{ForeignPrinter, Row, Shape, Stamp, Table, TableId};
use crate::error::{Error, Result};
use crate::stored::{self, Format};
use crate::telemetry::Waits;

const STATE: Format = Format { name: "JSON lines state", version: 1 };

/// The shape that each table's last `schema` line gave.
type Announced = HashMap<TableId, Shape>;

pub struct JsonLines {
    /// Of tables whose `schema` line is up to date.
    layouts: HashMap<TableId, Arc<Layout>>,
    announced: Announced,
    /// What the open transaction has replaced in `announced`.
    undo: Vec<(TableId, Option<Shape>)>,
    encoder: Encoder,
    /// Its rows come after the block's lines.
    pool: Option<Pool>,
    block: Block,
    printer: Box<dyn ForeignPrinter>,
    output: Output,
    /// How much of the open transaction has been written.
    uncommitted_bytes: u64,
    /// Set once lines have been lost, after which no barrier may vouch for them.
    failure: Option<Error>,
}

impl JsonLines {
    /// `state` is that of the last barrier that was saved. Save a new one before the first write:
    /// until then, a restart would not know that the file's new lines are its own to cut.
    pub fn open(
        target: Target,
        state: Option<&[u8]>,
        printer: Box<dyn ForeignPrinter>,
    ) -> Result<Self> {
        let state = state.filter(|state| STATE.is_kind_of(state));
        let (position, announced) = state.map(read_state).transpose()?.unwrap_or_default();
        let (output, is_resumed) = Output::open(&target, position)?;
        Ok(Self {
            layouts: HashMap::default(),
            announced: if is_resumed { announced } else { Announced::default() },
            undo: Vec::new(),
            encoder: Encoder::default(),
            pool: None,
            block: Block::default(),
            printer,
            output,
            uncommitted_bytes: 0,
            failure: None,
        })
    }

    pub fn watched_by(mut self, waits: &Waits) -> Self {
        self.output.waits = waits.clone();
        self
    }

    /// With more than one, rows are encoded on that many threads.
    pub fn with_encoders(self, count: usize) -> Self {
        Self { pool: (count > 1).then(|| Pool::start(count)), ..self }
    }

    #[inline]
    fn empty_pool(&mut self) -> Result<()> {
        while let Some(pool) = self.pool.as_mut().filter(|pool| !pool.is_empty()) {
            let job = pool.take(&mut self.encoder);
            self.absorb(job)?;
        }
        Ok(())
    }

    fn absorb(&mut self, mut job: Job) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let (committed, open) = job.lines.bytes.split_at(job.commit.unwrap_or(0));
        self.block.bytes.extend_from_slice(committed);
        if job.commit.is_some() {
            self.commit_block();
        }
        if let Some(error) = job.error.take() {
            self.block.truncate(self.block.committed_bytes());
            return self.write(false).and(Err(self.failure.insert(error).clone()));
        }
        self.block.bytes.extend_from_slice(open);
        self.pool.as_mut().expect("the job came from it").give_back(job);
        self.write_if_full()
    }

    fn commit_block(&mut self) {
        if self.block.bytes.is_empty() && self.failure.is_none() {
            self.uncommitted_bytes = 0;
        }
        self.block.commit();
    }

    /// How long the file was at the barrier with this `state`, if it is that barrier's file.
    pub fn length_at(state: &[u8], file: &File) -> Result<Option<u64>> {
        read_state(state)?.0.map_or(Ok(None), |position| Ok(position.length_of(file)?))
    }

    /// Encodes a line about a table, after a `schema` line if that is due.
    #[inline]
    fn encode(
        &mut self,
        table: &Arc<Table>,
        stamp: Option<Stamp>,
        line: impl FnOnce(&mut Encoder, &Layout, &mut Block) -> Result<()>,
    ) -> Result<()> {
        self.empty_pool()?;
        let layout = match self.layouts.entry(table.id) {
            Entry::Occupied(known) if Arc::ptr_eq(&known.get().table, table) => known.into_mut(),
            entry => {
                let (layout, shape) = (Layout::new(table), table.shape());
                if self.announced.get(&table.id) != Some(&shape) {
                    self.encoder.schema(&layout, stamp, &mut self.block)?;
                    self.undo.push((table.id, self.announced.insert(table.id, shape)));
                }
                entry.insert_entry(Arc::new(layout)).into_mut()
            }
        };
        line(&mut self.encoder, layout, &mut self.block)?;
        self.write_if_full()
    }

    /// The open transaction is held back until it fills a block alone, as a stream cannot take
    /// it back.
    #[inline]
    fn write_if_full(&mut self) -> Result<()> {
        while self.block.is_full() {
            self.write(self.block.committed_bytes() == 0)?;
        }
        Ok(())
    }

    fn write(&mut self, with_uncommitted: bool) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let filled = self.block.fill_gaps(&mut *self.printer);
        let committed = self.block.committed_bytes();
        let length = if with_uncommitted { self.block.bytes.len() } else { committed };
        let written = self.output.write(&self.block.bytes[..length]);
        self.block.consume(length);
        if written.is_ok() {
            let earlier = if committed == 0 { self.uncommitted_bytes } else { 0 };
            self.uncommitted_bytes = earlier + (length - committed) as u64;
        }
        filled.and(written).inspect_err(|error| self.failure = Some(error.clone()))
    }
}

fn read_state(state: &[u8]) -> Result<(Option<Position>, Announced)> {
    let mut frames = STATE.open(Path::new("the sink's state in the checkpoint"), state)?;
    frames.take().map_err(|_| {
        Error::permanent(
            "the sink's state in the checkpoint is damaged. Restore the state directory, or run \
             `walpump remove` and start afresh",
        )
    })
}

impl Sink for JsonLines {
    fn describe(&mut self, table: &Arc<Table>, stamp: Option<Stamp>) -> Result<()> {
        self.encode(table, stamp, |_, _, _| Ok(()))
    }

    fn row(&mut self, table: &Arc<Table>, row: &Row<'_>) -> Result<()> {
        if let Some(pool) = &mut self.pool
            && let Some(layout) = self.layouts.get(&table.id)
            && Arc::ptr_eq(&layout.table, table)
            && Pool::takes(layout, row)
        {
            let oldest = pool.push(layout, row).then(|| pool.send()).flatten();
            return oldest.map_or(Ok(()), |job| self.absorb(job));
        }
        self.encode(table, row.stamp, |encoder, layout, block| encoder.row(layout, row, block))
    }

    fn truncate(&mut self, table: &Arc<Table>, stamp: Option<Stamp>) -> Result<()> {
        self.encode(table, stamp, |encoder, layout, block| {
            encoder.event("truncate", layout, stamp, block)
        })
    }

    fn begin_load(&mut self, table: &Arc<Table>, stamp: Option<Stamp>) -> Result<()> {
        self.truncate(table, stamp)
    }

    fn drop_table(&mut self, table: &Arc<Table>, stamp: Option<Stamp>, _: bool) -> Result<()> {
        self.empty_pool()?;
        self.encoder.event("drop", &Layout::new(table), stamp, &mut self.block)?;
        self.layouts.remove(&table.id);
        self.undo.push((table.id, self.announced.remove(&table.id)));
        self.write_if_full()
    }

    fn commit(&mut self) -> Result<()> {
        match self.pool.as_mut().filter(|pool| !pool.is_empty()) {
            Some(pool) => pool.commit(),
            None => self.commit_block(),
        }
        self.undo.clear();
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.empty_pool()?;
        self.write(false)
    }

    fn drain(&mut self) -> Result<()> {
        self.flush()?;
        self.output.wait_for_reader()
    }

    fn barrier(&mut self) -> Result<Barrier> {
        self.commit()?;
        self.flush()?;
        let (position, is_rotated) = self.output.barrier()?;
        if is_rotated {
            self.layouts.clear();
            self.announced.clear();
        }
        let mut state = STATE.header();
        let nothing = Announced::default();
        let announced = if position.is_some() { &self.announced } else { &nothing };
        stored::append_frame(&mut state, &(position, announced));
        Ok(Barrier { state, is_durable: self.output.syncer() })
    }

    fn abandon(&mut self) -> Result<()> {
        // A row that fails here is noted in `failure`.
        _ = self.empty_pool();
        for (id, shape) in self.undo.drain(..).rev() {
            self.layouts.remove(&id);
            match shape {
                Some(shape) => self.announced.insert(id, shape),
                None => self.announced.remove(&id),
            };
        }
        self.block.truncate(self.block.committed_bytes());
        // An earlier failure has been reported, and all that could be delivered has been.
        let flushed = if self.failure.is_none() { self.flush() } else { Ok(()) };
        flushed.and(self.output.take_back(std::mem::take(&mut self.uncommitted_bytes)))
    }
}
