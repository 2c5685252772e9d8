//! `walpump run`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Instant;

use super::follow::FollowArgs;
use super::report::ReportArgs;
use crate::deliver::Pattern;
use crate::error::{Error, Result};
use crate::pgwire::ConnInfo;
use crate::pipeline::SinkName;
use crate::pipeline::metrics;
use crate::pipeline::run::{Run, Until};
use crate::runtime::Stop;
use crate::sink::clickhouse::Settings;

/// Follow a live database
///
/// The first start checks the source, makes a replication slot and copies the catalogs into the
/// shadow. Later starts resume where the last one stopped.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  walpump run --source postgres://cdc@db.example/app --state /var/lib/walpump
  walpump run --source 'host=db.example dbname=app' --state state --until-lsn current")]
pub struct Args {
    /// The source, as a libpq URL or key=value string. PG* variables and ~/.pgpass apply
    #[arg(long, value_name = "URL", required_unless_present = "config")]
    #[arg(env = "WALPUMP_SOURCE", hide_env_values = true)]
    source: Option<String>,
    /// Where the shadow and the resume position are kept
    #[arg(long, value_name = "DIR", required_unless_present = "config")]
    state: Option<PathBuf>,
    /// Where changes go: - (JSON lines on stdout), a file, null (decode, then discard), or
    /// ClickHouse as http(s)://user:password@host:port/database
    #[arg(long, default_value = "-", env = "WALPUMP_SINK", hide_env_values = true)]
    sink: String,
    /// Exit once everything up to this position is delivered and replayed
    #[arg(long, value_name = "LSN|current", value_parser = parse_until)]
    until_lsn: Option<Until>,
    /// Also replay these tables in the shadow, where psql can read them. Fixed at the first start
    #[arg(long, value_name = "PATTERN")]
    shadow_rel: Vec<Pattern>,
    /// Serve /metrics and /health here. A bare port is on loopback
    #[arg(long, value_name = "ADDR", value_parser = metrics::parse_address)]
    metrics: Option<SocketAddr>,
    /// Read options from this TOML file. Flags win over it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The configuration file's `[clickhouse]` section, as JSON
    #[arg(long, hide = true, value_parser = |text: &str| serde_json::from_str::<Settings>(text))]
    clickhouse: Option<Settings>,
    #[command(flatten)]
    follow: FollowArgs,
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
    pub fn run(self) -> Result<()> {
        let started = Instant::now();
        self.report.around(|observed| {
            let missing = |key| {
                Error::usage(format!(
                    "the configuration file has no `{key}`. Add it, or give --{key}"
                ))
            };
            let source = &ConnInfo::parse(self.source.as_ref().ok_or_else(|| missing("source"))?)?;
            let state = self.state.as_ref().ok_or_else(|| missing("state"))?;
            if let Some(address) = self.metrics {
                metrics::serve(address, state, observed)?;
            }
            let run = Run {
                source,
                databases: &self.follow.databases(source),
                shadow_rels: &self.shadow_rel,
                initial_load: self.follow.loads(),
                state,
                sink: &match self.sink.parse()? {
                    SinkName::ClickHouse(url, _) => {
                        SinkName::ClickHouse(url, self.clickhouse.clone().unwrap_or_default())
                    }
                    sink => sink,
                },
                selection: &self.follow.tables.selection(),
                encoders: self.report.encoders,
                use_module: !self.follow.no_module,
                pg_bin: self.follow.pg_bin.as_deref(),
                until: self.until_lsn,
                stop: &Stop::on_signals()?,
                before_forced_exit: &|| self.report.write_now(observed, started),
            };
            run.run(observed)
        })
    }
}
