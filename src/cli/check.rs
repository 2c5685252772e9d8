//! `walpump check`.

use super::follow::FollowArgs;
use super::print;
use crate::error::{Context, Error, Result};
use crate::pgwire::{ConnInfo, quote_ident};
use crate::shadow::{Binaries, Module};
use crate::source::checks;
use crate::source::tables::{self, Listed};
use crate::wal::Major;

/// Check that a first `run` would work, and change nothing
///
/// Each finding comes with its fix. Warnings leave the exit status at 0.
#[derive(clap::Args)]
#[command(after_help = "Example:
  walpump check --source postgres://cdc@db.example/app --table 'sales.*'")]
pub struct Args {
    /// The source, as a libpq URL or key=value string. PG* variables and ~/.pgpass apply
    #[arg(long, value_name = "URL", env = "WALPUMP_SOURCE", hide_env_values = true)]
    source: String,
    #[command(flatten)]
    follow: FollowArgs,
}

fn warn(warning: impl std::fmt::Display) {
    eprintln!("walpump: warning: {warning}");
}

impl Args {
    pub fn run(self) -> Result<()> {
        let source = &ConnInfo::parse(&self.source)?.at_primary();
        let facts = checks::inspect(source, true)?;
        let major = facts.cluster.major;
        print(&format!("ok: PostgreSQL {major}, {source}\n"))?;
        checks::unlimited_slot(source)?.inspect(|warning| warn(warning));
        let mut problems = Vec::new();
        for name in self.follow.databases(source) {
            if facts.databases.iter().any(|(_, existing)| *existing == name) {
                problems.extend(self.check_tables(&source.with_database(&name))?);
            } else {
                warn(format!(
                    "database {name} does not exist. It would be followed once it is created"
                ));
            }
        }
        let unready = (!problems.is_empty()).then(|| Error::permanent(format!(
            "the load would fail. Fix this, or use --exclude-table or --initial-load none:\n- {}",
            problems.join("\n- ")
        )));
        match (self.check_shadow(major), unready) {
            (Err(error), Some(unready)) => {
                Err(Error::new(error.class(), format!("{error}\nAlso, {unready}")))
            }
            (Err(error), None) | (Ok(()), Some(error)) => Err(error),
            (Ok(()), None) => print("ready for `walpump run`\n"),
        }
    }

    fn check_shadow(&self, major: Major) -> Result<()> {
        let binaries = Binaries::find(major, self.follow.pg_bin.as_deref())?;
        print(&format!("ok: the shadow's binaries are in {}\n", binaries.dir().display()))?;
        match (!self.follow.no_module).then(|| Module::try_build(&binaries)) {
            Some(Ok(())) => print("ok: the shadow's module builds\n")?,
            Some(Err(error)) => warn(format!(
                "{error}. Without it, schema changes are captured at commit, and values of \
                 extension types cannot be printed"
            )),
            None => {}
        }
        Ok(())
    }

    /// Warns of tables without a key, and returns what would stop the load.
    fn check_tables(&self, source: &ConnInfo) -> Result<Vec<String>> {
        let (database, role) = (source.database(), quote_ident(source.user()));
        let all = tables::list(source)
            .context(|| format!("cannot list the tables of database {database}"))?;
        let selection = self.follow.tables.selection();
        let is_selected = |table: &&Listed| table.has_rows && selection.selects(&table.names(&all));
        let selected: Vec<_> = all.values().filter(is_selected).collect();
        if selected.is_empty() && !selection.include.is_empty() {
            warn(format!("--table selects nothing in database {database} yet"));
        }
        let mut problems = Vec::new();
        for table in &selected {
            let (name, quoted) = (format!("{table} in database {database}"), table.quoted());
            if !table.has_identity {
                let (or, identity) = match table.has_primary_key {
                    true => ("Run", "DEFAULT"),
                    false => ("Give it a primary key that is not deferrable, or run", "FULL"),
                };
                warn(format!(
                    "{name} has no usable key, so its updates and deletes will not say which row \
                     they change. {or}:\n    ALTER TABLE {quoted} REPLICA IDENTITY {identity};"
                ));
            }
            if self.follow.loads() && !table.may_select {
                problems.push(format!(
                    "The role may not read {name}:\n    GRANT USAGE ON SCHEMA {} TO {role}; \
                     GRANT SELECT ON {quoted} TO {role};",
                    table.quoted_schema()
                ));
            }
            if self.follow.loads() && table.has_row_security {
                problems.push(format!(
                    "Row security may hide rows of {name}:\n    ALTER ROLE {role} BYPASSRLS;"
                ));
            }
        }
        print(&format!("tables selected in database {database}: {}\n", selected.len()))?;
        Ok(problems)
    }
}
