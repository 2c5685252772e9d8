//! Keeps the descriptors in step with the commits, and decides which commits are emitted.

use std::cell::LazyCell;
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::HashMap;

use super::descriptors::Descriptors;
use super::event::{Alteration, Cause, Event, Subscriber};
use super::fence::{Fence, check_blind_span, may_have_changed};
use super::gaps::Gaps;
use super::origins::{Origins, Provenance, Provenances};
use super::rows::RowAssembler;
use super::steps::{CatalogStep, CatalogSteps};
use super::walk::{Target, Walk, forget, stamp};
use crate::catalog::{Change, Entry, Event as Logged, FileRole, Followed, LogReader, Need};
use crate::decode::{Message, MessagePlace, TableId};
use crate::error::{Error, Result};
use crate::pump::{Boundary, Head};
use crate::reorder::{Committed, Committer, LoneMessage};
use crate::runtime::Stop;
use crate::telemetry::{RowSkip, RowSkips};
use crate::wal::frame::Span;
use crate::wal::{Locator, LogicalMessage, Lsn, Oid, Xid};

/// It never waits. A commit that it cannot take yet is refused, and must be offered again.
pub struct Resolver<S: Subscriber> {
    pub descriptors: Descriptors,
    pub subscriber: S,
    pub log: LogReader,
    /// Entries taken from the log that lie ahead.
    ahead: VecDeque<Entry>,
    databases: Vec<Oid>,
    /// Every commit that ends at or before this has been emitted.
    pub delivered: Lsn,
    /// A commit that starts at or after this is refused.
    pub until: Lsn,
    /// The last refusal was because the log has yet to cover a boundary.
    pub awaits_log: bool,
    /// Set while a transaction is half emitted, as after an error.
    pub is_in_transaction: bool,
    pub skips: RowSkips,
    stop: Stop,
    targets: HashMap<Locator, Target<S::Route>>,
    rows: RowAssembler,
    gaps: Gaps,
    origins: Origins,
    /// The next segment whose open transactions go in the log. Earlier ones are there already, and
    /// WAL that is read again can start inside a transaction.
    next_segment: Lsn,
}

/// Where among the first `count` entries the database's last blind span ends, if it does.
fn blind_span_end(entries: &VecDeque<Entry>, count: usize, database: Oid) -> Option<usize> {
    let start = (entries.range(..count))
        .rposition(|it| it.database == database && matches!(it.event, Logged::Blind { .. }))?;
    (start..count).find(|&place| {
        let entry = &entries[place];
        entry.database == database && matches!(entry.event, Logged::Commit { top: Xid::NONE, .. })
    })
}

impl<S: Subscriber> Resolver<S> {
    /// `subscribe` is given the descriptors as of `delivered`, but for the end of a blind span in
    /// `blind_databases`, which it has yet to hear of.
    pub fn new(
        log: LogReader,
        databases: Vec<Oid>,
        skipped_origins: Vec<String>,
        (delivered, blind_databases): (Lsn, &[Oid]),
        stop: Stop,
        subscribe: impl FnOnce(&Descriptors) -> Result<S>,
    ) -> Result<Self> {
        let (mut ahead, mut descriptors) =
            (VecDeque::from_iter(log.take()), Descriptors::default());
        let passed = ahead.iter().take_while(|entry| entry.at <= delivered).count();
        let unheard = blind_databases.iter().filter_map(|&it| blind_span_end(&ahead, passed, it));
        let heard = unheard.min().unwrap_or(passed);
        ahead.drain(..heard).for_each(|entry| descriptors.catalogs.apply(entry));
        let is_drain = log.is_read_only();
        let segment_size = log.cluster().segment_size;
        Ok(Self {
            subscriber: subscribe(&descriptors)?,
            descriptors,
            log,
            ahead,
            databases,
            delivered,
            until: Lsn::MAX,
            awaits_log: false,
            is_in_transaction: false,
            skips: RowSkips::default(),
            stop,
            targets: HashMap::default(),
            rows: RowAssembler::default(),
            gaps: Gaps::new(is_drain),
            origins: Origins::new(skipped_origins),
            next_segment: if is_drain { Lsn::MAX } else { segment_size.ceil(delivered + 1) },
        })
    }

    /// Commits that end by this are passed over with no event.
    pub fn silent_until(&self) -> Lsn {
        let starts = self.databases.iter().filter_map(|&it| self.descriptors.start_of(it));
        starts.fold(self.delivered, Lsn::max)
    }

    /// Whether every database has started, and none is yet to be read afresh, as after an upgrade or
    /// a blind span. Either can bring tables that need a load.
    pub fn has_all_descriptors(&self) -> bool {
        let mut attached = self.descriptors.catalogs.databases.values();
        self.databases.iter().all(|&it| self.descriptors.start_of(it).is_some())
            && (self.gaps.is_drain || !attached.any(Followed::is_stale))
    }

    /// Applies the log's entries up to `lsn` that no emitted transaction has taken for itself.
    pub fn catch_up(&mut self, lsn: Lsn) -> Result<()> {
        self.ahead.extend(self.log.take());
        while let Some(entry) = self.ahead.pop_front_if(|entry| entry.at <= lsn) {
            let (at, database) = (entry.at, entry.database);
            if entry.event == Logged::Dropped && self.databases.contains(&database) {
                self.ahead.push_front(entry);
                self.delivered = self.delivered.min(Lsn(at.0.saturating_sub(1)));
                let name = &self.descriptors.catalog(database).database.name;
                return Err(Error::permanent(format!(
                    "database {name} was dropped at {at}. Everything before that is delivered. Leave \
                     it out of --database to follow the others, or run `walpump remove`. If it has \
                     been made again, run `walpump resync`"
                )));
            }
            self.apply(entry)?;
        }
        Ok(())
    }

    fn apply(&mut self, entry: Entry) -> Result<()> {
        let (database, at) = (entry.database, &mut self.descriptors);
        let (changes, cause): (&[Change], _) = match &entry.event {
            Logged::Command { discovered, .. } if !discovered.is_empty() => {
                (discovered, Cause::Discovery)
            }
            Logged::Command { .. } | Logged::Fenced { .. } | Logged::Abort { .. } => {
                at.catalogs.apply(entry);
                return Ok(());
            }
            Logged::Commit { top, changes, .. } => {
                let ends_blindness = !top.is_some() && at.blindness(database).is_some();
                (changes, Cause::Capture { ends_blindness })
            }
            Logged::Detached => (&[], Cause::Detachment),
            _ => (&[], Cause::Capture { ends_blindness: false }),
        };
        let affected = match entry.event {
            Logged::Commit { top, .. } if at.start_of(database).is_none() => {
                at.affected_by(database, at.catalogs.own_changes(top).chain(changes))
            }
            _ if changes.is_empty() => BTreeSet::new(),
            _ => at.affected_by(database, changes),
        };
        let alteration = &Alteration { database, affected, cause };
        self.subscriber.take(at, Event::WillAlter(alteration))?;
        at.catalogs.apply(entry);
        forget(&mut self.targets);
        self.subscriber.take(at, Event::Altered(alteration))
    }

    fn is_covered(&mut self, lsn: Lsn) -> Result<bool> {
        self.awaits_log = !self.log.covers(lsn)?;
        Ok(!self.awaits_log)
    }

    /// Whether the record comes after the start of its database's stream.
    #[inline]
    fn is_emitted(&self, database: Oid, span: Span) -> bool {
        self.descriptors.start_of(database).is_some_and(|start| span.end > start)
    }

    /// Until the start is known the log is asked at every record, so that none slips past it. And a
    /// drain that starts inside a commit record never meets that commit's boundary.
    #[inline]
    fn catch_up_if_due(&mut self, database: Oid, span: Span) -> Result<()> {
        let is_due = self.ahead.front().is_some_and(|entry| entry.at <= span.start);
        if is_due || !self.is_emitted(database, span) { self.catch_up(span.start) } else { Ok(()) }
    }

    /// Whether the log may have something to say about this transaction.
    fn needs_log(&self, committed: &Committed<'_>, is_emitted: bool) -> bool {
        let catalogs = &self.descriptors.catalogs;
        let boundaries = &committed.transaction.boundaries;
        let needs =
            |boundary: &Arc<Boundary>| !is_emitted || catalogs.need(boundary) != Need::Nothing;
        // A restart or a load takes in entries early, and what they drop then looks unknown.
        catalogs.has_timeline(committed.outcome.xid)
            // A drain can start after the commands that this commit's entry is for.
            || !boundaries.is_empty() && self.has_entry_at(committed.span.end)
            || boundaries.iter().any(needs)
            || self.descriptors.blindness(committed.outcome.database).is_some()
    }

    fn has_entry_at(&self, lsn: Lsn) -> bool {
        self.ahead.iter().take_while(|entry| entry.at <= lsn).any(|entry| entry.at == lsn)
    }

    /// The catalog changes of a transaction whose entries have all been taken from the log.
    fn steps<'a>(&mut self, committed: Committed<'a>) -> Result<(CatalogSteps, Option<Fence<'a>>)> {
        let (xid, end) = (committed.outcome.xid, committed.span.end);
        let is_own = |entry: &mut Entry| {
            entry.at == end
                && matches!(entry.event, Logged::Commit { top, .. } | Logged::Blind { top, .. } if top == xid)
        };
        let (mut steps, mut fence) = (CatalogSteps::default(), None);
        match self.ahead.pop_front_if(is_own) {
            Some(Entry { event: Logged::Commit { changes, .. }, .. }) => steps.last = changes,
            Some(blind) => self.apply(blind)?,
            None => {}
        }
        for Entry { at, event, .. } in self.descriptors.catalogs.take_timeline(xid) {
            match event {
                Logged::Command { own, .. } => {
                    steps.queue.push_back(CatalogStep { at, changes: own })
                }
                Logged::Fenced { cause, .. } => {
                    _ = fence.get_or_insert(Fence { committed, from: at, cause })
                }
                _ => {}
            }
        }
        Ok((steps, fence))
    }

    #[inline]
    fn emit(
        &mut self,
        committed: Committed<'_>,
        mut steps: CatalogSteps,
        fence: Option<Fence<'_>>,
        provenances: Provenances,
    ) -> Result<()> {
        let Self { descriptors, subscriber, targets, rows, skips, .. } = self;
        let (database, provenance) = (committed.outcome.database, provenances.of_commit);
        let stamp = stamp(&committed, provenance.origin, committed.span.start);
        let (at, blindness) = (&*descriptors, descriptors.blindness(database));
        let differs = |(id, new): &&Change| at.catalog(database).get(*id) != new.as_ref();
        let altered = LazyCell::new(|| at.affected_by(database, steps.changes().filter(differs)));
        let alters =
            &|oid| altered.contains(&oid) || blindness.is_some_and(|it| may_have_changed(it, oid));
        subscriber.take(at, Event::Begin { database, stamp, alters })?;
        drop(altered);
        if let Some(blindness) = blindness {
            check_blind_span(committed, blindness, at, subscriber)?;
            steps.skips_unknown_files = true;
        }
        fence.map_or(Ok(()), |fence| fence.complete(&mut steps, descriptors, subscriber))?;
        if subscriber.take_rerouted() {
            forget(targets);
        }
        self.is_in_transaction = true;
        let mut boundaries = committed.transaction.boundaries.iter();
        let has_unlogged_file = boundaries.any(|it| it.changes.created_unlogged_file);
        let rewritten = BTreeSet::new();
        Walk {
            descriptors,
            subscriber,
            targets,
            rows,
            skips,
            committed,
            steps,
            rewritten,
            has_unlogged_file,
            provenances,
            provenance,
        }
        .run(&self.stop)?;
        self.is_in_transaction = false;
        Ok(())
    }

    fn skip(&mut self, committed: Committed<'_>, reason: RowSkip) -> Result<()> {
        committed.for_each(|_| {
            self.skips.count(reason);
            Ok(())
        })
    }
}

impl<S: Subscriber> Committer for Resolver<S> {
    #[inline]
    fn follows(&self, database: Oid) -> bool {
        self.databases.contains(&database)
    }

    fn commit(&mut self, committed: Committed<'_>) -> Result<bool> {
        let (span, database) = (committed.span, committed.outcome.database);
        if span.end <= self.delivered {
            return self.skip(committed, RowSkip::AlreadyDelivered).map(|()| true);
        } else if self.stop.requested() || span.start >= self.until {
            return Ok(false);
        } else if !database.is_some() {
            // Under `logical` every commit names its database.
            return Err(self.gaps.rows_unlogged(format_args!(
                "the commit at {} was written under a wal_level below logical",
                span.start
            )));
        }
        let is_emitted = |this: &Self| this.is_emitted(database, span);
        let (mut steps, mut fence, mut provenances) = Default::default();
        self.catch_up_if_due(database, span)?;
        let needs_log = self.needs_log(&committed, is_emitted(self));
        if needs_log {
            if !self.is_covered(span.end)? {
                return Ok(false);
            }
            self.catch_up(span.start + 1)?;
        }
        let is_whole = is_emitted(self) && committed.partial.is_none();
        if is_whole && (committed.origin.is_some() || !committed.transaction.origins.is_empty()) {
            let Some(known) = self.origins.of_transaction(&self.log, &committed)? else {
                self.awaits_log = true;
                return Ok(false);
            };
            provenances = known;
        }
        if is_whole && needs_log {
            (steps, fence) = self.steps(committed)?;
        }
        if !is_emitted(self) {
            self.skip(committed, RowSkip::BeforeStart)?;
            self.catch_up(span.end)?;
        } else if let Some(partial) = committed.partial {
            self.gaps.warn_of_partial(committed, partial);
            self.skip(committed, RowSkip::BeforeFirstSegment)?;
            self.catch_up(span.end)?;
        } else {
            self.emit(committed, steps, fence, provenances)?;
        }
        self.delivered = span.end;
        Ok(true)
    }

    fn message(&mut self, lone: &LoneMessage<'_>) -> Result<bool> {
        let (span, LogicalMessage { database, prefix, content, .. }) = (lone.span, lone.message);
        if span.end <= self.delivered {
            self.skips.count(RowSkip::AlreadyDelivered);
            return Ok(true);
        } else if self.stop.requested() || span.start >= self.until {
            return Ok(false);
        }
        self.catch_up_if_due(database, span)?;
        if !self.is_emitted(database, span) {
            self.skips.count(RowSkip::BeforeStart);
            return Ok(true);
        }
        match self.origins.of_message(&self.log, lone)? {
            None => {
                self.awaits_log = true;
                return Ok(false);
            }
            Some(Provenance { is_skipped: true, .. }) => self.skips.count(RowSkip::SkippedOrigin),
            Some(Provenance { origin, .. }) => {
                let (at, place) =
                    (&self.descriptors, MessagePlace::Alone { lsn: span.end, origin });
                let message =
                    Message { database: &at.catalog(database).database, place, prefix, content };
                self.subscriber.take(at, Event::Message(message))?;
            }
        }
        self.delivered = span.end;
        Ok(true)
    }

    fn database_boundary(&mut self, boundary: &Boundary) -> Result<bool> {
        if boundary.at <= self.delivered {
            return Ok(true);
        } else if boundary.at > self.until {
            self.delivered = self.delivered.max(self.until);
            return Ok(false);
        }
        Ok(self.is_covered(boundary.at)? && self.catch_up(boundary.at).map(|()| true)?)
    }

    /// Under `logical`, only catalogs and the new files of VACUUM FULL get rows with no tuple.
    #[cold]
    fn tupleless(&mut self, head: &Head) -> Result<()> {
        let (lsn, database) = (head.span.start, head.locator.database);
        let followed = self.descriptors.catalogs.databases.get(&database);
        // When WAL is read again, a file that was new then may be a table's by now.
        if lsn >= self.delivered
            && let Some(FileRole::Rows(oid) | FileRole::Toast(oid)) =
                followed.and_then(|it| it.catalog.file(head.locator))
            && self.subscriber.follows(TableId { database, oid })
        {
            let table = self.descriptors.name(TableId { database, oid });
            return Err(self.gaps.rows_unlogged(format_args!(
                "the record at {lsn} changes {table} but has no row, as under a wal_level below logical"
            )));
        }
        self.skips.count(RowSkip::NoRow);
        Ok(())
    }

    fn low_wal_level(&mut self, span: Span, level: &str) -> Result<bool> {
        if span.end <= self.delivered || span.start >= self.until {
            return Ok(span.end <= self.delivered);
        }
        let evidence = format_args!("the source's wal_level is {level} at {}", span.start);
        Err(self.gaps.rows_unlogged(evidence))
    }

    #[inline]
    fn next_segment(&self) -> Lsn {
        self.next_segment
    }

    fn open_at_segment(&mut self, xids: Vec<Xid>) -> Result<()> {
        self.log.note_open(self.next_segment, xids)?;
        self.next_segment += self.log.cluster().segment_size.bytes();
        Ok(())
    }
}
