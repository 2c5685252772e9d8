//! Keeps a few sessions on the shadow open, however many databases are followed.

use std::collections::VecDeque;

use crate::wal::Oid;

const MOST_OPEN: usize = 12;

/// At most one for each database, the most recently used first.
pub struct Sessions<T>(VecDeque<(Oid, T)>);

impl<T> Default for Sessions<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> Sessions<T> {
    pub fn get_or_open<E>(
        &mut self,
        database: Oid,
        open: impl FnOnce() -> Result<T, E>,
    ) -> Result<&mut T, E> {
        let kept = self.close(database);
        self.0.truncate(MOST_OPEN - 1);
        self.0.push_front((database, kept.map_or_else(open, Ok)?));
        Ok(&mut self.0[0].1)
    }

    pub fn has(&self, database: Oid) -> bool {
        self.0.iter().any(|&(oid, _)| oid == database)
    }

    pub fn close(&mut self, database: Oid) -> Option<T> {
        let index = self.0.iter().position(|&(oid, _)| oid == database)?;
        self.0.remove(index).map(|(_, session)| session)
    }
}
