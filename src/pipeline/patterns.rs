//! Holds the table names that the operator gave against the source's tables.

use std::cell::RefCell;

use super::SinkName;
use crate::deliver::{Pattern, Selection};
use crate::error::{Error, Result};
use crate::pgwire::ConnInfo;
use crate::source::chosen::{self, Choice};
use crate::source::tables;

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
    chosen::check(source, &Choice { databases, chooses: &chooses }, keep_going)?;
    unmatched.take().first().map_or(Ok(()), |pattern| {
        Err(Error::usage(format!(
            "--shadow-rel {pattern} matches no table or materialized view in a followed database. \
             Correct the pattern, or create the table before the first start"
        )))
    })
}

/// Names each pattern and table setting that has no table. It may be mistyped, or only early.
pub fn warn_of_strays(
    source: &ConnInfo,
    databases: &[String],
    selection: &Selection,
    sink: &SinkName,
) -> Result<()> {
    let included = selection.include.iter().map(|pattern| ("--table", pattern));
    let excluded = selection.exclude.iter().map(|pattern| ("--exclude-table", pattern));
    let mut patterns: Vec<_> = included.chain(excluded).collect();
    let mut settings = match sink {
        SinkName::ClickHouse(_, settings) => settings.tables.keys().collect(),
        _ => Vec::new(),
    };
    for database in databases {
        if patterns.is_empty() && settings.is_empty() {
            break;
        }
        let all = tables::list(&source.with_database(database))?;
        for table in all.values() {
            let names = table.names(&all);
            patterns.retain(|(_, pattern)| !pattern.matches(names[0].0, names[0].1));
            // A partition takes its root's settings.
            settings.retain(|&name| names.len() > 1 || *name != table.to_string());
        }
    }
    let patterns = patterns.iter().map(|(flag, pattern)| format!("{flag} {pattern}"));
    let settings = settings.iter().map(|name| format!("[clickhouse.tables.{name:?}]"));
    for stray in patterns.chain(settings) {
        eprintln!("walpump: warning: {stray} applies to no table so far. Check its spelling");
    }
    Ok(())
}

/// Otherwise a partitioned table would seem whole without its unlogged and foreign partitions.
pub fn warn_of_unfollowable(source: &ConnInfo, database: &str, selection: &Selection) {
    const MOST_NAMED: usize = 10;
    // If it cannot be listed, its load will say what is wrong.
    let all = tables::list(&source.with_database(database)).unwrap_or_default();
    let left_out =
        all.values().filter(|it| it.is_unfollowable && selection.selects(&it.names(&all)));
    let mut names: Vec<_> = left_out.map(ToString::to_string).collect();
    if names.len() > MOST_NAMED {
        let more = names.drain(MOST_NAMED..).count();
        names.push(format!("and {more} more"));
    }
    if !names.is_empty() {
        eprintln!(
            "walpump: warning: unlogged and foreign tables put no rows in WAL, so these in database \
             {database} are not followed: {}",
            names.join(", ")
        );
    }
}
