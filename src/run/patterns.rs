//! Holds the table names that the operator gave against the source's tables.

use std::cell::RefCell;
use std::collections::BTreeMap;

use crate::error::{Error, Result};
use crate::pgwire::ConnInfo;
use crate::selection::{Pattern, Selection};
use crate::sink::SinkName;
use crate::source::shadow_relations::{self, ShadowRelationFilter};
use crate::source::tables::{self, Listed};
use crate::wal::Oid;

/// Refuses patterns that match nothing, or match what the shadow cannot keep.
pub fn check_shadow_rels(
    source: &ConnInfo,
    databases: &[String],
    patterns: &[Pattern],
    keep_going: &dyn Fn() -> bool,
) -> Result<()> {
    let unmatched = RefCell::new(patterns.to_vec());
    let chooses = |schema: &str, table: &str| {
        unmatched.borrow_mut().retain(|pattern| !pattern.matches(schema, table));
        patterns.iter().any(|pattern| pattern.matches(schema, table))
    };
    shadow_relations::check(
        source,
        &ShadowRelationFilter { databases, chooses: &chooses },
        keep_going,
    )?;
    unmatched.take().first().map_or(Ok(()), |pattern| {
        Err(Error::usage(format!(
            "--shadow-rel {pattern} matches no table or materialized view in a followed database. \
             Correct the pattern, or create the table before the first start"
        )))
    })
}

/// Warns where the options will not give what they seem to ask for.
pub fn warn_of_selection<'a>(
    source: &ConnInfo,
    databases: &[String],
    selection: &Selection,
    sinks: impl Iterator<Item = &'a SinkName>,
) -> Result<()> {
    let mut listings = Vec::new();
    for database in databases {
        let all = tables::list(&source.with_database(database))?;
        let selected = all.values().filter(|it| selection.selects(&all, it.oid));
        let non_heap =
            selected.filter_map(|it| Some(format!("{it} ({})", it.non_heap_method.as_ref()?)));
        warn_of_left_out("only the heap access method can be decoded", database, non_heap);
        listings.push(all);
    }
    warn_of_strays(&listings, selection, sinks);
    Ok(())
}

/// Names each pattern and table setting that has no table. It may be mistyped, or only early.
fn warn_of_strays<'a>(
    listings: &[BTreeMap<Oid, Listed>],
    selection: &Selection,
    mut sinks: impl Iterator<Item = &'a SinkName>,
) {
    let included = selection.include.iter().map(|pattern| ("--table", pattern));
    let excluded = selection.exclude.iter().map(|pattern| ("--exclude-table", pattern));
    let mut patterns: Vec<_> = included.chain(excluded).collect();
    // Every ClickHouse sink has the same.
    let settings = sinks.find_map(|sink| match sink {
        SinkName::ClickHouse(_, settings) => Some(Vec::from_iter(settings.tables.keys())),
        _ => None,
    });
    let mut settings = settings.unwrap_or_default();
    for table in listings.iter().flat_map(BTreeMap::values) {
        patterns.retain(|(_, pattern)| !pattern.matches(&table.schema, &table.name));
        // A partition takes its root's settings.
        settings.retain(|&name| table.is_partition || *name != table.to_string());
    }
    let patterns = patterns.iter().map(|(flag, pattern)| format!("{flag} {pattern}"));
    let settings = settings.iter().map(|name| format!("[clickhouse.tables.{name:?}]"));
    for stray in patterns.chain(settings) {
        tracing::warn!(
            "{stray} applies to no table by its present name. Check its \
             spelling, but keep it if its table was renamed, as it stays with that table"
        );
    }
}

/// Otherwise a partitioned table would seem whole without its unlogged and foreign partitions.
pub fn warn_of_unfollowable(source: &ConnInfo, database: &str, selection: &Selection) {
    // If it cannot be listed, its load will say what is wrong.
    let all = tables::list(&source.with_database(database)).unwrap_or_default();
    let left_out = all.values().filter(|it| it.is_unfollowable && selection.selects(&all, it.oid));
    let names = left_out.map(ToString::to_string);
    warn_of_left_out("unlogged and foreign tables put no rows in WAL", database, names);
}

fn warn_of_left_out(reason: &str, database: &str, names: impl Iterator<Item = String>) {
    const MOST_NAMED: usize = 10;
    let mut names = Vec::from_iter(names);
    if names.len() > MOST_NAMED {
        let more = names.drain(MOST_NAMED..).count();
        names.push(format!("and {more} more"));
    }
    if !names.is_empty() {
        tracing::warn!(
            "{reason}, so these in database {database} are not followed: {}",
            names.join(", ")
        );
    }
}
