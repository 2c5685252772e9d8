//! What differs between PostgreSQL's major versions.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Major {
    V15,
    V16,
    V17,
    V18,
}

/// Ids of catalog caches. All but `origins` and `statistics` are keyed by an object's OID.
pub struct Caches {
    pub indexes: i8,
    pub labels: i8,
    pub schemas: i8,
    pub partition_keys: i8,
    pub origins: i8,
    pub statistics: i8,
    pub types: i8,
}

impl Major {
    pub const ALL: [Self; 4] = [Self::V15, Self::V16, Self::V17, Self::V18];

    pub fn from_number(number: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|major| major.number() == number)
    }

    pub fn from_page_magic(magic: u16) -> Option<Self> {
        Self::ALL.into_iter().find(|major| major.page_magic() == magic)
    }

    pub fn number(self) -> u32 {
        match self {
            Self::V15 => 15,
            Self::V16 => 16,
            Self::V17 => 17,
            Self::V18 => 18,
        }
    }

    pub fn page_magic(self) -> u16 {
        match self {
            Self::V15 => 0xD110,
            Self::V16 => 0xD113,
            Self::V17 => 0xD116,
            Self::V18 => 0xD118,
        }
    }

    pub fn caches(self) -> Caches {
        match self {
            Self::V15 | Self::V16 | Self::V17 => Caches {
                indexes: 32,
                labels: 23,
                schemas: 36,
                partition_keys: 43,
                origins: 56,
                statistics: 63,
                types: 80,
            },
            Self::V18 => Caches {
                indexes: 34,
                labels: 23,
                schemas: 38,
                partition_keys: 45,
                origins: 58,
                statistics: 65,
                types: 82,
            },
        }
    }

    pub fn checkpoint_has_wal_level(self) -> bool {
        match self {
            Self::V15 | Self::V16 => false,
            Self::V17 | Self::V18 => true,
        }
    }

    /// The size of one dropped-statistics item in a commit or abort record.
    pub fn stats_item_bytes(self) -> usize {
        match self {
            Self::V15 | Self::V16 | Self::V17 => 12,
            Self::V18 => 16,
        }
    }
}

impl fmt::Display for Major {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number().fmt(f)
    }
}
