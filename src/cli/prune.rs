//! `walpump prune`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use clap::ArgGroup;

use super::values::unless_empty;
use crate::error::{Error, Result};
use crate::selection::{Pattern, Selection};
use crate::sink::SinkName;
use crate::sink::clickhouse::Pruner;
use crate::state::{Checkpoint, Origin};
use crate::subscribe::Roster;
use crate::verify::choose_sinks;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// Free space in ClickHouse: drop the tables that the source has dropped, or purge deleted keys
///
/// It leaves whatever a replay after a crash could need, so it is safe beside a running walpump.
#[derive(clap::Args)]
#[command(group = ArgGroup::new("what").required(true).multiple(true))]
#[command(after_help = "Example:
  walpump prune --state /var/lib/walpump --dropped-tables --older-than-days 30 --deleted-keys")]
pub struct Args {
    /// The state directory of `walpump run`
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
    /// Drop the tables that are kept as NAME__dropped_NUMBER
    #[arg(long, group = "what")]
    dropped_tables: bool,
    /// Only those that were set aside at least this long ago
    #[arg(long, value_name = "DAYS", requires = "dropped_tables")]
    older_than_days: Option<u32>,
    /// Remove the versions that mark keys as deleted. This merges all of a table's parts
    #[arg(long, group = "what")]
    deleted_keys: bool,
    /// Prune only these tables: schema.table, with * for any text. May be repeated
    #[arg(long, value_name = "PATTERN")]
    table: Vec<Pattern>,
    /// Say what would go, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Prune only this sink, or reach the only one this way. Its password is not stored: CLICKHOUSE_PASSWORD applies
    #[arg(long, env = "WALPUMP_SINK", hide_env_values = true)]
    sink: Option<String>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let positions = Checkpoint::of(&self.state)?.subscriptions;
        let (system, mut has_clickhouse) = (Origin::of(&self.state)?.cluster.system, false);
        let names = positions.keys().cloned().collect();
        for (name, sink) in choose_sinks(names, unless_empty(&self.sink))? {
            let (SinkName::ClickHouse(url, _), position) = (sink, &positions[&name]) else {
                continue;
            };
            let pruner = Pruner::open(&url, system, position.sink.as_ref())?;
            self.prune(pruner, &url.database, &position.resume.roster)?;
            has_clickhouse = true;
        }
        match has_clickhouse {
            true => Ok(()),
            false => {
                Err(Error::usage("only a ClickHouse sink can be pruned, and this run has none"))
            }
        }
    }

    fn prune(&self, mut pruner: Pruner, database: &str, roster: &Roster) -> Result<()> {
        let wanted = Selection { include: self.table.clone(), exclude: Vec::new() };
        // Either name may have a dot in it.
        let is_wanted = |source: &str| {
            source
                .match_indices('.')
                .any(|(at, _)| wanted.matches(&[(&source[..at], &source[at + 1..])]))
        };
        let report = |table: &str, what: &str| writeln!(io::stdout(), "{database}.{table}: {what}");
        if self.dropped_tables {
            for table in
                pruner.dropped_tables(DAY * self.older_than_days.unwrap_or(0), &is_wanted)?
            {
                if !self.dry_run {
                    pruner.drop_table(&table)?;
                }
                report(&table, if self.dry_run { "would be dropped" } else { "dropped" })?;
            }
        }
        if self.deleted_keys {
            for keys in pruner.deleted_keys(&|id| roster.unsynced.contains_key(&id), &is_wanted)? {
                let outcome = match self.dry_run {
                    true => "would be purged",
                    false if pruner.purge(&keys)? => "purged",
                    false => "left, as the table was replaced meanwhile",
                };
                report(&keys.table, &format!("{} deleted keys {outcome}", keys.count))?;
            }
        }
        Ok(())
    }
}
