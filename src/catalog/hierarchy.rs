//! Tables' names and parents, whether they come from descriptors or from the source.

use crate::wal::Oid;

pub trait Hierarchy {
    /// The table's schema and name, if it exists.
    fn name(&self, oid: Oid) -> Option<(&str, &str)>;

    /// The table that it is a partition of, or those that it inherits from.
    fn parents(&self, oid: Oid) -> &[Oid];

    /// The table, then each of its ancestors once. It ends even if they form a circle.
    fn ancestry(&self, oid: Oid) -> Vec<Oid> {
        let (mut found, mut visited) = (vec![oid], 0);
        while let Some(&child) = found.get(visited) {
            for parent in self.parents(child) {
                if !found.contains(parent) {
                    found.push(*parent);
                }
            }
            visited += 1;
        }
        found
    }

    /// The table's schema and name, then those of its ancestors.
    fn names(&self, oid: Oid) -> Vec<(&str, &str)> {
        self.ancestry(oid).into_iter().filter_map(|oid| self.name(oid)).collect()
    }
}
