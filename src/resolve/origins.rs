//! Names the replication origins of changes, and says which `--skip-origin` leaves out.
//!
//! A session can take or give up an origin inside a transaction, so a record may have another than
//! its commit. As in logical decoding, a change is left out if either of the two is skipped.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::catalog::{LogReader, OriginName};
use crate::decode::Origin;
use crate::error::{Error, Result};
use crate::reorder::{Committed, LoneMessage};
use crate::wal::{Lsn, OriginId};

#[derive(Clone, Copy, Default)]
pub(super) struct Provenance {
    pub origin: Origin,
    pub is_skipped: bool,
}

/// The provenance of one transaction's changes.
#[derive(Default)]
pub(super) struct Provenances {
    pub of_commit: Provenance,
    /// The positions from which records have another provenance than those before.
    pub switches: VecDeque<(Lsn, Provenance)>,
}

pub(super) struct Origins {
    skipped: Vec<String>,
    /// The named origins that commits have had since `changed_at`, so that they need not ask the log.
    known: HashMap<OriginId, Provenance>,
    changed_at: Lsn,
}

impl Origins {
    pub fn new(skipped: Vec<String>) -> Self {
        Self { skipped, known: HashMap::default(), changed_at: Lsn::NONE }
    }

    /// `None`: the log has yet to learn a name.
    #[inline(never)]
    pub fn of_transaction(
        &mut self,
        log: &LogReader,
        committed: &Committed<'_>,
    ) -> Result<Option<Provenances>> {
        let &Committed { outcome, span, origin, origins_changed_at, transaction, .. } = committed;
        if std::mem::replace(&mut self.changed_at, origins_changed_at) != origins_changed_at {
            self.known.clear();
        }
        let is_known = self.known.contains_key(&origin);
        if !is_known && !log.covers_origins(origins_changed_at, span.end)? {
            return Ok(None);
        }
        let of_commit = match self.known.get(&origin) {
            Some(&known) => known,
            None if !origin.is_some() => Provenance::default(),
            None => {
                let name = log.origins(|it| it.name_at(origin, span.end, outcome.xid));
                let provenance = self.provenance(&name, origin, span.start)?;
                self.known
                    .extend(matches!(name, OriginName::Named(_)).then_some((origin, provenance)));
                provenance
            }
        };
        let mut switches = VecDeque::new();
        // The usual transaction has its commit's origin throughout.
        if transaction.origins.iter().any(|&(_, id)| id != origin) {
            for &(lsn, id) in &transaction.origins {
                let mut own = of_commit;
                if id.is_some() && id != origin {
                    let name = log.origins(|it| it.name_inside(id, lsn, outcome.xid, span));
                    own = self.provenance(&name, id, lsn)?;
                    own.is_skipped |= of_commit.is_skipped;
                }
                switches.push_back((lsn, own));
            }
        }
        Ok(Some(Provenances { of_commit, switches }))
    }

    /// `None`: as for a transaction.
    pub fn of_message(
        &self,
        log: &LogReader,
        lone: &LoneMessage<'_>,
    ) -> Result<Option<Provenance>> {
        let &LoneMessage { span, top, origin, origins_changed_at, .. } = lone;
        if !origin.is_some() {
            return Ok(Some(Provenance::default()));
        } else if !log.covers_origins(origins_changed_at, span.end)? {
            return Ok(None);
        }
        let name = log.origins(|it| it.name_at(origin, span.start, top));
        self.provenance(&name, origin, span.start).map(Some)
    }

    fn provenance(&self, name: &OriginName, id: OriginId, lsn: Lsn) -> Result<Provenance> {
        match name {
            OriginName::Named(name) => Ok(Provenance {
                origin: Origin::named(name),
                is_skipped: self.skipped.iter().any(|skipped| **skipped == **name),
            }),
            OriginName::Unknown if !self.skipped.is_empty() => Err(Error::permanent(format!(
                "the record at {lsn} has replication origin {id}, and the descriptor log does not \
                 have its name there, so it may or may not be one to skip. Everything before its \
                 transaction is delivered. Pass it by running without --skip-origin, which gives it \
                 \"origin\":null"
            ))),
            OriginName::Nameless | OriginName::Unknown => {
                Ok(Provenance { origin: Origin::NAMELESS, is_skipped: false })
            }
        }
    }
}
