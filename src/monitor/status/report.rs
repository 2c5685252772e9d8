//! What `walpump status --json` prints. `None` is "unknown" throughout.

use serde::{Deserialize, Serialize};

use crate::source::slot_status::StandbyState;
use crate::state::LastError;
use crate::telemetry::Load;
use crate::wal::Xid;

#[derive(Default, Serialize, Deserialize)]
pub struct Status {
    pub running: bool,
    pub pid: Option<u32>,
    pub source: Option<String>,
    /// `None` also if the source is a primary.
    pub standby: Option<StandbyState>,
    pub slot: Option<String>,
    pub positions: Positions,
    pub lag_bytes: Option<usize>,
    pub lag_seconds: Option<f64>,
    pub held_bytes: Option<usize>,
    pub held_by: Option<Holder>,
    pub load: LoadStatus,
    pub pending_databases: Vec<String>,
    pub holds: Option<u64>,
    /// The highest xid that the pump has seen.
    pub xid_ceiling: Option<Xid>,
    pub attention: Vec<Attention>,
    /// What is wrong now, and why something is unknown.
    pub problems: Vec<String>,
    pub last_error: Option<LastError>,
    /// Where these differ, the other keys tell of the one that is worst off.
    pub sinks: Vec<SinkStatus>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct SinkStatus {
    pub name: String,
    pub delivered: Option<String>,
    pub lag_bytes: Option<usize>,
    pub lag_seconds: Option<f64>,
    /// It has fallen behind the others, and reads WAL by itself.
    pub catching_up: bool,
    pub load: LoadStatus,
    pub attention: Vec<Attention>,
    pub problems: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Positions {
    pub source: Option<String>,
    pub received: Option<String>,
    pub replayed: Option<String>,
    pub delivered: Option<String>,
    pub checkpoint: Option<String>,
    pub slot: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Holder {
    pub kind: String,
    pub detail: String,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LoadStatus {
    /// Every load is durable in the sink, and no other is owed.
    pub finished: bool,
    pub tables_owed: Option<usize>,
    /// Of the running process.
    pub progress: Option<Load>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Attention {
    pub database: String,
    pub table: String,
    pub reason: Reason,
    /// For [`Reason::Suspended`] and [`Reason::NoReplicaIdentity`]: what is wrong, and its remedy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub advice: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    LastError,
    Suspended,
    AwaitingLoad,
    NoReplicaIdentity,
}
