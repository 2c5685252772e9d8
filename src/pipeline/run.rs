//! Follows a live source. Whatever breaks, the cure is the same: a new pass from the checkpoint.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::Observed;
use super::SinkName;
use super::checkpointer::Checkpointer;
use super::decoding::Requests;
use super::keeper::Keeper;
use super::last_error::LastError;
use super::output::{home_database, open_sink};
use super::pass::{Ended, Pass};
use super::reached::Reached;
use super::setup::{Setup, set_up};
use super::start_up::StartUp;
use super::state::{Checkpoint, StateDir};
use super::status::StatusSocket;
use super::watchdog::watched;
use crate::advice::with_state_dir;
use crate::deliver::{Deliverer, LoadSource, Pattern, Scope, Selection};
use crate::error::{Error, Result};
use crate::pgwire::ConnInfo;
use crate::pump::Mark;
use crate::runtime::Stop;
use crate::shadow::Walsender;
use crate::shadow::wal::Compactor;
use crate::sink::clickhouse::Identity;
use crate::source::slot;
use crate::source::stream::Stream;
use crate::wal::Lsn;

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    Lsn(Lsn),
    /// The source's flush position once start-up is over.
    Current,
}

pub struct Run<'a> {
    pub source: &'a ConnInfo,
    pub state: &'a Path,
    pub sink: &'a SinkName,
    pub databases: &'a [String],
    pub selection: &'a Selection,
    pub shadow_rels: &'a [Pattern],
    pub initial_load: bool,
    pub pg_bin: Option<&'a Path>,
    pub encoders: Option<usize>,
    pub use_module: bool,
    pub until: Option<Until>,
    pub stop: &'a Stop,
    /// Called if the process has to exit without [`Run::run`] returning.
    pub before_forced_exit: &'a (dyn Fn() -> Result<()> + Sync),
}

enum Followed {
    Arrived,
    SetUpOutdated,
}

fn stopped_early() -> Error {
    Error::retry("stopped before --until-lsn")
}

impl Run<'_> {
    pub fn run(&self, observed: &Arc<Observed>) -> Result<()> {
        let state = StateDir::lock(self.state)?;
        let _socket = StatusSocket::listen(&state, self.source, observed)?;
        let result = watched(
            self.stop,
            &state.path,
            || self.exit_now(),
            || self.follow_all(&state, observed),
        );
        let result = result.map_err(|error| with_state_dir(error, &state.path));
        // The run's own error matters more than a failure to keep it, as on a full disk.
        _ = match &result {
            Err(error) if !error.is_closed_pipe() => LastError::keep(&state.path, error),
            Ok(()) if !self.stop.requested() => LastError::clear(&state.path),
            _ => Ok(()),
        };
        result
    }

    fn exit_now(&self) -> ! {
        let failure = (self.before_forced_exit)().err().or(self.until.map(|_| stopped_early()));
        failure.iter().for_each(|error| eprintln!("walpump: error: {error}"));
        std::process::exit(failure.map_or(0, |error| error.class() as i32))
    }

    fn follow_all(&self, state: &StateDir, observed: &Observed) -> Result<()> {
        loop {
            match self.follow(state, observed) {
                Ok(Followed::SetUpOutdated) => {}
                Ok(Followed::Arrived) => return Ok(()),
                Err(error) if error.is_stop() => {
                    return self.until.map_or(Ok(()), |_| Err(stopped_early()));
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn scope(&self, setup: &Setup, checkpoint: &Checkpoint, observed: &Observed) -> Scope {
        let followed = setup.databases.followed.iter();
        let loaded = followed
            .clone()
            .filter(|(_, name)| self.initial_load || checkpoint.awaited.contains(name));
        let load = LoadSource {
            databases: followed
                .map(|(oid, name)| (*oid, self.source.with_database(name)))
                .collect(),
            loads_at_first: loaded.map(|&(oid, _)| oid).collect(),
            progress: Arc::clone(&observed.load),
            sink: observed.sink.clone(),
        };
        Scope {
            databases: setup.databases.oids(),
            selection: self.selection.clone(),
            load: Some(load),
        }
    }

    fn follow(&self, state: &StateDir, observed: &Observed) -> Result<Followed> {
        let (setup, checkpoint, compactor) = set_up(self, state)?;
        let Setup { origin, binaries, log, access, .. } = &setup;
        observed.progress().pending = setup.databases.pending.clone();
        let reached = &Reached::open(state, &checkpoint, compactor.fingerprint)?;
        // A source that cannot be followed is refused before the sink is cut back.
        self.open_stream(&setup, reached, observed, &checkpoint.mark)?;
        let (wal, replay) = (&Arc::clone(&compactor.wal), &access.replay);
        let walsender =
            Walsender::listen(&state.path, &state.owner, Arc::clone(wal), Arc::clone(replay))?;
        let keeper =
            Keeper::start(state, binaries, replay, origin.cluster.major, checkpoint.limits)?;
        let home_database = home_database(self.source, self.databases, &setup.databases.followed);
        let (system, name) = (origin.cluster.system, origin.slot.clone());
        let identity = Identity { system, home_database, name };
        let sink = open_sink(
            self.sink,
            identity,
            self.encoders,
            checkpoint.sink.as_deref(),
            Some(Arc::clone(access)),
            self.stop,
            &observed.sink,
        )?;
        let mut deliverer = Deliverer::new(
            Arc::clone(log),
            sink,
            self.scope(&setup, &checkpoint, observed),
            checkpoint.resume.clone(),
            self.stop.clone(),
        )?;
        let mut checkpointer = Checkpointer::new(state, log, wal, reached, observed, checkpoint);
        checkpointer.save_sink(deliverer.sink().barrier()?)?;
        let start_up = StartUp::new(self, &setup);
        let (run, setup, walsender) = (self, &setup, &walsender);
        let mut pass = Pass {
            run,
            state,
            setup,
            walsender,
            wal,
            reached,
            observed,
            keeper,
            checkpointer,
            start_up,
        };
        let result = self.repeat(&mut pass, &mut deliverer, compactor);
        drop(pass);
        let released = observed.stream.released.get();
        if released > observed.stream.slot.get()
            && let Err(error) = slot::advance(self.source, &origin.slot, released)
        {
            eprintln!("walpump: {error}. The next run will move it");
        }
        result
    }

    pub(super) fn open_stream<'s>(
        &'s self,
        Setup { origin, .. }: &'s Setup,
        reached: &Reached,
        observed: &'s Observed,
        start: &Mark,
    ) -> Result<Stream<'s>> {
        let (cluster, from) = (origin.cluster, start.read_from());
        let mut stream = Stream::open(self.source, cluster, &origin.slot, &observed.stream, from)?;
        reached.check(&mut stream, cluster)?;
        stream.keep_wal()?;
        Ok(stream)
    }

    fn repeat(
        &self,
        pass: &mut Pass<'_>,
        deliverer: &mut Deliverer,
        mut compactor: Compactor,
    ) -> Result<Followed> {
        let mut requests = Requests::new(&pass.state.path);
        let (mut backoff, mut last_complaint) = (Duration::ZERO, None);
        while self.stop.sleep(backoff) {
            let before = pass.observed.stream.received.get();
            let ended = pass.run(deliverer, &mut compactor, &mut requests)?;
            if pass.observed.stream.received.get() != before {
                (backoff, last_complaint) = (Duration::ZERO, None);
            }
            match ended {
                Ended::Arrived => return Ok(Followed::Arrived),
                Ended::SetUpOutdated => return Ok(Followed::SetUpOutdated),
                Ended::Stopped => {}
                Ended::Limits(limits) => {
                    eprintln!("walpump: the source has raised its limits; restarting the shadow");
                    pass.keeper.restart_with(pass.checkpointer.raise_limits(limits)?)?;
                }
                Ended::SourceLost(error) => {
                    pass.observed.progress().source_lost = Some(error.to_string());
                    if last_complaint.as_ref() != Some(&error) {
                        eprintln!("walpump: {error}. Reconnecting");
                    }
                    last_complaint = Some(error);
                    backoff = (2 * backoff).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
                }
            }
        }
        Err(Error::stopped())
    }
}
