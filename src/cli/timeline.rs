//! `walpump timeline`.

use super::stdout::print;
use super::tables::NamedTable;
use crate::catalog::history::{self, KnownTable, Period, Standing};
use crate::catalog::{LOG_FILE, LogContents};
use crate::error::{Error, Result};
use crate::selection::find_tables;

/// Show the shapes that a table has had, and where each is in force
///
/// A shape is "committed" if it holds for every transaction. One that holds only for the rows of
/// the transaction that made it is "inside", or "aborted" if a rollback took it back, or "open"
/// until that transaction ends. In an "ambiguous" span the shape is not known, and a row passes
/// only if the shape at commit provably reads it.
///
/// It reads the descriptor log, and works while walpump runs. Old history is compacted away.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  walpump timeline public.orders --state /var/lib/walpump
  walpump timeline orders --database shop --state /var/lib/walpump")]
pub struct Args {
    #[command(flatten)]
    named: NamedTable,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let file = self.named.state.join(LOG_FILE);
        if matches!(file.try_exists(), Ok(false)) {
            return Err(Error::usage(format!(
                "there is no {}. Give --state as `walpump run` had it",
                file.display()
            )));
        }
        let log = LogContents::read(&file)?;
        let known = history::known_tables(&log.entries);
        let tables = find_tables(&known, &self.named.table, self.named.database.as_deref())?;
        let mut text = String::new();
        for table in tables {
            text +=
                &format!("{}\n{}\n", heading(table), rows(&history::periods(&log.entries, table)));
        }
        text += &format!("The log covers {} to {}.\n", log.header.from, log.covered());
        print(&text)
    }
}

fn heading(KnownTable { database_name, oid, name, .. }: &KnownTable) -> String {
    match name {
        Some((schema, name)) => format!("{schema}.{name}, OID {oid} in database {database_name}"),
        None => format!("OID {oid} in database {database_name}, dropped or not committed"),
    }
}

fn rows(periods: &[Period]) -> String {
    let row = |[from, until, xid, standing, change]: [&str; 5]| {
        format!("{from:<13} {until:<13} {xid:<10} {standing:<9}  {change}\n")
    };
    let mut text = row(["FROM", "UNTIL", "XID", "STANDING", "CHANGE"]);
    for Period { from, until, top, standing, changes } in periods {
        let until = until.map_or("-".into(), |until| until.to_string());
        let xid = if top.is_some() { top.to_string() } else { "-".into() };
        let standing = match standing {
            Standing::Committed => "committed",
            Standing::Inside => "inside",
            Standing::Aborted => "aborted",
            Standing::Open => "open",
            Standing::Ambiguous => "ambiguous",
        };
        text += &row([&from.to_string(), &until, &xid, standing, &changes.join("; ")]);
    }
    text
}
