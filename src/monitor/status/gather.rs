//! Gathers the status from the state directory, the source and a running walpump.
//!
//! The directory's lock is never tried: a starting run would fail.

use std::collections::BTreeSet;
use std::path::Path;

use super::report::{Holder, LoadStatus, Reason, SinkStatus, Status};
use super::tables::Tables;
use crate::catalog::{LOG_FILE, LogContents};
use crate::error::{Context, Result};
use crate::monitor::observed::Observed;
use crate::monitor::troubles::{Party, Trouble};
use crate::pgwire::ConnInfo;
use crate::shadow;
use crate::sink::SinkName;
use crate::source::slot_status::{self, SlotStatus};
use crate::state::{Checkpoint, LastError, Origin, reload_requests};
use crate::telemetry::Suspension;
use crate::wal::{Lsn, Xid};

fn text(position: Lsn) -> Option<String> {
    (position != Lsn::NONE).then(|| position.to_string())
}

fn holder(kind: &str, detail: impl Into<String>) -> Holder {
    Holder { kind: kind.into(), detail: detail.into() }
}

impl Status {
    /// `source` stands in for the stored one, which has no password.
    pub(super) fn gather(dir: &Path, source: Option<&ConnInfo>, live: Option<&Observed>) -> Self {
        let mut status = Self { running: live.is_some(), ..Self::default() };
        let origin = status.note(Origin::load(dir)).flatten();
        let checkpoint = status.note(Checkpoint::load(dir)).flatten();
        status.last_error = status.note(LastError::read(dir)).flatten();
        let sinks = live.map(Observed::sinks).unwrap_or_default();
        let oldest =
            sinks.iter().filter_map(|it| it.positions().oldest).min_by_key(|&(lsn, _)| lsn);
        let xid = oldest.map_or(Xid::NONE, |(_, xid)| xid);
        let slot_status = origin.as_ref().and_then(|origin| status.ask_source(origin, source, xid));
        let heard = live.map_or(Lsn::NONE, |live| live.stream.source.get());
        let (end, mut durable) =
            (slot_status.as_ref().map_or(heard, |it| it.flush.max(heard)), Lsn::NONE);
        if let Some(checkpoint) = &checkpoint {
            let positions = checkpoint.subscriptions.values();
            durable =
                positions.map(|it| it.resume.delivered).min().unwrap_or(checkpoint.mark.position());
            status.positions.checkpoint = text(checkpoint.oldest_mark().read_from());
            let read = status.read_sinks(dir, checkpoint, end);
            status.note(read);
        }
        let seen = live.map_or(Xid::NONE, |live| live.pump().xid_ceiling);
        let saved =
            checkpoint.as_ref().map(|it| it.xid_ceiling.later(it.mark.tracker.xid_ceiling()));
        status.xid_ceiling = Some(seen.later(saved.unwrap_or_default())).filter(|it| it.is_some());
        let troubles = live.map(|live| live.troubles(shadow::is_open(dir))).unwrap_or_default();
        status.lag_bytes = lag_bytes(durable, end);
        match live {
            Some(live) => status.add_live(live, &troubles, end),
            None => status.add_stopped(),
        }
        status.sum_up_sinks();
        (status.positions.source, status.positions.delivered) = (text(end), text(durable));
        let slot = slot_status.as_ref().and_then(|it| it.slot);
        (status.positions.slot, status.held_bytes) =
            (slot.and_then(text), slot.map(|slot| end - slot));
        let is_slot_gone = slot_status.is_some() && slot.is_none();
        status.held_by = origin.filter(|_| !is_slot_gone).map(|origin| match live {
            None => holder("stopped", "walpump is stopped. Start it, or run `walpump remove`"),
            Some(live) => {
                let recent = origin.cluster.segment_size.floor(Lsn(end.0.saturating_sub(1 << 20)));
                status.find_holder(live, &troubles, oldest, slot_status, durable, recent)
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
    ) -> Option<SlotStatus> {
        self.slot = Some(origin.slot.clone());
        let source =
            self.note(given.cloned().map_or_else(|| ConnInfo::parse(&origin.source), Ok))?;
        self.source = Some(source.to_string());
        let slot_status = slot_status::ask(&source, origin.cluster.system, &origin.slot, xid);
        let slot_status = self.note(slot_status.context(|| "cannot ask the source"))?;
        self.standby = slot_status.standby.clone();
        if slot_status.slot.is_none() {
            self.problems
                .push(format!("slot {} is missing on the source, or invalidated", origin.slot));
        }
        Some(slot_status)
    }

    fn read_sinks(&mut self, dir: &Path, checkpoint: &Checkpoint, end: Lsn) -> Result<()> {
        let requested: Vec<_> = reload_requests(dir)?.into_iter().map(|(_, id)| id).collect();
        let entries = LogContents::read(&dir.join(LOG_FILE))?.entries;
        let error = self.last_error.as_ref().map_or("", |error| &error.message);
        for (name, position) in &checkpoint.subscriptions {
            let (resume, matching) =
                (&position.resume, name.parse().unwrap_or(SinkName::Null).row_matching());
            let Tables { attention, pending, is_enrolled } =
                Tables::read(&entries, resume, &checkpoint.awaited, &requested, error, matching);
            let owed = attention.iter().filter(|it| it.reason == Reason::AwaitingLoad).count();
            let load = LoadStatus {
                finished: is_enrolled && owed == 0 && requested.is_empty(),
                tables_owed: (is_enrolled || owed > 0).then_some(owed),
                progress: None,
            };
            self.pending_databases = pending;
            self.sinks.push(SinkStatus {
                name: name.clone(),
                delivered: text(resume.delivered),
                lag_bytes: lag_bytes(resume.delivered, end),
                load,
                attention,
                ..SinkStatus::default()
            });
        }
        Ok(())
    }

    fn add_live(&mut self, live: &Observed, troubles: &[Trouble], end: Lsn) {
        self.problems.extend(troubles.iter().map(|trouble| trouble.text.clone()));
        (self.pid, self.holds) = (Some(std::process::id()), Some(live.holds.histogram().len()));
        let (sinks, progress) = (live.sinks(), live.progress());
        self.positions.received = text(live.stream.received.get());
        self.positions.replayed = text(progress.replayed);
        self.pending_databases = progress.pending.clone();
        drop(progress);
        self.lag_seconds = live.longest_lag_seconds(end);
        for status in &mut self.sinks {
            let Some(sink) = sinks.iter().find(|sink| sink.name == status.name) else {
                status.load.finished = false;
                continue;
            };
            status.lag_seconds = live.lag_seconds(sink, end);
            let (load, positions) = (sink.load.get(), sink.positions());
            // The checkpoint learns of a new load only with the next barrier.
            status.load.finished &= load.tables_left == 0 && positions.is_settled;
            status.load.progress = Some(load);
            status.catching_up = positions.is_catching_up;
            let own = troubles.iter().filter(|trouble| trouble.sink.as_ref() == Some(&sink.name));
            status.problems = own.map(|trouble| trouble.text.clone()).collect();
        }
    }

    fn add_stopped(&mut self) {
        self.lag_seconds = (self.lag_bytes == Some(0)).then_some(0.0);
        for sink in &mut self.sinks {
            sink.lag_seconds = (sink.lag_bytes == Some(0)).then_some(0.0);
            for it in sink.attention.iter().filter(|it| it.reason == Reason::Suspended).cloned() {
                let error = it.advice.unwrap_or_default();
                sink.problems
                    .push(Suspension { database: it.database, table: it.table, error }.to_string());
            }
            self.problems.extend(sink.problems.clone());
        }
    }

    fn sum_up_sinks(&mut self) {
        let worst = self.sinks.iter().max_by_key(|sink| (!sink.load.finished, sink.lag_bytes));
        self.load = worst.map(|sink| sink.load.clone()).unwrap_or_default();
        let (all, mut seen) = (self.sinks.iter().flat_map(|sink| &sink.attention), BTreeSet::new());
        self.attention = all.filter(|&it| seen.insert(it)).cloned().collect();
    }

    /// Whatever needs the oldest WAL, or keeps changes from a sink. To need only `recent` WAL is to
    /// keep up.
    fn find_holder(
        &self,
        live: &Observed,
        troubles: &[Trouble],
        oldest: Option<(Lsn, Xid)>,
        slot_status: Option<SlotStatus>,
        durable: Lsn,
        recent: Lsn,
    ) -> Holder {
        let blame = |party, kind| {
            troubles.iter().find(|it| it.party == party).map(|it| holder(kind, it.text.clone()))
        };
        if let Some(down) = blame(Party::Source, "source")
            .or_else(|| blame(Party::Slot, "source"))
            .or_else(|| blame(Party::Archive, "source"))
            .or_else(|| blame(Party::Sink, "sink"))
        {
            return down;
        }
        let progress = live.progress();
        // One that has ended on the source is held up itself.
        let place = slot_status.map_or(Some("open or prepared".into()), |it| it.transaction);
        // Only a schema change that capture waits to read makes the slot wait for the shadow.
        let behind = progress.captured.min(durable);
        let stuck = blame(Party::Load, "load").or_else(|| blame(Party::Table, "table"));
        match (oldest.zip(place), stuck) {
            (Some(((first, xid), place)), stuck)
                if first <= behind && (first < recent || stuck.is_none())
                    || behind >= recent && stuck.is_none() =>
            {
                holder("transaction", format!("transaction {xid}, {place}, since {first}"))
            }
            _ if progress.captured < recent && progress.shadow_problem.is_some() => {
                holder("shadow", "the shadow, from which a schema change must be read")
            }
            (_, Some(stuck)) => stuck,
            _ if behind >= recent => {
                holder("nothing", "nothing: a restart reads the last segments again")
            }
            _ if !self.load.finished => holder("load", "a load, which has not finished"),
            _ => holder("sink", "the sink, which has not made it durable"),
        }
    }
}

fn lag_bytes(durable: Lsn, source: Lsn) -> Option<usize> {
    (source.min(durable) != Lsn::NONE).then(|| source - durable)
}
