//! The skip ledger: what the shadow did not get, by relation, resource manager and reason.

use foldhash::HashMap;

use super::{Reason, Record, RecordSink, Verdict};
use crate::wal::{Kind, Locator, Rmgr};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Skip {
    /// `None` for records that name no file.
    pub relation: Option<Locator>,
    pub rmgr: Rmgr,
    pub reason: Reason,
    pub records: u64,
    pub bytes: u64,
}

#[derive(Clone, Default)]
pub struct SkipLedger(HashMap<(Locator, Rmgr, Reason), (u64, u64)>);

impl SkipLedger {
    /// Most bytes first.
    pub fn skips(&self) -> Vec<Skip> {
        let skip = |(&(locator, rmgr, reason), &(records, bytes)): (&(Locator, _, _), _)| Skip {
            relation: locator.file.is_some().then_some(locator),
            rmgr,
            reason,
            records,
            bytes,
        };
        let mut skips: Vec<_> = self.0.iter().map(skip).collect();
        skips.sort_by_key(|skip| (!skip.bytes, skip.relation, skip.rmgr, skip.reason));
        skips
    }
}

impl RecordSink for SkipLedger {
    fn wants(&self, _kind: Kind) -> bool {
        true
    }

    fn header_only(&self) -> bool {
        false
    }

    #[inline(never)]
    fn record(&mut self, Record { head, .. }: &Record<'_>) {
        if let Verdict::Decoder(reason) = head.verdict {
            let (records, bytes) =
                self.0.entry((head.locator, head.kind.rmgr(), reason)).or_default();
            *records += 1;
            *bytes += u64::from(head.length);
        }
    }
}
