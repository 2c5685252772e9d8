//! `walpump remove`.

use std::path::PathBuf;

use super::confirm::is_confirmed;
use super::values::unless_empty;
use crate::error::{Error, Result};
use crate::pgwire::ConnInfo;
use crate::run::remove::Removal;

/// Drop the replication slot and remove the state, after confirmation
///
/// The sink, and files that walpump did not make, are kept. The next run starts afresh.
#[derive(clap::Args)]
#[command(after_help = "Example:
  walpump remove --state /var/lib/walpump")]
pub struct Args {
    /// The state directory of `walpump run`
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    /// Reach the source this way. The stored way has no password, but PGPASSWORD and ~/.pgpass apply
    #[arg(long, value_name = "URL", env = "WALPUMP_SOURCE", hide_env_values = true)]
    source: Option<String>,
    /// Remove the state even if the slot cannot be dropped
    #[arg(long)]
    force: bool,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let source = unless_empty(&self.source).map(ConnInfo::parse).transpose()?;
        let removal = Removal::plan(&self.state)?;
        if !self.yes {
            let slot = removal.slot.as_ref().map(|slot| format!(" and drop slot {slot}"));
            let question = format!(
                "Remove the state in {}{}? The stream cannot be resumed afterwards.",
                self.state.display(),
                slot.unwrap_or_default()
            );
            if !is_confirmed(&question) {
                return Err(Error::usage("nothing was removed. Answer yes, or give --yes"));
            }
        }
        removal.run(source, self.force)
    }
}
