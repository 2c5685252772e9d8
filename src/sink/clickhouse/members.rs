//! Tables with their owners, found by either. A root may have very many partitions.

use std::collections::BTreeSet;

use imbl::OrdMap;
use serde::Deserialize;

use crate::decode::TableId;
use crate::wal::Oid;

type Owners = OrdMap<TableId, TableId>;

#[derive(Default, Deserialize)]
#[serde(from = "Owners")]
pub struct Members {
    owners: Owners,
    /// Each owner and member.
    by_owner: BTreeSet<(TableId, TableId)>,
}

impl From<Owners> for Members {
    fn from(owners: Owners) -> Self {
        Self { by_owner: owners.iter().map(|(&id, &owner)| (owner, id)).collect(), owners }
    }
}

impl Members {
    /// By member.
    pub fn owners(&self) -> &Owners {
        &self.owners
    }

    pub fn owner_of(&self, id: TableId) -> Option<TableId> {
        self.owners.get(&id).copied()
    }

    pub fn of(&self, owner: TableId) -> impl Iterator<Item = TableId> {
        let first = (owner, TableId { database: Oid::NONE, oid: Oid::NONE });
        self.by_owner.range(first..).take_while(move |it| it.0 == owner).map(|&(_, id)| id)
    }

    pub fn has_any_of(&self, owner: TableId) -> bool {
        self.of(owner).next().is_some()
    }

    /// The members of every such owner. It looks at them all.
    pub fn of_any(&self, is_owner: impl Fn(TableId) -> bool) -> Vec<TableId> {
        self.owners.iter().filter(|&(_, &owner)| is_owner(owner)).map(|(&id, _)| id).collect()
    }

    pub fn insert(&mut self, id: TableId, owner: TableId) {
        if self.owner_of(id) != Some(owner) {
            self.remove(id);
            self.owners.insert(id, owner);
            self.by_owner.insert((owner, id));
        }
    }

    pub fn remove(&mut self, id: TableId) {
        if let Some(owner) = self.owners.remove(&id) {
            self.by_owner.remove(&(owner, id));
        }
    }

    pub fn remove_all_of(&mut self, owner: TableId) {
        Vec::from_iter(self.of(owner)).into_iter().for_each(|id| self.remove(id));
    }

    pub fn retain(&mut self, keep: impl Fn(TableId) -> bool) {
        self.owners.clone().keys().filter(|&&id| !keep(id)).for_each(|&id| self.remove(id));
    }
}
