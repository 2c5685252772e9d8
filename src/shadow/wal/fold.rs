//! Folds a run of commits and aborts that say nothing else into one record of each kind.
//!
//! They cannot simply be left out: a standby tracks every xid until it sees its end.

use crate::wal::xact::{self, Outcome};
use crate::wal::{Kind, Xid};

/// A standby must have room to track this many xids beyond those that really run.
pub const MOST_FOLDED_XIDS: usize = 1000;

#[derive(Default)]
pub(super) struct Fold {
    committed: Vec<Xid>,
    aborted: Vec<Xid>,
    time: i64,
}

impl Fold {
    #[inline]
    pub fn add(&mut self, kind: Kind, outcome: &Outcome<'_>) {
        let xids = if kind == Kind::COMMIT { &mut self.committed } else { &mut self.aborted };
        xids.push(outcome.xid);
        xids.extend(outcome.subxids());
        self.time = outcome.time;
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.committed.len() + self.aborted.len() >= MOST_FOLDED_XIDS
    }

    /// Empties the fold.
    pub fn take_records(&mut self) -> impl Iterator<Item = Vec<u8>> + use<> {
        let lists = [(Kind::ABORT, &mut self.aborted), (Kind::COMMIT, &mut self.committed)];
        let records = lists.map(|(kind, xids)| {
            // Replay expects subtransactions to follow their parent, in order.
            let any = *xids.first()?;
            xids.sort_unstable_by_key(|xid| xid.0.wrapping_sub(any.0).cast_signed());
            let record = xact::outcome_of_many(kind, self.time, xids[0], &xids[1..]);
            xids.clear();
            Some(record)
        });
        records.into_iter().flatten()
    }
}
