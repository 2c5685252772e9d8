//! A queue of the changes to tables that are being loaded. All but its ends are in an unnamed file.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::decode::{NewRow, OldRow, Op, Row, Stamp, Tids, Toast};
use crate::error::{Context, Result};
use crate::wal::Oid;

const PIECE_BYTES: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
pub(super) enum Spooled<'a> {
    Row {
        table: Oid,
        op: Op,
        stamp: Stamp,
        #[serde(borrow)]
        new: NewRow<'a>,
        #[serde(borrow)]
        old: OldRow<'a>,
        tids: Tids,
        toast: Cow<'a, Toast>,
    },
    /// `changes` of this transaction went straight to the sink.
    Commit { stamp: Stamp, changes: u64 },
}

impl<'a> Spooled<'a> {
    pub fn row(table: Oid, &Row { op, stamp, new, old, tids, toast }: &Row<'a>) -> Self {
        let stamp = stamp.expect("it comes from the stream");
        Self::Row { table, op, stamp, new, old, tids, toast: Cow::Borrowed(toast) }
    }
}

pub(super) struct Spool {
    dir: PathBuf,
    /// The oldest entries, and how much of them has been taken.
    front: (Vec<u8>, usize),
    file: Option<File>,
    /// The offset and length of each piece in the file. A piece has whole entries.
    pieces: VecDeque<(u64, usize)>,
    back: Vec<u8>,
    bytes: usize,
}

impl Spool {
    pub fn new(dir: PathBuf) -> Self {
        let (front, file, pieces, back, bytes) = Default::default();
        Self { dir, front, file, pieces, back, bytes }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn push(&mut self, entry: &Spooled<'_>) -> Result<()> {
        let before = self.back.len();
        let back = postcard::to_extend(entry, std::mem::take(&mut self.back));
        self.back = back.expect("an entry is plain data");
        self.bytes += self.back.len() - before;
        if self.back.len() >= PIECE_BYTES {
            let doing = || format!("cannot spool the changes to a table in {}", self.dir.display());
            let file = self.file.take().map_or_else(|| tempfile::tempfile_in(&self.dir), Ok);
            let offset = self.pieces.back().map_or(0, |&(offset, length)| offset + length as u64);
            self.file
                .insert(file.context(doing)?)
                .write_all_at(&self.back, offset)
                .context(doing)?;
            self.pieces.push_back((offset, std::mem::take(&mut self.back).len()));
        }
        Ok(())
    }

    pub fn pop(&mut self) -> Result<Option<Spooled<'_>>> {
        let (front, taken) = &mut self.front;
        if self.bytes == 0 {
            return Ok(None);
        } else if *taken == front.len() {
            *taken = 0;
            match self.pieces.pop_front().zip(self.file.as_ref()) {
                Some(((offset, length), file)) => {
                    front.resize(length, 0);
                    file.read_exact_at(front, offset)
                        .context(|| "cannot read spooled changes back")?;
                }
                None => *front = std::mem::take(&mut self.back),
            }
        }
        let (entry, rest) =
            postcard::take_from_bytes(&front[*taken..]).expect("it was written here");
        let length = front.len() - *taken - rest.len();
        (*taken, self.bytes) = (*taken + length, self.bytes - length);
        Ok(Some(entry))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::decode::Origin;
    use crate::wal::{Lsn, Xid};

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(24))]

        #[test]
        fn entries_come_back_in_order_however_pushes_and_pops_mix(
            steps in prop::collection::vec(prop::option::weighted(0.6, 0..700_000usize), 0..24),
        ) {
            let (mut spool, mut model) = (Spool::new(std::env::temp_dir()), VecDeque::new());
            let origin = Origin::NAMELESS;
            let stamp = Stamp { xid: Xid(7), origin, lsn: Lsn(1), commit_lsn: Lsn(2), commit_time: 3 };
            for (number, step) in steps.into_iter().chain([None; 25]).enumerate() {
                if let Some(length) = step {
                    model.push_back(vec![number as u8; length]);
                    let (new, toast) = (NewRow::Tuple(model.back().unwrap()), &Toast::default());
                    let row = Row { op: Op::Insert, stamp: Some(stamp), new, old: OldRow::None, tids: Tids::default(), toast };
                    spool.push(&Spooled::row(Oid(1), &row)).unwrap();
                } else {
                    let popped = spool.pop().unwrap().map(|entry| match entry {
                        Spooled::Row { new: NewRow::Tuple(tuple), .. } => tuple.to_vec(),
                        _ => panic!("only tuples were pushed"),
                    });
                    prop_assert!(popped == model.pop_front());
                }
            }
            prop_assert_eq!(spool.bytes(), 0);
        }
    }
}
