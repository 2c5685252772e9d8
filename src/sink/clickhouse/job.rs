//! Encodes a batch of rows on a thread of the pool, as a fragment of a block for each table.

use std::sync::Arc;

use foldhash::HashMap;

use super::block::{Block, Scratch, Versions};
use super::layout::Layout;
use crate::decode::{Row, TableId};
use crate::error::Result;
use crate::sink::batch::RowBatch;
use crate::sink::pool::{Encode, Job};

pub struct Fragment {
    pub layout: Arc<Layout>,
    pub block: Block,
    /// The first row that fails ends the fragment.
    pub outcome: Result<()>,
}

#[derive(Default)]
pub struct Fragments {
    pub tables: Vec<Fragment>,
    /// Places in `tables`. The lane is emptied before a table gets another layout.
    places: HashMap<TableId, usize>,
    scratch: Scratch,
}

impl Job<Fragments> {
    #[inline]
    pub(super) fn push_row(&mut self, layout: &Arc<Layout>, row: &Row<'_>, versions: Versions) {
        let Fragments { tables, places, .. } = &mut self.work;
        let place = *places.entry(layout.table.id).or_insert_with(|| {
            let (layout, block) = (Arc::clone(layout), Block::new(layout));
            tables.push(Fragment { layout, block, outcome: Ok(()) });
            tables.len() - 1
        });
        self.rows.push_row((place, versions), &layout.table, row);
    }
}

impl Encode for Fragments {
    /// With the row's place in `tables`.
    type Tag = (usize, Versions);
    /// Each job allocates its fragments' columns anew, so it should have many rows.
    const JOB_BYTES: usize = 256 << 10;

    fn encode(&mut self, rows: &RowBatch<Self::Tag>) {
        for (&(place, versions), row) in rows.iter() {
            let Fragment { layout, block, outcome } = &mut self.tables[place];
            if let (Ok(()), Some(row)) = (&outcome, row) {
                *outcome = block.push(layout, &row, versions, &mut self.scratch);
            }
        }
        self.places.clear();
    }
}
