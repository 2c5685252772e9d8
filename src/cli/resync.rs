//! `walpump resync`.

use std::path::PathBuf;

use super::confirm::is_confirmed;
use super::follow::InitialLoad;
use super::values::unless_empty;
use crate::advice::with_state_dir;
use crate::error::{Error, Result};
use crate::pgwire::ConnInfo;
use crate::run::remove::require_stopped;
use crate::run::resync::Resync;
use crate::runtime::Stop;
use crate::selection::Pattern;
use crate::state::Origin;

/// Tie a stopped state to the source as it is now, after confirmation
///
/// This is the way to go on after pg_upgrade, a dump and restore, lost WAL or a diverged source. It
/// makes a new slot and shadow. The sinks keep their tables, and the next run loads each again.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  walpump resync --state /var/lib/walpump
  walpump resync --state /var/lib/walpump --source postgres://cdc@new.example/app --initial-load none")]
pub struct Args {
    /// The state directory of `walpump run`
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
    /// The source, if it has moved. The stored way has no password, but PGPASSWORD and ~/.pgpass apply
    #[arg(long, value_name = "URL", env = "WALPUMP_SOURCE", hide_env_values = true)]
    source: Option<String>,
    /// With none, no table is loaded again. Writes must have stopped before walpump last caught up
    #[arg(
        long,
        value_name = "copy|none",
        default_value = "copy",
        ignore_case = true,
        hide_possible_values = true
    )]
    initial_load: InitialLoad,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    /// Replay these tables in the new shadow, in place of those that the old one had. May be repeated
    #[arg(long, value_name = "PATTERN")]
    shadow_rel: Vec<Pattern>,
    /// The PostgreSQL binaries for the shadow, of the source's present major version
    #[arg(long, value_name = "DIR")]
    pg_bin: Option<PathBuf>,
    /// Do not build or load the module that reads uncommitted schema changes
    #[arg(long)]
    no_module: bool,
}

impl Args {
    pub fn run(self) -> Result<()> {
        self.resync().map_err(|error| with_state_dir(error, &self.state))
    }

    fn resync(&self) -> Result<()> {
        require_stopped(&self.state)?;
        let stored = Origin::of(&self.state)?.source;
        let source = &ConnInfo::parse(unless_empty(&self.source).unwrap_or(&stored))?;
        let keeps_rows = self.initial_load == InitialLoad::None;
        let consequence = match keeps_rows {
            true => "Whatever was written there since walpump stopped will never reach the sinks",
            false => "The next run loads every table again",
        };
        let (state, server) = (self.state.display(), source.without_password());
        if !self.yes
            && !is_confirmed(&format!("Tie the state in {state} to {server}? {consequence}."))
        {
            return Err(Error::usage("nothing has changed. Answer yes, or give --yes"));
        }
        let resync = Resync {
            state: &self.state,
            source,
            keeps_rows,
            shadow_rels: &self.shadow_rel,
            pg_bin: self.pg_bin.as_deref(),
            use_module: !self.no_module,
            stop: &Stop::on_signals()?,
        };
        resync.run()
    }
}
