//! Finds the table that an operator means by a typed name.

use std::collections::BTreeSet;

use super::Pattern;
use crate::catalog::history::{KnownTable, Name};
use crate::error::{Error, Result};

const NEAR_NAMES: usize = 5;
/// Of Jaro-Winkler's measure, where 1 is equal.
const NEAR: f64 = 0.8;

/// The tables that have had the name, never none. The one that has it now comes first.
pub fn find_tables<'a>(
    known: &'a [KnownTable],
    typed: &str,
    database: Option<&str>,
) -> Result<Vec<&'a KnownTable>> {
    let typed = typed.trim();
    let pattern: Pattern =
        typed.parse().or_else(|_| format!("*.{typed}").parse()).map_err(|_| {
            Error::usage(format!("{typed:?} is not a table's name. Write it as in public.orders"))
        })?;
    let tables = of_database(known, database)?;
    let matching = |names: fn(&KnownTable) -> Vec<&Name>| -> BTreeSet<_> {
        let all = tables.iter().flat_map(|it| names(it).into_iter().map(|name| (*it, name)));
        all.filter(|(_, (schema, name))| pattern.matches(schema, name))
            .map(|(table, name)| (&table.database_name, name))
            .collect()
    };
    let mut meant = matching(|table| table.name.iter().collect());
    if meant.is_empty() {
        meant = matching(|table| table.names.iter().collect());
    }
    let has_had = |table: &KnownTable, &(database, name): &(&String, &Name)| {
        table.database_name == *database && table.names.contains(name)
    };
    let holders = tables.iter().filter(|table| meant.iter().any(|name| has_had(table, name)));
    let chosen = match meant.first() {
        None => return Err(unknown(&tables, typed)),
        // A table that changed schemas has had the bare name in each.
        Some(first) if meant.len() == 1 || holders.count() == 1 => first,
        Some(_) => return Err(ambiguous(&meant, typed)),
    };
    let mut found: Vec<_> = tables.iter().copied().filter(|table| has_had(table, chosen)).collect();
    found.sort_by_key(|table| (table.name.as_ref() != Some(chosen.1), table.name.is_none()));
    Ok(found)
}

fn of_database<'a>(known: &'a [KnownTable], database: Option<&str>) -> Result<Vec<&'a KnownTable>> {
    let is_in = |table: &&KnownTable| database.is_none_or(|name| name == table.database_name);
    let tables: Vec<_> = known.iter().filter(is_in).collect();
    match database {
        Some(name) if tables.is_empty() && !known.is_empty() => {
            let names: BTreeSet<_> = known.iter().map(|it| it.database_name.as_str()).collect();
            let names = Vec::from_iter(names).join(", ");
            Err(Error::usage(format!("no table of database {name} is known. Choose from: {names}")))
        }
        _ => Ok(tables),
    }
}

fn ambiguous(meant: &BTreeSet<(&String, &Name)>, typed: &str) -> Error {
    let databases: BTreeSet<_> = meant.iter().map(|(database, _)| database).collect();
    let remedy = match databases.len() {
        1 => "Give its schema, and put a name with capitals in double quotes",
        _ => "Choose with --database",
    };
    let list: Vec<_> = meant
        .iter()
        .map(|(database, (schema, name))| format!("{schema}.{name} in {database}"))
        .collect();
    Error::usage(format!("{typed} may be {}. {remedy}", list.join(", or ")))
}

fn unknown(tables: &[&KnownTable], typed: &str) -> Error {
    let bare = typed.rsplit('.').next().unwrap_or(typed).trim_matches('"').to_lowercase();
    let names: BTreeSet<_> = tables.iter().flat_map(|table| &table.names).collect();
    let score = |name: &Name| strsim::jaro_winkler(&bare, &name.1.to_lowercase());
    let mut near: Vec<_> = names.into_iter().map(|name| (score(name), name)).collect();
    near.retain(|&(score, _)| score >= NEAR);
    near.sort_by(|a, b| b.0.total_cmp(&a.0));
    let near: Vec<_> = near
        .iter()
        .take(NEAR_NAMES)
        .map(|(_, (schema, name))| format!("{schema}.{name}"))
        .collect();
    Error::usage(match near.is_empty() {
        true => {
            format!("no table {typed} is known. Check its name, and that its database is followed")
        }
        false => format!("no table {typed} is known. Near names: {}", near.join(", ")),
    })
}
