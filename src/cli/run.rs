//! `walpump run`.

use std::path::PathBuf;

use super::report::ReportArgs;
use super::tables::TableArgs;
use crate::deliver::Pattern;
use crate::error::Result;
use crate::pgwire::ConnInfo;
use crate::pipeline::run::{Run, Until};
use crate::runtime::Stop;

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
    #[arg(long, value_name = "URL")]
    source: String,
    /// Where the shadow and the resume position are kept
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
    /// Where changes go: - (JSON lines on stdout), a file, or null (decode, then discard)
    #[arg(long, default_value = "-")]
    sink: String,
    /// Exit once everything up to this position is delivered and replayed
    #[arg(long, value_name = "LSN|current", value_parser = parse_until)]
    until_lsn: Option<Until>,
    /// Whether the rows that tables already have are emitted first, as `load` lines
    #[arg(
        long,
        value_name = "copy|none",
        default_value = "copy",
        ignore_case = true,
        hide_possible_values = true
    )]
    initial_load: InitialLoad,
    /// Follow this database instead of the URL's. May be repeated, and need not exist yet
    #[arg(long, value_name = "NAME")]
    database: Vec<String>,
    /// Also replay these tables in the shadow, where psql can read them. Fixed at the first start
    #[arg(long, value_name = "PATTERN")]
    shadow_rel: Vec<Pattern>,
    /// The PostgreSQL binaries for the shadow, of the source's major version
    #[arg(long, value_name = "DIR")]
    pg_bin: Option<PathBuf>,
    /// Do not build or load the module that reads uncommitted schema changes
    #[arg(long)]
    no_module: bool,
    #[command(flatten)]
    tables: TableArgs,
    #[command(flatten)]
    report: ReportArgs,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum InitialLoad {
    Copy,
    None,
}

fn parse_until(text: &str) -> Result<Until, String> {
    match text.trim().eq_ignore_ascii_case("current") {
        true => Ok(Until::Current),
        false => text.parse().map(Until::Lsn),
    }
}

impl Args {
    pub fn run(self) -> Result<()> {
        self.report.around(|observed| {
            let source = &ConnInfo::parse(&self.source)?;
            let own_database = [source.database().to_owned()];
            let run = Run {
                source,
                databases: if self.database.is_empty() { &own_database } else { &self.database },
                shadow_rels: &self.shadow_rel,
                initial_load: self.initial_load == InitialLoad::Copy,
                state: &self.state,
                sink: &self.sink.parse()?,
                selection: &self.tables.selection(),
                use_module: !self.no_module,
                pg_bin: self.pg_bin.as_deref(),
                until: self.until_lsn,
                stop: &Stop::on_signals()?,
            };
            run.run(observed)
        })
    }
}
