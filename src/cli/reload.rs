//! `walpump reload`.

use super::tables::NamedTable;
use crate::catalog::history;
use crate::catalog::{Catalogs, LOG_FILE, LogContents};
use crate::decode::TableId;
use crate::error::{Error, Result};
use crate::selection::find_tables;
use crate::state::Checkpoint;
use crate::state::request_reload;

/// Load one table again, without disturbing the others
///
/// The table's changes are left out until its rows have been read anew, and these replace what the
/// sink has. A running walpump begins at once, and a stopped one when it next starts.
#[derive(clap::Args)]
#[command(after_help = "Example:
  walpump reload public.orders --state /var/lib/walpump")]
pub struct Args {
    #[command(flatten)]
    named: NamedTable,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let checkpoint = Checkpoint::of(&self.named.state)?;
        let roster = checkpoint.foremost().map(|it| it.resume.roster.clone()).unwrap_or_default();
        let entries = LogContents::read(&self.named.state.join(LOG_FILE))?.entries;
        let (known, mut catalogs) = (history::known_tables(&entries), Catalogs::default());
        entries.into_iter().for_each(|entry| catalogs.apply(entry));
        let tables = find_tables(&known, &self.named.table, self.named.database.as_deref())?;
        let id = |table: &history::KnownTable| TableId { database: table.database, oid: table.oid };
        let is_followed = |table: &history::KnownTable| {
            let is_selected =
                |(schema, name): &(String, String)| roster.selection.matches(&[(schema, name)]);
            // The checkpoint lacks a partition that a stuck transaction makes.
            let followed = catalogs.databases.get(&table.database);
            roster.tables.contains(&id(table))
                || followed
                    .is_some_and(|it| table.name.is_some() && roster.wants(&it.catalog, table.oid))
                || table.names.iter().any(is_selected) && !roster.was_excluded(id(table))
        };
        if !is_followed(tables[0]) {
            let table = &self.named.table;
            return Err(Error::usage(format!(
                "{table} is not followed. Add it with --table, which loads it"
            )));
        }
        // A stuck transaction may have dropped an earlier table of this name, and needs that too.
        let dropped =
            tables[1..].iter().filter(|it| it.name.is_none() && roster.tables.contains(&id(it)));
        for table in [&tables[0]].into_iter().chain(dropped) {
            request_reload(&self.named.state, id(table))?;
        }
        tracing::info!(
            "{} will be loaded again. `walpump status` shows how far that is",
            self.named.table
        );
        Ok(())
    }
}
