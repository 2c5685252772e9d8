//! `walpump check`.

use super::destination::require_writable;
use super::follow::FollowArgs;
use super::print;
use crate::error::{Context, Error, Result};
use crate::pgwire::{ConnInfo, quote_ident};
use crate::pipeline::{SinkName, patterns};
use crate::shadow::{Binaries, Module};
use crate::source::checks;
use crate::source::tables::{self, Listed};
use crate::wal::Major;

/// Check that a first `run` would work, and change nothing
///
/// Each finding comes with its fix. Warnings leave the exit status at 0.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  walpump check --source postgres://cdc@db.example/app --table 'sales.*'
  walpump check --config walpump.toml")]
pub struct Args {
    #[command(flatten)]
    follow: FollowArgs,
}

fn warn(warning: impl std::fmt::Display) {
    eprintln!("walpump: warning: {warning}");
}

impl Args {
    pub fn run(self) -> Result<()> {
        let (source, sink) = (&self.follow.source()?, &self.follow.sink()?);
        let facts = checks::inspect(source, true)?;
        let major = facts.cluster.major;
        print(&format!("ok: PostgreSQL {major}, {source}\n"))?;
        checks::unlimited_slot(source)?.inspect(|warning| warn(warning));
        let exists = |name: &String| facts.databases.iter().any(|(_, existing)| existing == name);
        let (databases, pending): (Vec<_>, Vec<_>) =
            self.follow.databases(source).into_iter().partition(exists);
        for name in pending {
            warn(format!(
                "database {name} does not exist. It would be followed once it is created"
            ));
        }
        let outcomes = [
            self.check_shadow(major),
            self.check_shadow_rels(source, &databases),
            self.check_load(source, &databases),
            patterns::warn_of_selection(source, &databases, &self.follow.tables.selection(), sink),
            check_sink(sink),
        ];
        let errors = outcomes.into_iter().filter_map(Result::err).filter(|it| !it.is_closed_pipe());
        match errors.reduce(|all, next| Error::new(all.class(), format!("{all}\nAlso, {next}"))) {
            Some(error) => Err(error),
            None => print("ready for `walpump run`\n"),
        }
    }

    fn check_shadow_rels(&self, source: &ConnInfo, databases: &[String]) -> Result<()> {
        if self.follow.shadow_rel.is_empty() {
            return Ok(());
        }
        patterns::check_shadow_rels(source, databases, &self.follow.shadow_rel, &|| true)?;
        print("ok: the shadow can keep what --shadow-rel chooses\n")
    }

    fn check_load(&self, source: &ConnInfo, databases: &[String]) -> Result<()> {
        let mut problems = Vec::new();
        for name in databases {
            problems.extend(self.check_tables(&source.with_database(name))?);
        }
        if problems.is_empty() {
            return Ok(());
        }
        Err(Error::permanent(format!(
            "the load would fail. Fix this, or use --exclude-table or --initial-load none:\n- {}",
            problems.join("\n- ")
        )))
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
        let is_selected = |table: &&Listed| table.has_rows && selection.selects(&all, table.oid);
        let selected: Vec<_> = all.values().filter(is_selected).collect();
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

fn check_sink(sink: &SinkName) -> Result<()> {
    sink.check()?;
    match sink {
        SinkName::ClickHouse(url, _) => print(&format!("ok: ClickHouse answers at {url}\n"))?,
        // Its directory may be the state's, which `run` makes.
        SinkName::File(file) => require_writable("--sink", file, None).unwrap_or_else(warn),
        SinkName::Stdout | SinkName::Null => {}
    }
    Ok(())
}
