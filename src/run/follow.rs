//! A run from its lock to its exit.

use std::sync::Arc;

use super::options::{Delivery, Run};
use super::setup::set_up;
use super::state_files::settle_resync;
use super::supervisor::{Outcome, supervise};
use super::watchdog::watched;
use crate::advice::with_state_dir;
use crate::error::{Error, Result};
use crate::monitor::Observed;
use crate::monitor::status::StatusSocket;
use crate::sink::Encoders;
use crate::state::{LastError, StateDir};

fn stopped_early() -> Error {
    Error::retry("stopped before --until-lsn")
}

pub fn follow(run: &Run<'_>, delivery: Delivery, observed: &Arc<Observed>) -> Result<()> {
    let state = StateDir::lock(run.state)?;
    settle_resync(&state.path, run.source)?;
    let _socket = StatusSocket::listen(&state, run.source, observed)?;
    let work = || follow_each_set_up(run, &state, delivery, observed);
    let result = watched(run.stop, &state.path, || exit_now(run), work);
    let result = result.map_err(|error| with_state_dir(error, &state.path));
    // The run's own error matters more than a failure to keep it, as on a full disk.
    _ = match &result {
        Err(error) if !error.is_closed_pipe() => LastError::keep(&state.path, error),
        Ok(()) if !run.stop.requested() => LastError::clear(&state.path),
        _ => Ok(()),
    };
    result
}

fn exit_now(run: &Run<'_>) -> ! {
    let failure = (run.before_forced_exit)().err().or(run.until.map(|_| stopped_early()));
    failure.iter().for_each(|error| tracing::error!("{error}"));
    std::process::exit(failure.map_or(0, |error| error.class() as i32))
}

fn follow_each_set_up(
    run: &Run<'_>,
    state: &StateDir,
    mut delivery: Delivery,
    observed: &Arc<Observed>,
) -> Result<()> {
    let encoders = Encoders::start(run.encoders);
    let mut is_repeated = false;
    loop {
        let outcome = set_up(run, state, &mut delivery, is_repeated)
            .and_then(|made| supervise(run, state, made, &mut delivery, &encoders, observed));
        match outcome {
            Ok(Outcome::SetUpOutdated) => is_repeated = true,
            Ok(Outcome::Arrived) => return Ok(()),
            Err(error) if error.is_stop() => {
                return run.until.map_or(Ok(()), |_| Err(stopped_early()));
            }
            Err(error) => return Err(error),
        }
    }
}
