//! What a run has been asked to do.

use std::path::Path;

use crossbeam::channel::Receiver;

use crate::error::{Error, Result};
use crate::pgwire::ConnInfo;
use crate::runtime::Stop;
use crate::selection::Pattern;
use crate::sink::SinkName;
use crate::source::archive::RestoreCommand;
use crate::subscribe::Options;
use crate::wal::Lsn;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    Lsn(Lsn),
    /// The source's flush position once start-up is over.
    Current,
}

/// What goes to which sinks. It can be changed while the run goes on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Delivery {
    /// Each with the name under which its position is stored.
    pub sinks: Vec<(String, SinkName)>,
    pub options: Options,
}

impl Delivery {
    pub fn new(sinks: Vec<SinkName>, options: Options) -> Result<Self> {
        let mut named = Vec::<(String, SinkName)>::new();
        for sink in sinks {
            let name = sink.to_stored()?;
            if named.iter().any(|(other, _)| *other == name) {
                return Err(Error::usage(format!("the sink {name} is given twice. Give it once")));
            }
            named.push((name, sink));
        }
        Ok(Self { sinks: named, options })
    }

    /// Says that one which was to replace the present one does not.
    pub fn refuse(error: &Error) {
        tracing::error!("the configuration is refused, and nothing has changed: {error}");
    }

    pub fn names(&self) -> Vec<String> {
        self.sinks.iter().map(|(name, _)| name.clone()).collect()
    }

    pub fn sinks(&self) -> impl Iterator<Item = &SinkName> {
        self.sinks.iter().map(|(_, sink)| sink)
    }
}

pub struct Run<'a> {
    pub source: &'a ConnInfo,
    pub restore_command: Option<RestoreCommand>,
    pub state: &'a Path,
    pub databases: &'a [String],
    pub shadow_rels: &'a [Pattern],
    pub initial_load: bool,
    pub pg_bin: Option<&'a Path>,
    pub encoders: Option<usize>,
    pub use_module: bool,
    pub until: Option<Until>,
    pub stop: &'a Stop,
    /// Each replaces the one before it.
    pub deliveries: &'a Receiver<Delivery>,
    /// Called if the process has to exit without [`super::follow`] returning.
    pub before_forced_exit: &'a (dyn Fn() -> Result<()> + Sync),
}
