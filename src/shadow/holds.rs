//! Decides at each candidate boundary whether to hold, and logs what is read while it does.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use crossbeam::channel::Receiver;

use super::reader::{Reader, Unread};
use super::wal::{Marker, ShadowWal};
use super::{Access, Capture, Notice};
use crate::catalog::{
    Blindness, DescriptorLog, Entry, Event, Followed, Need, OriginReading, Wanted,
};
use crate::error::{Error, Result};
use crate::failpoint;
use crate::pgwire::PgError;
use crate::pump::{Boundary, BoundaryKind, Changes};
use crate::runtime::{Stop, blocked};
use crate::telemetry::Durations;
use crate::wal::{Limits, Lsn, Oid, Xid};

/// The database of a shared catalog.
const SHARED: Oid = Oid::NONE;

/// What the holds need of the run.
pub struct Holds<'a> {
    pub log: &'a DescriptorLog,
    pub access: &'a Access,
    pub wal: &'a ShadowWal,
    pub databases: &'a [Oid],
    /// Before this the shadow's catalogs may not be whole, or may lack a database.
    pub attach_from: Lsn,
    /// The shadow's own.
    pub limits: Limits,
    pub xid_ceiling: &'a (dyn Fn() -> Xid + Sync),
    pub times: &'a Durations,
    pub stop: &'a Stop,
}

struct Holder<'a> {
    holds: &'a Holds<'a>,
    reader: Reader<'a>,
    /// Databases that could not be read, and that nothing since can have made readable.
    /// [`SHARED`] stands for the origins.
    unreadable: BTreeSet<Oid>,
    told_of_wait: bool,
}

/// What a boundary takes.
enum Decision {
    /// The event, if any, follows from WAL and earlier entries, wherever the shadow is.
    Known(Option<Event>),
    Hold(Need),
}

impl Holds<'_> {
    /// Returns the limits that the shadow must restart with before it replays more, if that is why
    /// it ends before the notices do.
    pub fn run(&self, notices: Receiver<Notice>) -> Result<Option<Limits>> {
        let Self { access, wal, stop, .. } = *self;
        let reader = Reader { access, wal, stop, sessions: Default::default() };
        let mut holder =
            Holder { holds: self, reader, unreadable: BTreeSet::new(), told_of_wait: false };
        holder.learn_origins_after_upgrade()?;
        while let Ok(notice) = blocked(|| notices.recv()) {
            match notice {
                Notice::Limits(limits) if self.limits.max(limits) != self.limits => {
                    return Ok(Some(limits));
                }
                Notice::Limits(_) => {}
                Notice::Snapshot => holder.unreadable.clear(),
                Notice::Boundaries(boundaries, marker) => holder.boundaries(&boundaries, marker)?,
                Notice::Progress { walked, received, marker } => {
                    self.log.advance(walked);
                    holder.reader.release(marker)?;
                    holder.settle(marker, received >= self.attach_from)?;
                }
            }
            // To wake the decoder at each boundary of a backlog would slow the holds that follow.
            if notices.is_empty() {
                self.log.wake_readers();
            }
        }
        Ok(None)
    }
}

impl Holder<'_> {
    /// They share one place. The log gets the entries of all of them or of none.
    fn boundaries(&mut self, boundaries: &[Arc<Boundary>], marker: Option<Marker>) -> Result<()> {
        let (log, at, started) = (self.holds.log, boundaries[0].order(), Instant::now());
        // Until the first reading the shadow may not be consistent, and nothing is emitted.
        if boundaries.iter().any(|it| it.kind == BoundaryKind::OriginsChanged)
            && log.head().origins.last_read_at().is_some()
        {
            self.read_origins(at, marker)?;
        }
        if at <= log.head().covered() {
            return Ok(());
        }
        let (mut entries, mut has_held) = (Vec::new(), false);
        for boundary in boundaries {
            let events = match self.decide(boundary) {
                Decision::Known(event) => Vec::from_iter(event),
                Decision::Hold(need) => {
                    has_held = true;
                    self.hold(boundary, marker, &need)?
                }
            };
            let database = boundary.database;
            entries.extend(events.into_iter().map(|event| Entry { at, database, event }));
        }
        if has_held {
            failpoint::reach("catalog read");
            let mut head = log.head();
            head.append_together(entries)?;
            // The shadow cannot come back here, so it goes on only once this is on disk.
            head.sync()?;
            failpoint::reach("log synced");
        } else if !entries.is_empty() {
            log.head().append_together(entries)?;
        }
        log.advance_quietly(at);
        if has_held {
            log.wake_readers();
            failpoint::reach("hold released");
            self.holds.times.record(started.elapsed());
        }
        // A commit may have allowed logins again, and the rows that follow need not be fenced.
        match (marker, &boundaries[0].kind) {
            (Some(marker), BoundaryKind::Commit { .. }) => {
                self.unreadable.clear();
                self.settle(marker, false)
            }
            _ => Ok(()),
        }
    }

    fn decide(&mut self, boundary: &Boundary) -> Decision {
        let (catalogs, top) = (&self.holds.log.head().catalogs, boundary.top);
        let (need, has_timeline) = (catalogs.need(boundary), catalogs.has_timeline(top));
        Decision::Known(match (&boundary.kind, &need) {
            (&BoundaryKind::Abort { xid }, _) => has_timeline.then_some(Event::Abort { top, xid }),
            (BoundaryKind::DatabaseDropped { tablespaces }, _) => {
                let followed = catalogs.databases.get(&boundary.database);
                let home = followed.map(|followed| followed.catalog.database.tablespace);
                self.reader.sessions.close(boundary.database);
                home.is_some_and(|home| tablespaces.contains(&home)).then_some(Event::Dropped)
            }
            (BoundaryKind::Commit { .. }, Need::Nothing) if has_timeline => {
                Some(catalogs.event(boundary, Vec::new(), false))
            }
            (_, Need::Nothing) => None,
            (&BoundaryKind::Command { xid, rewrote_catalog, .. }, _)
                if let Some(cause) = self.obstacle(catalogs.is_fenced(top), rewrote_catalog) =>
            {
                Some(Event::Fenced { top, xid, cause })
            }
            _ => return Decision::Hold(need),
        })
    }

    /// Why a transaction's uncommitted catalog cannot be read.
    fn obstacle(&self, is_fenced: bool, rewrote_catalog: bool) -> Option<String> {
        match &self.holds.access.module {
            Err(cause) => Some(cause.clone()),
            Ok(_) if rewrote_catalog => {
                Some("the transaction also rebuilt a system catalog".into())
            }
            Ok(_) => is_fenced.then(|| "an earlier read in the transaction failed".into()),
        }
    }

    fn hold(
        &mut self,
        boundary: &Boundary,
        marker: Option<Marker>,
        need: &Need,
    ) -> Result<Vec<Event>> {
        let (top, is_move) = (boundary.top, boundary.kind == BoundaryKind::DatabaseMoved);
        let writers = match &boundary.kind {
            BoundaryKind::Command { writers, .. } => writers.as_slice(),
            _ => &[],
        };
        if is_move {
            // A session keeps the directory that it started in.
            self.reader.sessions.close(boundary.database);
        }
        let Holds { log, access, .. } = *self.holds;
        let read = self.reader.read_at(marker, boundary.database, |capture| {
            let moved = is_move.then(|| capture.database()).transpose()?;
            let read = match need {
                Need::Read(wanted) => capture.read(wanted, writers)?,
                _ => capture.read_all()?,
            };
            let event = if let BoundaryKind::Command { xid, .. } = boundary.kind {
                let objects = log.head().catalogs.doubtful(boundary, &read);
                let committed = match objects.is_empty() {
                    true => Vec::new(),
                    false => capture.read(&Wanted { objects, ..Wanted::default() }, &[])?,
                };
                log.head().catalogs.command(boundary, xid, read, committed)
            } else {
                log.head().catalogs.event(boundary, read, *need == Need::Everything)
            };
            let moved = moved.map(|database| Event::Moved(access.complete(database)));
            Ok([event].into_iter().chain(moved).collect())
        });
        let is_command = matches!(boundary.kind, BoundaryKind::Command { .. });
        let cause = match read {
            Ok(events) => return Ok(events),
            Err(Unread::Unanswerable(cause)) => cause,
            Err(Unread::Refused(error)) => refusal(&error),
            Err(Unread::Failed(error)) if is_command => format!("reading it failed: {error}"),
            // The shadow stays here, so the next start can try again.
            Err(Unread::Failed(error) | Unread::Ended(error)) => return Err(error),
        };
        Ok(vec![match boundary.kind {
            BoundaryKind::Command { xid, .. } => Event::Fenced { top, xid, cause },
            _ => Event::Blind {
                top,
                blindness: Blindness { cause, relations: named(boundary, need) },
            },
        }])
    }

    /// The databases that wait for a capture of everything, each with whether the log has it.
    fn arrears(&self, may_attach: bool) -> Vec<(Oid, bool)> {
        let known = &self.holds.log.head().catalogs.databases;
        let waits = |oid: &&Oid| known.get(oid).map_or(may_attach, Followed::is_stale);
        let waiting = self.holds.databases.iter().filter(waits);
        let readable = waiting.filter(|oid| !self.unreadable.contains(oid));
        readable.map(|oid| (*oid, known.contains_key(oid))).collect()
    }

    /// Attaches new databases and reads stale ones afresh, if the log ends at the marker.
    fn settle(&mut self, marker: Marker, may_attach: bool) -> Result<()> {
        let (&Holds { log, access, wal, .. }, at) = (self.holds, marker.source);
        if at < log.head().covered() || at < wal.closed_up_from {
            return Ok(());
        }
        let arrears = self.arrears(may_attach);
        let lacks_origins = !arrears.is_empty() || log.head().origins.is_outdated();
        if lacks_origins && !self.unreadable.contains(&SHARED) {
            self.read_origins(at, Some(marker))?;
        }
        for &(database, is_attached) in &arrears {
            let read = self.reader.read_at(Some(marker), database, |capture| {
                Ok((capture.database()?, capture.next_xid()?, capture.read_all()?))
            });
            let (about, next_xid, objects) = match read {
                Ok(read) => read,
                Err(Unread::Refused(error)) if !is_attached => {
                    return Err(cannot_attach(&access.name_of(database), &error));
                }
                Err(Unread::Refused(error)) => {
                    self.tell_of_wait(&refusal(&error));
                    self.unreadable.insert(database);
                    continue;
                }
                Err(Unread::Unanswerable(cause)) => {
                    self.tell_of_wait(&cause);
                    self.unreadable.extend(arrears.iter().map(|&(oid, _)| oid));
                    break;
                }
                Err(Unread::Failed(error) | Unread::Ended(error)) => return Err(error),
            };
            // The shadow has not heard of open transactions that wrote only user rows.
            let ceiling = Some((self.holds.xid_ceiling)()).filter(|it| it.is_some());
            let horizon = ceiling.map_or(next_xid, |ceiling| next_xid.later(ceiling.next()));
            let (about, mut head) = (access.complete(about), log.head());
            let events = if is_attached {
                let all = Boundary::of_database(BoundaryKind::DatabaseMoved, database, at);
                vec![head.catalogs.event(&all, objects, true), Event::Moved(about)]
            } else {
                vec![Event::Attach { database: about, horizon, objects }]
            };
            head.append_together(
                events.into_iter().map(|event| Entry { at, database, event }).collect(),
            )?;
            head.sync()?;
            self.told_of_wait = false;
        }
        Ok(())
    }

    /// Version 0.1.0 logged no origins. They are read where it left the shadow, before that moves.
    fn learn_origins_after_upgrade(&mut self) -> Result<()> {
        let (marker, head) = (self.holds.wal.adopted_at, self.holds.log.head());
        if head.origins.last_read_at().is_some() || head.catalogs.databases.is_empty() {
            return Ok(());
        }
        let at = marker.map_or(head.covered(), |marker| marker.source);
        drop(head);
        self.read_origins(at, marker)?;
        // The statistics are emptied next, with no invalidation, so no session may have them cached.
        self.reader.sessions = Default::default();
        Ok(())
    }

    /// Logs the replication origins, or that no followed database let them be read.
    fn read_origins(&mut self, at: Lsn, marker: Option<Marker>) -> Result<()> {
        if self.holds.log.head().origins.last_read_at() >= Some(at) {
            return Ok(());
        }
        let mut origins = None;
        for &database in self.holds.databases {
            match self.reader.read_at(marker, database, Capture::origins) {
                Ok(read) => origins = Some(read),
                Err(Unread::Refused(_)) => continue,
                Err(Unread::Unanswerable(_)) => {}
                Err(Unread::Failed(error) | Unread::Ended(error)) => return Err(error),
            }
            break;
        }
        self.unreadable.extend(origins.is_none().then_some(SHARED));
        self.holds.log.note_origins(OriginReading { at, origins })
    }

    fn tell_of_wait(&mut self, cause: &str) {
        if !std::mem::replace(&mut self.told_of_wait, true) {
            tracing::info!("waiting to read the catalogs, because {cause}");
        }
    }
}

fn refusal(error: &PgError) -> String {
    format!("the shadow, which has the source's roles and databases, refused a login ({error})")
}

fn cannot_attach(database: &str, error: &PgError) -> Error {
    Error::permanent(format!(
        "cannot follow database {database}: {}. Let a superuser log in to it on the source, with \
         ALTER DATABASE ... ALLOW_CONNECTIONS true or ALTER ROLE ... LOGIN, and start again",
        refusal(error)
    ))
}

/// The relations that a commit may have changed, unless it changed what many depend on.
fn named(boundary: &Boundary, need: &Need) -> Option<Vec<Oid>> {
    let (Need::Read(wanted), BoundaryKind::Commit { earlier }) = (need, &boundary.kind) else {
        return None;
    };
    let only_relations =
        wanted.labels.is_empty() && wanted.objects.iter().all(|id| id.relation().is_some());
    let relations = |changes: &Changes| changes.relations.iter().copied().collect::<Vec<_>>();
    only_relations.then(|| [relations(&boundary.changes), relations(earlier)].concat())
}
