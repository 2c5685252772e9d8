//! The JSON lines of a run, each checked against the format's promises.

use std::collections::HashMap;
use std::fs;
use std::ops::Index;

use serde_json::{Map, Value};
use walpump::wal::Lsn;

use super::{Follower, Replica};

const NAMES: [&str; 5] = ["op", "db", "schema", "table", "oid"];
const STAMP: [&str; 4] = ["xid", "lsn", "commit_lsn", "commit_time"];

/// One line. `line["new"]["id"]` reads it.
#[derive(Clone, Debug, PartialEq)]
pub struct Line(pub Value);

impl Index<&str> for Line {
    type Output = Value;

    fn index(&self, key: &str) -> &Value {
        &self.0[key]
    }
}

impl Line {
    #[track_caller]
    pub fn text(&self, key: &str) -> &str {
        self[key].as_str().unwrap_or_else(|| panic!("{key} is not a string in {}", self.0))
    }

    pub fn op(&self) -> &str {
        self.text("op")
    }

    /// `lsn` or `commit_lsn`.
    pub fn lsn(&self, key: &str) -> Lsn {
        self.text(key).parse().unwrap()
    }

    /// A `commit` or `message` line has none.
    pub fn has_table(&self) -> bool {
        !matches!(self.op(), "commit" | "message")
    }

    /// The database and the table's OID.
    pub fn table_id(&self) -> (String, u64) {
        (self.text("db").to_owned(), self["oid"].as_u64().unwrap())
    }

    /// The table, with its schema unless that is `public`.
    pub fn name(&self) -> String {
        match self.text("schema") {
            "public" => self.text("table").to_owned(),
            schema => format!("{schema}.{}", self.text("table")),
        }
    }

    /// The `name` of each column of a `schema` line.
    pub fn column_names(&self) -> Vec<&str> {
        self.list("columns").iter().map(|column| column["name"].as_str().unwrap()).collect()
    }

    /// Empty if the key is absent.
    pub fn list(&self, key: &str) -> &[Value] {
        self[key].as_array().map_or(&[], Vec::as_slice)
    }

    /// Such as `schema t id,v`, `insert t 1,a`, `update t 2,<unchanged> old 1` or `drop s.t`.
    fn summary(&self, schema: Option<&Line>) -> String {
        let origin = self.0.get("origin").map(|name| format!(" from {name}")).unwrap_or_default();
        match self.op() {
            "message" => {
                let content = self["content"].as_str().unwrap_or("<hex>");
                return format!("message {} {content:.60}{origin}", self.text("prefix"));
            }
            "commit" => return format!("commit {}{origin}", self["changes"]),
            _ => {}
        }
        let columns = schema.map(Line::column_names).unwrap_or_default();
        let values = |row: &Map<String, Value>, absent: Option<&str>| {
            let shown = columns.iter().filter_map(|&name| match row.get(name) {
                Some(Value::String(text)) if text.len() > 60 => {
                    Some(format!("<{} bytes>", text.len()))
                }
                Some(Value::String(text)) => Some(text.clone()),
                Some(value) => Some(value.to_string()),
                None => absent.map(str::to_owned),
            });
            shown.collect::<Vec<_>>().join(",")
        };
        let mut words = vec![self.op().to_owned(), self.name()];
        words.extend((self.op() == "schema").then(|| columns.join(",")));
        words.extend(self["new"].as_object().map(|new| values(new, Some("<unchanged>"))));
        words.extend(self["old"].as_object().map(|old| format!("old {}", values(old, None))));
        words.join(" ") + &origin
    }

    fn check_keys(&self) {
        let (required, optional): (&[&str], &[&str]) = match self.op() {
            "schema" => (&["columns", "key"], &["root"]),
            "insert" | "load" => (&["new"], &["tid"]),
            "update" => (&["new"], &["old", "unchanged", "tid", "old_tid"]),
            "delete" => (&[], &["old", "old_tid"]),
            "truncate" | "drop" => (&[], &[]),
            "commit" => (&["xid", "commit_lsn", "commit_time", "changes"], &[]),
            "message" => {
                (&["lsn", "prefix", "transactional"], &["content", "content_hex", "prefix_hex"])
            }
            _ => panic!("unknown op in {}", self.0),
        };
        let is_streamed = match self.op() {
            "commit" => false,
            "message" => self["transactional"] == true,
            op => !self["xid"].is_null() || matches!(op, "insert" | "update" | "delete"),
        };
        let stamp: &[&str] = if is_streamed { &STAMP } else { &[] };
        let names = if self.has_table() { &NAMES } else { &NAMES[..2] };
        let (required, optional) =
            ([required, names, stamp].concat(), [optional, &["origin"]].concat());
        let object = self.0.as_object().unwrap();
        assert!(required.iter().all(|&key| !self[key].is_null()), "a key is missing: {}", self.0);
        let is_known = |key: &String| required.contains(&&**key) || optional.contains(&&**key);
        assert!(object.keys().all(is_known), "a key is unknown: {}", self.0);
        for column in self.list("columns") {
            let keys = ["attnum", "name", "type", "nullable", "missing"];
            assert!(keys.iter().all(|key| column.get(key).is_some()), "{}", self.0);
        }
    }

    fn check_row(&self, schema: Option<&Line>) {
        let schema = schema.unwrap_or_else(|| panic!("no schema line before {}", self.0));
        assert_eq!(self.name(), schema.name(), "renamed without a schema line");
        let mut columns = schema.column_names();
        columns.sort_unstable();
        if let Some(new) = self["new"].as_object() {
            let unchanged = self.list("unchanged").iter().map(|name| name.as_str().unwrap());
            let mut named: Vec<_> = new.keys().map(String::as_str).chain(unchanged).collect();
            named.sort_unstable();
            assert_eq!(named, columns, "the row does not fit its schema line: {}", self.0);
        }
        let mut old = self["old"].as_object().into_iter().flat_map(Map::keys);
        assert!(old.all(|name| columns.contains(&&**name)), "unknown old column: {}", self.0);
    }

    fn check_follows(&self, before: &Line) {
        let place = |line: &Line| (line.lsn("commit_lsn"), line.lsn("lsn"));
        assert!(place(before) <= place(self), "out of order:\n{}\n{}", before.0, self.0);
        if before["commit_lsn"] == self["commit_lsn"] {
            let transaction = |line: &Line| (line["xid"].clone(), line["commit_time"].clone());
            assert_eq!(transaction(before), transaction(self), "one commit, two transactions");
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Changes {
    pub lines: Vec<Line>,
    summaries: Vec<String>,
}

impl Changes {
    /// Reads a sink's whole output, and fails on a line that breaks the format.
    pub fn parse(text: &str) -> Self {
        assert!(text.is_empty() || text.ends_with('\n'), "the last line is torn");
        let parse = |line| serde_json::from_str(line).unwrap_or_else(|why| panic!("{why}: {line}"));
        let lines: Vec<_> = text.lines().map(parse).map(Line).collect();
        let (mut schemas, mut summaries, mut last_streamed) = (HashMap::new(), Vec::new(), None);
        let (mut last_of_table, mut loaded) = (HashMap::new(), std::collections::HashSet::new());
        for line in &lines {
            line.check_keys();
            if !line.has_table() {
                if line["transactional"] == true {
                    line.check_follows(last_streamed.replace(line).unwrap_or(line));
                }
                summaries.push(line.summary(None));
                continue;
            }
            match line.op() {
                "schema" => _ = schemas.insert(line.table_id(), line),
                "drop" => _ = schemas.remove(&line.table_id()),
                "truncate" => {}
                _ => line.check_row(schemas.get(&line.table_id()).copied()),
            }
            if !line["xid"].is_null() {
                assert!(line.lsn("lsn") <= line.lsn("commit_lsn"), "{}", line.0);
                line.check_follows(last_of_table.insert(line.table_id(), line).unwrap_or(line));
                // Changes that were spooled during a load come after later ones of other tables.
                if !loaded.contains(&line.table_id()) {
                    line.check_follows(last_streamed.replace(line).unwrap_or(line));
                }
            } else if line.op() == "truncate" {
                loaded.insert(line.table_id());
            }
            summaries.push(line.summary(schemas.get(&line.table_id()).copied()));
        }
        Self { lines, summaries }
    }

    /// A few words for each line, with values in column order.
    pub fn summaries(&self) -> &[String] {
        &self.summaries
    }

    /// The summaries of all but the `schema` lines.
    pub fn row_summaries(&self) -> Vec<String> {
        self.only(|line| line.op() != "schema").summaries
    }

    pub fn only(&self, keeps: impl Fn(&Line) -> bool) -> Self {
        let kept = self.lines.iter().zip(&self.summaries).filter(|(line, _)| keeps(line));
        let (lines, summaries) = kept.map(|(line, words)| (line.clone(), words.clone())).unzip();
        Self { lines, summaries }
    }

    /// The lines of every table that has had this [`Line::name`].
    pub fn of(&self, name: &str) -> Self {
        let named = self.lines.iter().filter(|line| line.has_table() && line.name() == name);
        let ids: std::collections::HashSet<_> = named.map(Line::table_id).collect();
        self.only(|line| line.has_table() && ids.contains(&line.table_id()))
    }

    /// The lines of the tables in a schema.
    pub fn in_schema(&self, schema: &str) -> Self {
        self.only(|line| line["schema"] == schema)
    }

    pub fn replay(&self) -> Replica {
        let mut replica = Replica::default();
        self.lines.iter().filter(|line| line.has_table()).for_each(|line| replica.apply(line));
        replica
    }
}

impl Follower<'_> {
    /// What the file sink holds. Nothing may be writing to it.
    pub fn changes(&self) -> Changes {
        Changes::parse(&fs::read_to_string(self.sink_file()).unwrap())
    }

    /// Asserts that the file sink's lines replay to the rows of every logged table in `app`.
    #[track_caller]
    pub fn assert_equals_source(&self) {
        self.changes().replay().assert_equals(self.source(), "app", |_| true);
    }
}
