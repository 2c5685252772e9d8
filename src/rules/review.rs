//! Holds the rules against the tables at a start, and refuses those that would not do what they say.

use std::collections::BTreeSet;

use tracing::warn;

use super::bindings::Bindings;
use super::list::{Rule, Treatment};
use crate::advice::Problem;
use crate::catalog::{Catalog, Catalogs, Entry, Event, Hierarchy, RelationKind};
use crate::decode::TableId;
use crate::error::{Context, Error, Result};
use crate::pgwire::ConnInfo;
use crate::selection::{Selection, live_columns};
use crate::shadow::Capture;
use crate::source::tables::{self, Derivation};
use crate::wal::{Lsn, Oid};

/// The databases that a run follows.
pub struct SourceScope<'a> {
    pub source: &'a ConnInfo,
    /// Those that exist.
    pub databases: &'a [String],
    /// Some have yet to be created, and may bring the columns that are missing.
    pub has_pending: bool,
    pub selection: &'a Selection,
}

/// Matches the rules with the names that the source has now. The operator wrote them for those,
/// while the stream may still be at a point where the same columns had others.
pub fn review_source(bindings: &mut Bindings, scope: &SourceScope<'_>) -> Result<()> {
    if bindings.is_empty() {
        return Ok(());
    }
    let (mut catalogs, mut refusals, mut warnings) = (Vec::new(), Vec::new(), Vec::new());
    for name in scope.databases {
        let source = scope.source.with_database(name);
        let read = || -> Result<_> {
            let catalog = Capture::read_source(tables::open_for_descriptors(&source)?)?;
            Ok((catalog, tables::derivations(&source)?))
        };
        let (catalog, derivations) =
            read().context(|| format!("cannot hold the rules against database {name}"))?;
        bindings.update_all(&catalog);
        let is_sent = |oid: Oid| {
            catalog.relation(oid).is_some_and(|it| it.file.is_some())
                && scope.selection.selects(&catalog, oid)
        };
        let sent = catalog.relations().filter(|&(oid, _)| is_sent(oid));
        refusals.extend(sent.filter_map(|(oid, _)| excluded_key(bindings, &catalog, oid)));
        let derivations = derivations.iter().filter(|it| is_sent(it.table));
        warnings.extend(derivations.filter_map(|it| uncovered(bindings, &catalog, it)));
        catalogs.push(catalog);
    }
    Problem::merge(warnings).iter().for_each(|warning| warn!("{warning}"));
    let mut refusals: Vec<_> = Problem::merge(refusals).iter().map(Problem::to_string).collect();
    for unmatched in unmatched(bindings, &Vec::from_iter(&catalogs)) {
        match scope.has_pending {
            true => warn!("{unmatched}"),
            false => refusals.push(unmatched),
        }
    }
    refuse(&refusals)
}

/// Matches the rules with the names that a descriptor log has had, for a drain.
pub fn review_log(bindings: &mut Bindings, entries: &[Entry]) -> Result<()> {
    if bindings.is_empty() {
        return Ok(());
    }
    let catalogs = bind_history(bindings, entries, |_, _| true);
    let catalogs: Vec<_> = catalogs.databases.values().map(|it| &it.catalog).collect();
    catalogs.iter().for_each(|catalog| bindings.update_all(catalog));
    refuse(&unmatched(bindings, &catalogs))
}

/// Adds the matches that a sink at `position`, whose descriptors are `at_sink`, has yet to come to.
/// Those of dropped tables are made again, as a restored source may have them.
pub fn follow_log(bindings: &mut Bindings, entries: &[Entry], position: Lsn, at_sink: &Catalogs) {
    let is_known = |id: TableId| {
        at_sink.databases.get(&id.database).is_some_and(|it| it.catalog.relation(id.oid).is_some())
    };
    bind_history(bindings, entries, |id, at| at > position || !is_known(id));
}

/// Matches the rules with a table at each of its changes that `counts`. Returns the last descriptors.
fn bind_history(
    bindings: &mut Bindings,
    entries: &[Entry],
    counts: impl Fn(TableId, Lsn) -> bool,
) -> Catalogs {
    let (mut catalogs, mut touched) = (Catalogs::default(), BTreeSet::new());
    for entry in entries {
        catalogs.apply(entry.clone());
        let Some(followed) = catalogs.databases.get(&entry.database) else { continue };
        if let Event::Attach { objects: changes, .. }
        | Event::Command { own: changes, .. }
        | Event::Commit { changes, .. } = &entry.event
        {
            touched.extend(changes.iter().filter_map(|(id, _)| id.relation()));
        }
        if matches!(entry.event, Event::Attach { .. } | Event::Commit { .. }) {
            // A drain may start before a drop, so dropped tables are not forgotten here.
            let exists = |&oid: &Oid| {
                followed.catalog.relation(oid).is_some()
                    && counts(TableId { database: entry.database, oid }, entry.at)
            };
            bindings
                .update(&followed.catalog, std::mem::take(&mut touched).into_iter().filter(exists));
        }
    }
    catalogs
}

fn refuse(refusals: &[String]) -> Result<()> {
    match refusals {
        [] => Ok(()),
        [only] => Err(Error::usage(only)),
        all => Err(Error::usage(format!("the rules are refused:\n- {}", all.join("\n- ")))),
    }
}

fn full_name(catalog: &Catalog, oid: Oid) -> String {
    let (schema, name) = catalog.name(oid).unwrap_or_default();
    format!("{schema}.{name}")
}

fn column_name(catalog: &Catalog, oid: Oid, attnum: i16) -> Option<&str> {
    let (column, _) = live_columns(catalog.relation(oid)?).find(|&(_, it)| it == attnum)?;
    Some(&column.name)
}

fn treatment(bindings: &Bindings, catalog: &Catalog, oid: Oid, attnum: i16) -> Option<Treatment> {
    let id = TableId { database: catalog.database.oid, oid };
    bindings.rule_for(id, attnum).map(|rule| rule.treatment)
}

fn excluded_key(bindings: &Bindings, catalog: &Catalog, oid: Oid) -> Option<Problem> {
    let is_excluded =
        |&&it: &&i16| treatment(bindings, catalog, oid, it) == Some(Treatment::Exclude);
    let attnum = *catalog.relation(oid)?.key.iter().find(is_excluded)?;
    let problem = Problem::new(
        "exclude_columns has a key column, without which a sink cannot tell rows apart",
        "Put it in hash_columns instead: a hashed key still identifies its row",
    );
    let column = column_name(catalog, oid, attnum)?;
    let object = format!("column {column} of {}", full_name(catalog, oid));
    Some(problem.of(&catalog.database.name, object, None))
}

fn uncovered(bindings: &Bindings, catalog: &Catalog, derivation: &Derivation) -> Option<Problem> {
    let &Derivation { table, generated, input } = derivation;
    let [is_covered, is_secret] =
        [generated, input].map(|attnum| treatment(bindings, catalog, table, attnum).is_some());
    if is_covered || !is_secret {
        return None;
    }
    let problem = Problem::new(
        "a generated column is computed from one that a rule withholds, and is sent as it is",
        "If it gives that away, list it in the rule too",
    );
    let [generated, input] = [generated, input].map(|it| column_name(catalog, table, it));
    let object =
        format!("column {} (from {}) of {}", generated?, input?, full_name(catalog, table));
    Some(problem.of(&catalog.database.name, object, None))
}

/// A message for each rule that has matched nothing. A mistyped name would leave its column uncovered.
fn unmatched(bindings: &Bindings, catalogs: &[&Catalog]) -> Vec<String> {
    let explain = |(rule, tables): (&Rule, Vec<TableId>)| {
        let columns = tables.iter().filter_map(|id| {
            let catalog = *catalogs.iter().find(|it| it.database.oid == id.database)?;
            let columns = live_columns(catalog.relation(id.oid)?);
            Some(columns.map(move |(column, _)| (column.name.clone(), full_name(catalog, id.oid))))
        });
        let tables = catalogs.iter().flat_map(|catalog| {
            let tables = catalog.relations().filter(|(_, it)| it.kind != RelationKind::RowType);
            tables.map(|(oid, _)| (full_name(catalog, oid), catalog.database.name.clone()))
        });
        let fault = match nearest(&rule.column, columns.flatten()) {
            Some((column, table)) => {
                format!("names no column. The nearest is {column:?} of {table}")
            }
            None => match nearest(&rule.pattern.to_string(), tables) {
                Some((table, database)) => format!(
                    "has a pattern that matches no table. The nearest is {table} in database {database}"
                ),
                None => "has a pattern that matches no table".into(),
            },
        };
        let remedy = match rule.column.contains([',', '*']) {
            true => r#"List each column by its whole name, as in ["ssn", "email"]"#,
            false => "Correct it, or create what it names first",
        };
        format!("{rule} {fault}. {remedy}")
    };
    bindings.unmatched().map(explain).collect()
}

/// Of names with their places, the one that takes the fewest edits.
fn nearest(typed: &str, names: impl Iterator<Item = (String, String)>) -> Option<(String, String)> {
    let typed = typed.to_lowercase();
    let distance = |name: &str| strsim::damerau_levenshtein(&typed, &name.to_lowercase());
    names.map(|named| (distance(&named.0), named)).min().map(|(_, named)| named)
}
