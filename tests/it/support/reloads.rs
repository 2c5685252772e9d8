//! Counts the loads that a ClickHouse server's log shows. A load from the source makes up for any
//! mistake in streaming, so a test allows none beyond a table's initial one unless it says so.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::Value;

const STATEMENT: &str = "executeQuery: ";
const STAGING: &str = "`_walpump_load_";
const NOTE: &str = "COMMENT 'walpump ";

/// The ClickHouse database, and the OID of a source table or partition.
type Table = (String, u64);

#[derive(Default)]
pub(super) struct Reloads {
    /// The notes of the staging tables that loads from the source are filling.
    staged: HashMap<Table, Value>,
    /// Tables that have had rows or a load already, with their cluster's system identifier.
    known: HashSet<(Table, String)>,
    /// By the `schema.table` that a table had then. Partitions count under their root's.
    counts: BTreeMap<String, usize>,
    allowances: Vec<(String, usize)>,
}

impl Reloads {
    pub fn allow(&mut self, pattern: &str, times: usize) {
        self.allowances.push((pattern.to_owned(), times));
    }

    pub fn read_line(&mut self, line: &str) -> Option<()> {
        let (_, statement) = line.split_once(STATEMENT)?;
        let database = statement.split('`').nth(1)?.to_owned();
        let staged = number_after(statement, STAGING).and_then(|source_database| {
            number_after(statement, &format!("{STAGING}{source_database}_"))
        });
        let has = |words| statement.contains(words);
        if has("CREATE TABLE") {
            self.created(database, staged, note_in(statement)?);
        } else if has("EXCHANGE TABLES") || has("RENAME TABLE") || has("REPLACE PARTITION") {
            self.installed((database, staged?));
        } else {
            // This is how the load of an empty partition ends.
            self.installed((database, number_after(statement, "DROP PARTITION ")?));
        }
        Some(())
    }

    fn created(&mut self, database: String, staged: Option<u64>, note: Value) {
        let table = (database, staged.or(note["owner"]["oid"].as_u64()).unwrap());
        // The stream makes tables too, and fills staging tables with the rows of a rewrite.
        if staged.is_some() && note["load"] != 0 {
            self.staged.insert(table, note);
        } else {
            self.staged.remove(&table);
            self.known.insert((table, note["system"].to_string()));
        }
    }

    fn installed(&mut self, table: Table) {
        let Some(note) = self.staged.remove(&table) else { return };
        if !self.known.insert((table, note["system"].to_string())) {
            *self.counts.entry(note["source"].as_str().unwrap().to_owned()).or_default() += 1;
        }
    }

    /// The tables that were loaded again more often than allowed. Counts and allowances start anew.
    pub fn take_excess(&mut self) -> BTreeMap<String, usize> {
        let (mut counts, allowances) =
            (std::mem::take(&mut self.counts), std::mem::take(&mut self.allowances));
        counts.retain(|name, count| {
            let matches = |pattern: &str| match pattern.strip_suffix('*') {
                Some(prefix) => name.starts_with(prefix),
                None => name == pattern,
            };
            !allowances.iter().any(|(pattern, times)| matches(pattern) && *count <= *times)
        });
        counts
    }
}

fn number_after(text: &str, prefix: &str) -> Option<u64> {
    text.split_once(prefix)?.1.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

/// The JSON in the table's comment, which comes after those of its columns.
fn note_in(statement: &str) -> Option<Value> {
    let (_, comment) = statement.rsplit_once(NOTE)?;
    let json = comment[comment.find('{')?..].replace(r"\'", "'").replace(r"\\", r"\");
    Some(serde_json::Deserializer::from_str(&json).into_iter().next()?.expect(statement))
}
