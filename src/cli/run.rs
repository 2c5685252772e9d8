//! `walpump run`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Instant;

use clap::ArgMatches;

use super::destination::require_writable;
use super::follow::{FollowArgs, missing};
use super::hangup::{Hangups, Reread};
use super::report::ReportArgs;
use crate::error::Result;
use crate::monitor::metrics;
use crate::run::{Run, Until, follow};
use crate::runtime::Stop;
use crate::sink::SinkName;
use crate::state::Checkpoint;

/// Follow a live database
///
/// The first start checks the source, makes a replication slot and copies the catalogs into the
/// shadow. Later starts resume where the last one stopped.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  walpump run --source postgres://cdc@db.example/app --state /var/lib/walpump
  walpump run --source 'host=db.example dbname=app' --state state \\
      --sink changes.jsonl --until-lsn current
  walpump run --source postgres://cdc@db.example/app --state replica \\
      --sink http://localhost:8123/app
  walpump run --config walpump.toml")]
pub struct Args {
    /// Where the shadow and the resume position are kept
    #[arg(long, value_name = "DIR", required_unless_present = "config")]
    state: Option<PathBuf>,
    #[command(flatten)]
    follow: FollowArgs,
    /// Exit once everything up to this position is delivered and replayed
    #[arg(long, value_name = "LSN|current", value_parser = parse_until)]
    until_lsn: Option<Until>,
    /// Serve /metrics and /health here. A bare port is on loopback
    #[arg(long, value_name = "ADDR", value_parser = metrics::parse_address)]
    metrics: Option<SocketAddr>,
    #[command(flatten)]
    report: ReportArgs,
}

fn parse_until(text: &str) -> Result<Until, String> {
    match text.trim().eq_ignore_ascii_case("current") {
        true => Ok(Until::Current),
        false => text.parse().map(Until::Lsn),
    }
}

impl Args {
    /// `matches` are what the arguments were made from.
    pub fn run(self, matches: ArgMatches, reread: Reread) -> Result<()> {
        let started = Instant::now();
        self.report.around(self.state.as_deref(), |observed| {
            let (source, delivery) = (&self.follow.source()?, self.follow.delivery()?);
            let state = self.state.as_ref().ok_or_else(|| missing("state"))?;
            // A first start would find this out only after it has made its slot.
            for sink in delivery.sinks().filter(|_| Checkpoint::of(state).is_err()) {
                if let SinkName::File(file) = sink {
                    require_writable("--sink", file, Some(state))?;
                }
            }
            if let Some(address) = self.metrics {
                metrics::serve(address, state, observed)?;
            }
            let (reconfigure, deliveries) = crossbeam::channel::unbounded();
            if self.follow.config.is_some() {
                let command = <Self as clap::Args>::augment_args(clap::Command::new("run"));
                let options = command.get_arguments().map(|it| it.get_id().to_string()).collect();
                let hangups = Hangups { first: matches, reread, options, state_dir: state.clone() };
                hangups.listen(reconfigure.clone())?;
            }
            let run = Run {
                source,
                restore_command: self.follow.restore_command(),
                databases: &self.follow.databases(source),
                shadow_rels: &self.follow.shadow_rel,
                initial_load: self.follow.loads(),
                state,
                deliveries: &deliveries,
                encoders: self.report.encoders,
                use_module: !self.follow.no_module,
                pg_bin: self.follow.pg_bin.as_deref(),
                until: self.until_lsn,
                stop: &Stop::on_signals()?,
                before_forced_exit: &|| self.report.write_now(observed, started),
            };
            follow(&run, delivery, observed)
        })
    }
}
