//! The numbers that name things in a cluster.

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($int:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
        #[repr(transparent)]
        pub struct $name(pub $int);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl FromStr for $name {
            type Err = ParseIntError;

            fn from_str(text: &str) -> Result<Self, ParseIntError> {
                text.parse().map(Self)
            }
        }
    };
}

id! {
    /// A transaction id. These wrap, so they have no `Ord`: use [`Xid::precedes`].
    Xid(u32)
}
id! {
    /// An object id, or the number of a relation's file.
    #[derive(PartialOrd, Ord)]
    Oid(u32)
}
id! {
    #[derive(PartialOrd, Ord)]
    Timeline(u32)
}
id! {
    /// The identifier that `initdb` gives a cluster.
    SystemId(u64)
}
id! {
    /// A replication origin, or zero for what was written locally.
    #[derive(PartialOrd, Ord)]
    OriginId(u16)
}

impl OriginId {
    pub const NONE: Self = Self(0);

    pub fn is_some(self) -> bool {
        self != Self::NONE
    }
}

impl Xid {
    pub const NONE: Self = Self(0);

    pub fn is_some(self) -> bool {
        self != Self::NONE
    }

    /// The xid that is assigned after this one. The first three have special meanings.
    pub fn next(self) -> Self {
        Self(self.0.wrapping_add(1).max(3))
    }

    /// The later of two, either of which may be none.
    pub fn later(self, other: Self) -> Self {
        if !self.is_some() || other.is_some() && self.precedes(other) { other } else { self }
    }

    pub fn precedes(self, other: Self) -> bool {
        self.0.wrapping_sub(other.0).cast_signed() < 0
    }
}

impl Oid {
    pub const NONE: Self = Self(0);
    pub const FIRST_USER: Self = Self(16384);
    const LARGE_OBJECTS: Self = Self(2613);
    const LARGE_OBJECT_INDEX: Self = Self(2683);
    /// `pg_statistic` and `pg_statistic_ext_data`, each with its TOAST table.
    pub const STATISTICS_TABLES: [Self; 4] = [Self(2619), Self(2840), Self(3429), Self(3430)];
    pub const STATISTICS_INDEXES: [Self; 4] = [Self(2696), Self(2841), Self(3433), Self(3431)];

    pub fn is_some(self) -> bool {
        self != Self::NONE
    }

    /// Whether this OID, or a file that still has this number, is a catalog whose pages the shadow
    /// needs. `pg_largeobject` and the planner's statistics are left out: they hold user data.
    #[inline(always)]
    pub fn is_shadow_catalog(self) -> bool {
        self < Self::FIRST_USER
            && self != Self::LARGE_OBJECTS
            && self != Self::LARGE_OBJECT_INDEX
            && !self.is_statistics()
    }

    pub fn is_statistics(self) -> bool {
        Self::STATISTICS_TABLES.contains(&self) || Self::STATISTICS_INDEXES.contains(&self)
    }
}

/// A relation's file. Shared catalogs have no database.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[derive(Serialize, Deserialize, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Locator {
    pub tablespace: Oid,
    pub database: Oid,
    pub file: Oid,
}

impl fmt::Display for Locator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.tablespace, self.database, self.file)
    }
}

/// A tuple's place in its table's file, as the system column `ctid` shows it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ctid {
    pub block: u32,
    /// Counts from 1.
    pub offset: u16,
}

impl Ctid {
    pub const NONE: Self = Self { block: 0, offset: 0 };

    #[inline]
    pub fn is_some(self) -> bool {
        self.offset != 0
    }
}
