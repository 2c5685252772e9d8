//! Tells which transactions have records before the first segment of a drain.

use crate::wal::Xid;
use crate::wal::cluster_records::RunningXacts;

/// Why a transaction is not known to be whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Partial {
    Certain,
    Possible,
}

pub struct EarlierTransactions {
    /// Those that had rows when the segment began, if the descriptor log says.
    listed: Option<Vec<Xid>>,
    /// As of the first list of running transactions. This one and later ones are whole.
    next_xid: Option<Xid>,
}

impl EarlierTransactions {
    pub fn new(listed: Option<Vec<Xid>>) -> Self {
        Self { listed, next_xid: None }
    }

    pub(super) fn judge(&self, top: Xid) -> Option<Partial> {
        match &self.listed {
            Some(listed) => listed.contains(&top).then_some(Partial::Certain),
            None => {
                self.next_xid.is_none_or(|next| top.precedes(next)).then_some(Partial::Possible)
            }
        }
    }

    /// Learns from a list of running transactions. True: all earlier ones have ended.
    pub(super) fn end_with(&mut self, running: &RunningXacts) -> bool {
        !running.oldest.precedes(*self.next_xid.get_or_insert(running.next))
    }
}
