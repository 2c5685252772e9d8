//! Counts the row records that the decoder leaves out, by reason.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowSkip {
    UnfollowedDatabase,
    UnselectedTable,
    /// `--skip-origin` names its replication origin.
    SkippedOrigin,
    /// The load that the table waits for will have the change.
    AwaitingLoad,
    /// The table's load had the change.
    AlreadyLoaded,
    /// It committed before its database's stream began.
    BeforeStart,
    /// Its transaction began before the first segment of a drain.
    BeforeFirstSegment,
    /// WAL is being read again after a restart.
    AlreadyDelivered,
    /// It changes no row: it copies or deletes TOAST chunks, or takes back an `ON CONFLICT` insert.
    NoRow,
    /// Its file belongs to no followed table: a catalog that has moved, for example.
    NoTable,
}

/// In the order of [`RowSkip`].
const NAMES: [&str; RowSkip::NoTable as usize + 1] = [
    "unfollowed_database",
    "unselected_table",
    "skipped_origin",
    "awaiting_load",
    "already_loaded",
    "before_start",
    "before_first_segment",
    "already_delivered",
    "no_row",
    "no_table",
];

#[derive(Clone, Default)]
pub struct RowSkips([u64; NAMES.len()]);

impl RowSkips {
    #[inline]
    pub fn count(&mut self, reason: RowSkip) {
        self.0[reason as usize] += 1;
    }

    pub fn of(&self, reason: RowSkip) -> u64 {
        self.0[reason as usize]
    }

    /// Moves the counts of `other` here.
    pub fn absorb(&mut self, other: &mut Self) {
        self.0.iter_mut().zip(std::mem::take(other).0).for_each(|(sum, more)| *sum += more);
    }

    pub fn by_reason(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        NAMES.into_iter().zip(self.0)
    }
}
