//! Decides at each candidate boundary whether to hold, and logs what is read while it does.

use std::collections::HashMap;
use std::collections::hash_map::Entry as Slot;
use std::time::{Duration, Instant};

use super::publisher::Interrupted;
use super::{Access, Capture, Unsent, Walsender, is_lost, is_open};
use crate::catalog::{Blindness, DescriptorLog, Entry, Event, Followed, Need, Wanted};
use crate::error::{Context, Error, Result};
use crate::failpoint;
use crate::pgwire::PgError;
use crate::pump::{Boundary, BoundaryKind, Changes};
use crate::runtime::Stop;
use crate::telemetry::Durations;
use crate::wal::{Lsn, Oid};

/// The postmaster learns from replay by a signal that it may open. This is ample for that.
const OPENING: Duration = Duration::from_secs(3);
const RECONNECTS: u32 = 3;

/// What the holds need of the run.
pub struct Holds<'a> {
    pub log: &'a DescriptorLog,
    pub access: &'a Access,
    pub databases: &'a [Oid],
    /// Before this the shadow's catalogs may not be whole, or may lack a database.
    pub attach_from: Lsn,
    pub times: &'a Durations,
}

pub(super) struct Holder<'a> {
    holds: Holds<'a>,
    walsender: &'a Walsender,
    stop: &'a Stop,
    sessions: HashMap<Oid, Capture>,
    /// The shadow did not open when it was last waited for.
    stayed_shut: bool,
}

/// Why nothing was read.
enum Unread {
    /// It never can be, at this position.
    Unanswerable(String),
    Failed(Error),
    Unsent(Unsent),
}

impl From<Unsent> for Unread {
    fn from(unsent: Unsent) -> Self {
        Self::Unsent(unsent)
    }
}

impl<'a> Holder<'a> {
    pub fn new(holds: Holds<'a>, walsender: &'a Walsender, stop: &'a Stop) -> Self {
        Self { holds, walsender, stop, sessions: HashMap::new(), stayed_shut: false }
    }

    /// `publish` sends the WAL up to the boundary, and is called only for a hold.
    pub fn boundary(
        &mut self,
        boundary: &Boundary,
        publish: impl FnOnce() -> Result<(), Unsent>,
    ) -> Result<(), Interrupted> {
        let log = self.holds.log;
        let (at, top, database) = (boundary.order(), boundary.top, boundary.database);
        let entry = |event| Entry { at, database, event };
        let mut head = log.head();
        // Several boundaries can share the position at which the log ends.
        let is_decided = match boundary.kind {
            // One that is done has left no timeline, so it can be done again.
            BoundaryKind::Abort { .. } => at < head.covered(),
            BoundaryKind::DatabaseMoved if at == head.covered() => {
                head.catalogs.databases.get(&database).is_none_or(|it| it.captured_at >= at)
            }
            _ => at <= head.covered(),
        };
        if is_decided {
            return Ok(());
        }
        let (need, has_timeline) = (head.catalogs.need(boundary), head.catalogs.has_timeline(top));
        let event = match (&boundary.kind, &need) {
            (&BoundaryKind::Abort { xid }, _) => has_timeline.then_some(Event::Abort { top, xid }),
            (BoundaryKind::DatabaseDropped { tablespaces }, _) => {
                let followed = head.catalogs.databases.get(&database);
                let home = followed.map(|followed| followed.catalog.database.tablespace);
                self.sessions.remove(&database);
                home.is_some_and(|home| tablespaces.contains(&home)).then_some(Event::Dropped)
            }
            (BoundaryKind::Commit { .. }, Need::Nothing) if has_timeline => {
                Some(head.catalogs.event(boundary, Vec::new(), false))
            }
            (_, Need::Nothing) => None,
            (&BoundaryKind::Command { xid, rewrote_catalog, .. }, _)
                if let Some(cause) =
                    self.obstacle(head.catalogs.is_fenced(top), rewrote_catalog) =>
            {
                Some(Event::Fenced { top, xid, cause })
            }
            _ => {
                drop(head);
                let started = Instant::now();
                publish()?;
                let events = self.hold(boundary, &need)?;
                failpoint::reach("catalog read");
                let mut head = log.head();
                head.append_together(events.into_iter().map(entry).collect())?;
                head.sync()?;
                drop(head);
                failpoint::reach("log synced");
                log.advance(at);
                failpoint::reach("hold released");
                self.holds.times.record(started.elapsed());
                return Ok(());
            }
        };
        // These need no sync: they follow from WAL and earlier entries, wherever the shadow is.
        Ok(event.map_or(Ok(()), |event| head.append(entry(event)))?)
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

    fn hold(&mut self, boundary: &Boundary, need: &Need) -> Result<Vec<Event>, Interrupted> {
        let (top, is_move) = (boundary.top, boundary.kind == BoundaryKind::DatabaseMoved);
        let writers = match &boundary.kind {
            BoundaryKind::Command { writers, .. } => writers.as_slice(),
            _ => &[],
        };
        if is_move {
            // A session keeps the directory that it started in.
            self.sessions.remove(&boundary.database);
        }
        let Holds { log, access, .. } = self.holds;
        let read = self.read_at(boundary.at, boundary.database, |capture| {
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
            Ok([event]
                .into_iter()
                .chain(moved.map(|it| Event::Moved(access.complete(it))))
                .collect())
        });
        Ok(match (read, &boundary.kind) {
            (Ok(events), _) => events,
            (Err(Unread::Unsent(unsent)), _) => return Err(unsent.into()),
            (Err(Unread::Unanswerable(cause)), &BoundaryKind::Command { xid, .. }) => {
                vec![Event::Fenced { top, xid, cause }]
            }
            (Err(Unread::Failed(error)), &BoundaryKind::Command { xid, .. }) => {
                vec![Event::Fenced { top, xid, cause: format!("reading it failed: {error}") }]
            }
            (Err(Unread::Unanswerable(cause)), _) => {
                vec![Event::Blind {
                    top,
                    blindness: Blindness { cause, relations: named(boundary, need) },
                }]
            }
            // The shadow stays here, so the next start can try again.
            (Err(Unread::Failed(error)), _) => return Err(error.into()),
        })
    }

    /// Whether a database waits for a capture of everything.
    pub fn has_arrears(&self) -> bool {
        self.arrears().is_some()
    }

    fn arrears(&self) -> Option<(Oid, bool)> {
        let catalogs = &self.holds.log.head().catalogs;
        let is_stale =
            |it: &Followed| it.blindness.is_some() || !it.catalog.database.has_current_descriptors;
        let stale = catalogs.databases.iter().find(|(_, it)| is_stale(it) && !it.dropped);
        let new = self.holds.databases.iter().find(|oid| !catalogs.databases.contains_key(oid));
        stale.map(|(&oid, _)| (oid, true)).or(new.map(|&oid| (oid, false)))
    }

    /// Attaches new databases and reads stale ones afresh, if the shadow can answer at `published`.
    pub fn settle(&mut self, published: Lsn) -> Result<(), Interrupted> {
        while let Some((database, is_attached)) = self.arrears()
            && published >= self.holds.log.head().covered()
            && (is_attached || published >= self.holds.attach_from)
            && is_open(&self.holds.access.state_dir)
        {
            let read = self.read_at(published, database, |capture| {
                Ok((capture.database()?, capture.next_xid()?, capture.read_all()?))
            });
            let (about, horizon, objects) = match read {
                Ok(read) => read,
                Err(Unread::Unanswerable(_)) => break,
                Err(Unread::Unsent(unsent)) => return Err(unsent.into()),
                Err(Unread::Failed(error)) => return Err(error.into()),
            };
            let (about, mut head) = (self.holds.access.complete(about), self.holds.log.head());
            let entry = |event| Entry { at: published, database, event };
            if is_attached {
                let all = Boundary::of_database(BoundaryKind::DatabaseMoved, database, published);
                let event = head.catalogs.event(&all, objects, true);
                head.append_together(vec![entry(event), entry(Event::Moved(about))])?;
            } else {
                head.append(entry(Event::Attach { database: about, horizon, objects }))?;
            }
            head.sync()?;
        }
        Ok(())
    }

    /// Waits until replay stands at `at`, and reads there.
    fn read_at<T>(
        &mut self,
        at: Lsn,
        database: Oid,
        mut read: impl FnMut(&mut Capture) -> Result<T, PgError>,
    ) -> Result<T, Unread> {
        let mut reconnects = 0;
        loop {
            self.walsender.wait_applied(at, self.stop)?;
            if self.walsender.applied() > at {
                return Err(Unread::Unanswerable("the shadow had already replayed past it".into()));
            }
            if !self.sessions.contains_key(&database) {
                self.wait_open()?;
            }
            let error = match self.session(database).and_then(&mut read) {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            self.sessions.remove(&database);
            if !is_lost(&error) || reconnects == RECONNECTS {
                let failed =
                    Err(error).context(|| format!("cannot read the shadow's catalog at {at}"));
                return failed.map_err(Unread::Failed);
            }
            std::thread::sleep(Duration::from_millis(200) * reconnects);
            reconnects += 1;
        }
    }

    fn wait_open(&mut self) -> Result<(), Unread> {
        let since = Instant::now();
        while !is_open(&self.holds.access.state_dir) {
            if self.stop.requested() {
                return Err(Unsent::Stopped.into());
            } else if self.stayed_shut || since.elapsed() > OPENING {
                self.stayed_shut = true;
                return Err(Unread::Unanswerable(
                    "the restarted shadow needed more WAL to open".into(),
                ));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    fn session(&mut self, database: Oid) -> Result<&mut Capture, PgError> {
        let access = self.holds.access;
        match self.sessions.entry(database) {
            Slot::Occupied(open) => Ok(open.into_mut()),
            Slot::Vacant(slot) => {
                let connection = access.connect(database)?;
                Ok(slot.insert(Capture::new(connection, access.module.as_ref().ok())?))
            }
        }
    }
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
