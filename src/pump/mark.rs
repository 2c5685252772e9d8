//! Where a pump can start.

use serde::{Deserialize, Serialize};

use super::tracker::Tracker;
use crate::delta::delta_by_field;
use crate::wal::frame::Cursor;
use crate::wal::{Lsn, page};

/// A place to start reading from, with the pump's state there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    /// `None`: at the first record that starts after `first_page`.
    pub cursor: Option<Cursor>,
    /// Reading begins here, or with the cursor's page if that is earlier.
    pub first_page: Lsn,
    pub tracker: Tracker,
}

delta_by_field!(Mark { 1: cursor whole, 2: first_page whole, 3: tracker in_part, });

impl Mark {
    /// Where records start to be seen.
    pub fn position(&self) -> Lsn {
        self.cursor.map_or(self.first_page, |cursor| cursor.next)
    }

    /// Where the intake starts.
    pub fn read_from(&self) -> Lsn {
        page::floor(self.position()).min(self.first_page)
    }
}
