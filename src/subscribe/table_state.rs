//! Where a followed table stands with its sink, much as in `pg_subscription_rel`.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::sink::STALE_TIDS;
use crate::stored::since;

/// The order of the first two is that of version 1 of the checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TableState {
    /// The sink has the rows, but they would print differently now, or have other tuple ids. Changes
    /// stream until the load.
    Stale(#[serde(deserialize_with = "since::<3, _, _>")] LoadReason),
    /// Changes are left out, as the load will have them.
    NeedsCopy(#[serde(deserialize_with = "since::<3, _, _>")] LoadReason),
    /// Its load has begun. Changes are spooled.
    Copying(LoadReason),
    /// Its rows are out, and the spooled changes are following them.
    CatchingUp(LoadReason),
    Streaming,
    /// Its load has failed with this error. Changes are left out until it is tried again.
    Suspended(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum LoadReason {
    #[default]
    Unrecorded,
    New,
    Requested,
    StaleValues,
    Uncaptured,
    /// In the sink's words.
    Sink(String),
    /// With the error.
    Failed(String),
    OtherRules,
    StaleTids,
    Resync,
}

impl TableState {
    /// `None` if no load is wanted.
    pub fn load_reason(&self) -> Option<LoadReason> {
        match self {
            Self::Streaming => None,
            Self::Stale(it) | Self::NeedsCopy(it) | Self::Copying(it) | Self::CatchingUp(it) => {
                Some(it.clone())
            }
            Self::Suspended(error) => Some(LoadReason::Failed(error.clone())),
        }
    }

    /// Whether the sink has the table's rows, and takes its changes.
    pub fn is_in_sink(&self) -> bool {
        matches!(self, Self::Streaming | Self::Stale(_))
    }

    pub fn is_spooling(&self) -> bool {
        matches!(self, Self::Copying(_) | Self::CatchingUp(_))
    }

    /// The error that keeps the table from its sink. It stands until a load has succeeded.
    pub fn failure(&self) -> Option<&str> {
        match self {
            Self::Suspended(error)
            | Self::NeedsCopy(LoadReason::Failed(error))
            | Self::Copying(LoadReason::Failed(error))
            | Self::CatchingUp(LoadReason::Failed(error)) => Some(error),
            _ => None,
        }
    }
}

impl Display for LoadReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unrecorded => "an earlier run left its load unfinished",
            Self::New => "it is new to the sink",
            Self::Requested => "a reload was requested",
            Self::StaleValues => "a schema change has altered how its rows print",
            Self::Uncaptured => "it was created while its shape could not be captured",
            Self::Sink(why) => why,
            Self::Failed(_) => "it is suspended",
            Self::OtherRules => "its rules, or the hash key, are not those of the last run",
            Self::StaleTids => STALE_TIDS,
            Self::Resync => "the state was resynced",
        })
    }
}
