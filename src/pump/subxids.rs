//! Knows when a list of running transactions that has overflowed can be made whole.
//!
//! A standby does not open from such a list, as it cannot tell which subtransactions are open. The
//! pump can: each names its parent in its first record. It lacks only those that began before it.

use serde::{Deserialize, Serialize};

use super::trees::Trees;
use crate::wal::Xid;
use crate::wal::cluster_records::Running;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
enum Known {
    #[default]
    Nothing,
    /// Transactions before this xid may have subtransactions that the pump has not seen.
    From(Xid),
    All,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Subxids {
    known: Known,
    /// Those in the last whole list whose parents are unknown.
    pub unlinked: Vec<Xid>,
    /// The next xid at the last list that was made whole, while any older transaction is open.
    completed_before: Xid,
}

impl Subxids {
    pub fn observe(&mut self, running: &Running<'_>, trees: &Trees) {
        let (next, oldest) = (running.header.next, running.header.oldest);
        if !running.has_overflowed() {
            self.unlinked = running.subxids().filter(|&xid| trees.top(xid) == xid).collect();
        }
        self.unlinked.retain(|xid| !xid.precedes(oldest));
        self.known = match self.known {
            _ if !running.has_overflowed() => Known::All,
            Known::Nothing => Known::From(next),
            Known::From(first) if oldest.precedes(first) => self.known,
            Known::From(_) | Known::All => Known::All,
        };
        if self.can_complete(running) {
            self.completed_before = next;
        } else if !oldest.precedes(self.completed_before) {
            self.completed_before = Xid::NONE;
        }
    }

    pub fn can_complete(&self, running: &Running<'_>) -> bool {
        running.has_overflowed() && self.known == Known::All
    }

    /// A subtransaction can get its xid long before its first record, and so be missing from a list
    /// that was made whole in between.
    #[inline]
    pub fn may_be_unlisted(&self, subxid: Xid) -> bool {
        self.completed_before.is_some() && subxid.precedes(self.completed_before)
    }
}
