//! Follows a live source. Whatever breaks, the cure is the same: a new pass from the checkpoint.

use std::path::Path;
use std::time::{Duration, Instant};

use super::Observed;
use super::pass::{Ended, Pass};
use super::setup::{Setup, set_up};
use super::state::{Checkpoint, Origin, StateDir};
use crate::error::{Error, Result};
use crate::pgwire::ConnInfo;
use crate::runtime::Stop;
use crate::shadow::{Binaries, Settings, Shadow, Walsender};
use crate::source::slot;
use crate::wal::Lsn;

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(5);
/// A shadow that dies this often with no replay in between will not recover by itself.
const SHADOW_ATTEMPTS: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    Lsn(Lsn),
    /// The source's flush position once start-up is over.
    Current,
}

pub struct Run<'a> {
    pub source: &'a ConnInfo,
    pub state: &'a Path,
    pub pg_bin: Option<&'a Path>,
    pub until: Option<Until>,
    pub stop: &'a Stop,
}

/// What outlives a pass.
pub(super) struct Supervisor<'a> {
    pub run: &'a Run<'a>,
    pub observed: &'a Observed,
    pub state: &'a StateDir,
    pub origin: &'a Origin,
    pub walsender: &'a Walsender,
    pub checkpoint: Checkpoint,
    pub until: Option<Until>,
    pub started: bool,
}

impl Run<'_> {
    pub fn run(&self, observed: &Observed) -> Result<()> {
        let state = StateDir::lock(self.state)?;
        let Setup { binaries, origin, checkpoint } =
            match set_up(self.source, &state, self.pg_bin, self.stop) {
                Err(_) if self.stop.requested() => return Ok(()),
                setup => setup?,
            };
        let walsender = Walsender::listen(&state.path, &state.owner, origin.cluster)?;
        let mut supervisor = Supervisor {
            run: self,
            observed,
            state: &state,
            origin: &origin,
            walsender: &walsender,
            checkpoint,
            until: self.until,
            started: false,
        };
        supervisor.supervise(&binaries)?;
        let released = observed.stream.released.get();
        if released > observed.stream.slot.get()
            && let Err(error) = slot::advance(self.source, &origin.slot, released)
        {
            eprintln!("walpump: {error}. The next run will move it");
        }
        Ok(())
    }
}

impl Supervisor<'_> {
    fn start_shadow(&self, binaries: &Binaries) -> Result<Shadow> {
        let settings =
            Settings { major: self.origin.cluster.major, limits: self.checkpoint.limits };
        Shadow::start(&self.state.path, binaries, &self.state.owner, &settings)
    }

    fn supervise(&mut self, binaries: &Binaries) -> Result<()> {
        let mut shadow = self.start_shadow(binaries)?;
        let (mut backoff, mut shadow_deaths, mut last_complaint) = (Duration::ZERO, 0, None);
        while self.sleep(backoff) {
            let before = self.checkpoint.reached;
            let ended = Pass::run(self, &mut shadow)?;
            if self.checkpoint.reached != before {
                (backoff, shadow_deaths, last_complaint) = (Duration::ZERO, 0, None);
            }
            match ended {
                Ended::Done => break,
                Ended::ShadowBehind => {}
                Ended::Limits(limits) => {
                    eprintln!("walpump: the source has raised its limits; restarting the shadow");
                    self.checkpoint.limits = self.checkpoint.limits.max(limits);
                    self.state.save_checkpoint(&self.checkpoint)?;
                    shadow.stop();
                    shadow = self.start_shadow(binaries)?;
                }
                Ended::ShadowLost(error) if shadow_deaths + 1 == SHADOW_ATTEMPTS => {
                    return Err(error);
                }
                Ended::ShadowLost(error) => {
                    eprintln!("walpump: {error}\nwalpump: restarting the shadow");
                    shadow_deaths += 1;
                    shadow = self.start_shadow(binaries)?;
                }
                Ended::SourceLost(error) => {
                    if last_complaint.as_ref() != Some(&error) {
                        eprintln!("walpump: {error}. Reconnecting");
                    }
                    last_complaint = Some(error);
                    backoff = (2 * backoff).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
                }
            }
        }
        match self.until {
            Some(_) if self.run.stop.requested() => Err(Error::retry("stopped before --until-lsn")),
            _ => Ok(()),
        }
    }

    /// False: asked to stop.
    fn sleep(&self, duration: Duration) -> bool {
        let until = Instant::now() + duration;
        while !self.run.stop.requested() && Instant::now() < until {
            std::thread::sleep(FIRST_BACKOFF / 2);
        }
        !self.run.stop.requested()
    }
}
