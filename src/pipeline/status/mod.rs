//! What `walpump status` shows, gathered from the state directory, the source and a running walpump.
//!
//! `None` is "unknown" throughout. The directory's lock is never tried: a starting run would fail.

mod socket;
mod tables;

use std::path::Path;

use serde::{Deserialize, Serialize};

pub use socket::is_running;
pub(super) use socket::{SOCKET, StatusSocket};
pub use tables::{Attention, Reason};

use super::Observed;
use super::SinkName;
use super::last_error::LastError;
use super::remove::require_state;
use super::requests::reload_requests;
use super::state::{CHECKPOINT, Checkpoint, ORIGIN, Origin};
use crate::catalog::{LOG_FILE, LogContents};
use crate::error::{Context, Result};
use crate::pgwire::ConnInfo;
use crate::shadow;
use crate::source::standing::{self, Standing};
use crate::telemetry::Load;
use crate::wal::{Lsn, Xid};
use tables::Tables;

#[derive(Default, Serialize, Deserialize)]
pub struct Status {
    pub running: bool,
    pub pid: Option<u32>,
    pub source: Option<String>,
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

#[derive(Default, Serialize, Deserialize)]
pub struct LoadStatus {
    /// Every load is durable in the sink, and no other is owed.
    pub finished: bool,
    pub tables_owed: Option<usize>,
    /// Of the running process.
    pub progress: Option<Load>,
}

fn text(position: Lsn) -> Option<String> {
    (position != Lsn::NONE).then(|| position.to_string())
}

fn holder(kind: &str, detail: impl Into<String>) -> Holder {
    Holder { kind: kind.into(), detail: detail.into() }
}

impl Status {
    /// `source` stands in for the stored one, which has no password.
    pub fn of(state_dir: &Path, source: Option<&ConnInfo>) -> Result<Self> {
        match socket::ask(state_dir)? {
            Some(status) => Ok(status),
            None => require_state(state_dir).map(|()| Self::gather(state_dir, source, None)),
        }
    }

    fn gather(dir: &Path, source: Option<&ConnInfo>, live: Option<&Observed>) -> Self {
        let mut status = Self { running: live.is_some(), ..Self::default() };
        let origin: Option<Origin> = status.note(ORIGIN.load(&dir.join(ORIGIN.name))).flatten();
        let checkpoint: Option<Checkpoint> =
            status.note(CHECKPOINT.load(&dir.join(CHECKPOINT.name))).flatten();
        status.last_error = status.note(LastError::read(dir)).flatten();
        let oldest = live.and_then(|live| live.progress().oldest);
        let xid = oldest.map_or(Xid::NONE, |(_, xid)| xid);
        let standing = origin.as_ref().and_then(|origin| status.ask_source(origin, source, xid));
        let (mut end, mut durable) =
            (standing.as_ref().map_or(Lsn::NONE, |it| it.flush), Lsn::NONE);
        if let Some(checkpoint) = &checkpoint {
            durable = checkpoint.resume.delivered;
            status.positions.checkpoint = text(checkpoint.mark.read_from());
            let sink = origin.as_ref().and_then(|origin| origin.sink.parse().ok());
            let tables = status.read_tables(dir, checkpoint, &sink.unwrap_or(SinkName::Null));
            status.note(tables);
        }
        let seen = live.map_or(Xid::NONE, |live| live.pump().xid_ceiling);
        let saved =
            checkpoint.as_ref().map(|it| it.xid_ceiling.later(it.mark.tracker.xid_ceiling()));
        status.xid_ceiling = Some(seen.later(saved.unwrap_or_default())).filter(|it| it.is_some());
        if let Some(live) = live {
            end = end.max(live.stream.source.get());
            status.add_live(dir, live, end);
        }
        (status.positions.source, status.positions.delivered) = (text(end), text(durable));
        status.lag_bytes = (end.min(durable) != Lsn::NONE).then(|| end - durable);
        if live.is_none() && status.lag_bytes == Some(0) {
            status.lag_seconds = Some(0.0);
        }
        let slot = standing.as_ref().and_then(|it| it.slot);
        (status.positions.slot, status.held_bytes) =
            (slot.and_then(text), slot.map(|slot| end - slot));
        let is_slot_gone = standing.is_some() && slot.is_none();
        status.held_by = origin.filter(|_| !is_slot_gone).map(|origin| match live {
            None => holder("stopped", "walpump is stopped. Start it, or run `walpump remove`"),
            Some(live) => {
                let recent = origin.cluster.segment_size.floor(Lsn(end.0.saturating_sub(1 << 20)));
                status.find_holder(live, oldest, standing, durable, recent)
            }
        });
        status
    }

    fn note<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.problems.push(error.to_string())).ok()
    }

    fn ask_source(
        &mut self,
        origin: &Origin,
        given: Option<&ConnInfo>,
        xid: Xid,
    ) -> Option<Standing> {
        self.slot = Some(origin.slot.clone());
        let source =
            self.note(given.cloned().map_or_else(|| ConnInfo::parse(&origin.source), Ok))?;
        self.source = Some(source.to_string());
        let standing = standing::ask(&source, origin.cluster.system, &origin.slot, xid);
        let standing = self.note(standing.context(|| "cannot ask the source"))?;
        if standing.slot.is_none() {
            self.problems
                .push(format!("slot {} is missing on the source, or invalidated", origin.slot));
        }
        Some(standing)
    }

    fn read_tables(&mut self, dir: &Path, checkpoint: &Checkpoint, sink: &SinkName) -> Result<()> {
        let requested: Vec<_> = reload_requests(dir)?.into_iter().map(|(_, id)| id).collect();
        let entries = LogContents::read(&dir.join(LOG_FILE))?.entries;
        let error = self.last_error.as_ref().map_or("", |error| &error.message);
        let Tables { attention, pending, is_enrolled } =
            Tables::read(entries, checkpoint, &requested, error, sink.row_matching());
        let owed = attention.iter().filter(|it| it.reason == Reason::AwaitingLoad).count();
        self.load.tables_owed = (is_enrolled || owed > 0).then_some(owed);
        self.load.finished = is_enrolled && owed == 0 && requested.is_empty();
        (self.attention, self.pending_databases) = (attention, pending);
        Ok(())
    }

    fn add_live(&mut self, dir: &Path, live: &Observed, end: Lsn) {
        self.problems.extend(live.problems(shadow::is_open(dir)));
        let load = live.load.get();
        (self.pid, self.holds) = (Some(std::process::id()), Some(live.holds.histogram().len()));
        let progress = live.progress();
        // The checkpoint learns of a new load only with the next barrier.
        self.load.finished &= load.tables_left == 0 && progress.is_settled;
        self.load.progress = Some(load);
        self.positions.received = text(live.stream.received.get());
        self.positions.replayed = text(progress.replayed);
        self.lag_seconds = progress.lag_seconds(end);
        self.pending_databases = progress.pending.clone();
    }

    /// Whatever needs the oldest WAL. To need only `recent` WAL is to keep up.
    fn find_holder(
        &self,
        live: &Observed,
        oldest: Option<(Lsn, Xid)>,
        standing: Option<Standing>,
        durable: Lsn,
        recent: Lsn,
    ) -> Holder {
        let progress = live.progress();
        if progress.source_lost.is_some() || live.silent_source().is_some() {
            return holder("source", "walpump cannot stream from the source");
        } else if let Some(problem) = live.sink_problem() {
            return holder("sink", problem);
        }
        // One that has ended on the source is held up itself.
        let place = standing.map_or(Some("open or prepared".into()), |it| it.transaction);
        // Only a schema change that capture waits to read makes the slot wait for the shadow.
        let behind = progress.captured.min(durable);
        match oldest.zip(place) {
            Some(((first, xid), place)) if first <= behind || behind >= recent => {
                holder("transaction", format!("transaction {xid}, {place}, since {first}"))
            }
            _ if behind >= recent => {
                holder("nothing", "nothing: a restart reads the last segments again")
            }
            _ if progress.captured < recent && progress.shadow_problem.is_some() => {
                holder("shadow", "the shadow, from which a schema change must be read")
            }
            _ if !self.load.finished => holder("load", "a load, which has not finished"),
            _ => holder("sink", "the sink, which has not made it durable"),
        }
    }
}
