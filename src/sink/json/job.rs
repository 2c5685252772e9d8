//! Encodes a batch of rows and commits as lines, on a thread of the pool.

use std::sync::Arc;

use super::block::Block;
use super::encoder::Encoder;
use super::layout::Layout;
use crate::decode::{Row, Stamp};
use crate::error::Error;
use crate::sink::batch::RowBatch;
use crate::sink::interface::Commit;
use crate::sink::pool::{Encode, Job};

pub(super) enum Tag {
    /// With its place in the job's layouts.
    Row(usize),
    Commit(Option<CommitLine>),
}

pub(super) struct CommitLine {
    /// Its place in the job's databases.
    database: usize,
    stamp: Stamp,
    changes: u64,
}

#[derive(Default)]
pub(super) struct Lines {
    layouts: Vec<Arc<Layout>>,
    databases: Vec<String>,
    encoder: Encoder,
    /// The lines, up to the first row that failed.
    pub block: Block,
    pub error: Option<Error>,
}

impl Job<Lines> {
    #[inline]
    pub(super) fn push_row(&mut self, layout: &Arc<Layout>, row: &Row<'_>) {
        let layouts = &mut self.work.layouts;
        if layouts.last().is_none_or(|last| !Arc::ptr_eq(last, layout)) {
            layouts.push(Arc::clone(layout));
        }
        self.rows.push_row(Tag::Row(layouts.len() - 1), &layout.table, row);
    }

    #[inline]
    pub(super) fn push_commit(&mut self, line: Option<Commit<'_>>) {
        let databases = &mut self.work.databases;
        let line = line.map(|Commit { database, stamp, changes }| {
            let database = databases.iter().position(|it| it == database).unwrap_or_else(|| {
                databases.push(database.into());
                databases.len() - 1
            });
            CommitLine { database, stamp, changes }
        });
        self.rows.push_tag(Tag::Commit(line));
    }
}

impl Encode for Lines {
    type Tag = Tag;
    const JOB_BYTES: usize = 32 << 10;

    fn encode(&mut self, rows: &RowBatch<Tag>) {
        let Self { layouts, databases, encoder, block, error } = self;
        *error =
            rows.iter().find_map(|(tag, row)| match tag {
                Tag::Row(layout) => encoder.row(&layouts[*layout], &row?, block).err(),
                Tag::Commit(line) => {
                    let line = line.as_ref().map(|&CommitLine { database, stamp, changes }| {
                        Commit { database: &databases[database], stamp, changes }
                    });
                    encoder.commit(line, block);
                    None
                }
            });
        layouts.clear();
    }
}
