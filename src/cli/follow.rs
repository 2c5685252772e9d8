//! The options that `run` and `check` share: what is followed, and with which shadow.

use std::path::PathBuf;

use super::tables::TableArgs;
use crate::pgwire::ConnInfo;

#[derive(clap::Args)]
pub struct FollowArgs {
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
    /// The PostgreSQL binaries for the shadow, of the source's major version
    #[arg(long, value_name = "DIR")]
    pub pg_bin: Option<PathBuf>,
    /// Do not build or load the module that reads uncommitted schema changes
    #[arg(long)]
    pub no_module: bool,
    #[command(flatten)]
    pub tables: TableArgs,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum InitialLoad {
    Copy,
    None,
}

impl FollowArgs {
    pub fn loads(&self) -> bool {
        self.initial_load == InitialLoad::Copy
    }

    pub fn databases(&self, source: &ConnInfo) -> Vec<String> {
        if self.database.is_empty() {
            vec![source.database().into()]
        } else {
            self.database.clone()
        }
    }
}
