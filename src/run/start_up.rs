//! The end of start-up: each database starts once the transactions open at its capture have ended.

use std::time::{Duration, Instant};

use super::money;
use super::options::{Run, Until};
use super::setup::Setup;
use crate::catalog::{Entry, Event};
use crate::error::Result;
use crate::monitor::Observed;
use crate::shadow;
use crate::source::writers::{self, Older};
use crate::source::{self, checks};
use crate::telemetry::SinkPositions;
use crate::wal::{Lsn, Oid, page};

const ASK_EVERY: Duration = Duration::from_millis(200);
const ASK_AGAIN_SOONEST: Duration = Duration::from_secs(1);
const ASK_AGAIN_LATEST: Duration = Duration::from_secs(60);

pub struct StartUp<'a> {
    run: &'a Run<'a>,
    setup: &'a Setup,
    pub is_over: bool,
    /// `--until-lsn`, once it is known.
    pub until: Option<Lsn>,
    asked: Option<Instant>,
    waiting_for: Vec<String>,
    /// When a catalog last changed on the source, and when it was last asked.
    catalog_changed: Instant,
    looked: Instant,
}

impl<'a> StartUp<'a> {
    pub fn new(run: &'a Run<'a>, setup: &'a Setup) -> Self {
        let mut start_up = Self {
            run,
            setup,
            is_over: false,
            until: None,
            asked: None,
            waiting_for: Vec::new(),
            catalog_changed: Instant::now(),
            looked: Instant::now(),
        };
        match run.until {
            Some(Until::Lsn(until)) => start_up.set_until(until),
            Some(Until::Current) if start_up.unstarted().is_empty() => {
                start_up.set_until(setup.flush)
            }
            Some(Until::Current) | None => {}
        }
        start_up
    }

    fn set_until(&mut self, until: Lsn) {
        // The insert position is past the page header when the last record ends with its page.
        let page = page::floor(until);
        let is_page_start = until <= page + self.setup.origin.cluster.header_bytes(page);
        self.until = Some(if is_page_start { page } else { until });
    }

    /// An idle source may have flushed a record only up to a page's end, and the rest can take many
    /// seconds. All up to there is delivered once the records before that one are.
    pub fn stop_before_cut_record(&mut self, sink: &SinkPositions) {
        if let Some(until) = self.until.filter(|&until| until == page::floor(until))
            && sink.delivered < until
            && until <= sink.examined
        {
            self.set_until(sink.delivered);
        }
    }

    fn unstarted(&self) -> Vec<Oid> {
        let catalogs = &self.setup.log.head().catalogs;
        let is_unstarted =
            |oid: &Oid| catalogs.databases.get(oid).is_none_or(|it| it.start.is_none());
        self.setup.databases.oids().into_iter().filter(is_unstarted).collect()
    }

    /// Errors of class `Retry` mean that the source is lost.
    pub fn proceed(&mut self, observed: &Observed, applied: Lsn) -> Result<()> {
        if self.is_over || self.asked.is_some_and(|asked| asked.elapsed() < ASK_EVERY) {
            return Ok(());
        }
        self.unstarted().into_iter().try_for_each(|database| self.start(database, observed))?;
        if !self.unstarted().is_empty()
            || applied == Lsn::NONE
            || !shadow::is_open(&self.setup.access.state_dir)
        {
            return Ok(());
        }
        if self.run.until.is_some() && self.until.is_none() {
            self.set_until(checks::flush_position(self.run.source)?);
        }
        self.is_over = true;
        tracing::info!("streaming; the shadow is open at {applied}");
        Ok(())
    }

    /// Whether a pending database has been created, or `lc_monetary` has changed. The source is
    /// asked soon after a catalog change, which shows in WAL before it does in SQL, and then less
    /// and less often.
    pub fn is_set_up_outdated(&mut self, catalog_changed: bool) -> Result<bool> {
        if catalog_changed {
            self.catalog_changed = Instant::now();
        }
        let (source, Setup { databases, log, lc_monetary, .. }) = (self.run.source, self.setup);
        let shortest = if databases.pending.is_empty() { ASK_AGAIN_SOONEST } else { ASK_EVERY };
        let interval = (self.catalog_changed.elapsed() / 2).clamp(shortest, ASK_AGAIN_LATEST);
        if self.looked.elapsed() < interval {
            return Ok(false);
        }
        self.looked = Instant::now();
        Ok(!databases.pending.is_empty()
            && checks::any_database_exists(source, &databases.pending)?
            || money::is_used(log)
                && money::has_changed(log, &source::money::decimals(source, lc_monetary)?))
    }

    fn start(&mut self, database: Oid, observed: &Observed) -> Result<()> {
        let log = &self.setup.log;
        let horizon = log.head().catalogs.databases.get(&database).map(|followed| followed.horizon);
        let Some(horizon) = horizon else { return Ok(()) };
        match writers::older_than(self.run.source, database, horizon)? {
            Older::Open(open) => {
                if open != self.waiting_for && self.asked.is_some() {
                    let list = open.join(", ");
                    tracing::info!("waiting for transactions that were open at the start: {list}");
                    self.waiting_for = open;
                }
                self.asked = Some(Instant::now());
                Ok(())
            }
            Older::Ended(position) => {
                let mut head = log.head();
                // The decoder asks under this lock at each commit, so it has skipped none past this.
                let from = position.max(observed.stream.received.get());
                let at = head.covered();
                head.append(Entry { at, database, event: Event::Start { from } })?;
                head.sync()
            }
        }
    }
}
