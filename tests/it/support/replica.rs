//! Replays JSON lines into tables as a strict consumer would, and compares them with the source.

use std::collections::{BTreeMap, HashMap};

use serde_json::Value;
use walpump::pgwire::quote_ident;

use super::values::OUTPUT_SETTINGS;
use super::{Line, Source};

/// A JSON object a line for each table whose rows are in WAL.
const TABLES: &str = "
WITH RECURSIVE base (oid, name) AS (
    SELECT oid, typname FROM pg_type WHERE typtype <> 'd'
    UNION ALL SELECT t.oid, base.name FROM pg_type t JOIN base ON t.typbasetype = base.oid
)
SELECT jsonb_build_object('oid', c.oid::int8, 'schema', nspname, 'table', relname,
    'populated', relispopulated, 'columns', (
        SELECT jsonb_agg(jsonb_build_object('attnum', attnum, 'name', attname, 'base', base.name)
                         ORDER BY attnum)
        FROM pg_attribute JOIN base ON base.oid = atttypid
        WHERE attrelid = c.oid AND attnum > 0 AND attgenerated <> 'v'))
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE relkind IN ('r', 'm') AND relpersistence = 'p' AND c.oid >= 16384;";

const NUMBERS: [&str; 5] = ["int2", "int4", "int8", "float4", "float8"];

/// Values by attnum.
type Row = BTreeMap<u64, Value>;

#[derive(Default)]
pub struct Replica {
    tables: BTreeMap<(String, u64), Table>,
}

struct Table {
    schema: Line,
    attnums: HashMap<String, u64>,
    key: Vec<u64>,
    /// With their tuple ids. By those, or else by key, or by the whole row where there is none.
    rows: HashMap<String, Vec<(Option<String>, Row)>>,
    is_by_tid: bool,
    /// A change has named a tuple id that no row had, so a load must follow.
    has_stale_tids: bool,
}

impl Replica {
    pub fn apply(&mut self, line: &Line) {
        let id = line.table_id();
        match (line.op(), self.tables.get_mut(&id)) {
            ("schema", _) => {
                let before = self.tables.remove(&id);
                self.tables.insert(id, Table::new(line, before));
            }
            ("drop", _) => _ = self.tables.remove(&id),
            ("truncate", Some(table)) => (table.rows, table.has_stale_tids) = Default::default(),
            ("truncate", None) => {}
            (_, table) => table.expect("a schema line comes first").change(line),
        }
    }

    /// A table's rows as PostgreSQL prints their values, in the order of the columns.
    pub fn printed_rows(&self, database: &str, oid: u64) -> Vec<Vec<Option<String>>> {
        let printed = |value: &Value| match value {
            Value::Null => None,
            Value::Bool(value) => Some(if *value { "t" } else { "f" }.to_owned()),
            Value::String(text) => Some(text.clone()),
            number => Some(number.to_string()),
        };
        let table = self.tables.get(&(database.to_owned(), oid));
        let rows = table.into_iter().flat_map(|table| table.rows.values().flatten());
        rows.map(|(_, row)| row.values().map(printed).collect()).collect()
    }

    /// The tuple id and the first value of each of a table's rows.
    pub fn by_tid(&self, database: &str, oid: u64) -> Vec<(String, Value)> {
        let rows = self.tables[&(database.to_owned(), oid)].rows.values().flatten();
        rows.map(|(tid, row)| (tid.clone().expect("a tuple id"), row[&1].clone())).collect()
    }

    /// Compares names, columns and rows of the tables whose [`Line::name`] is `followed`.
    /// The replica may hold no other table of `database`.
    #[track_caller]
    pub fn assert_equals(&self, source: &Source, database: &str, followed: impl Fn(&str) -> bool) {
        let listed = source.sql_in(database, TABLES);
        let listed = listed.lines().map(|line| Line(serde_json::from_str(line).unwrap()));
        let listed: Vec<_> = listed.filter(|table| followed(&table.name())).collect();
        for ((_, oid), table) in self.tables.iter().filter(|((db, _), _)| db == database) {
            let is_listed = listed.iter().any(|table| table["oid"] == *oid);
            assert!(is_listed, "{} is not a followed table of the source", table.schema.name());
        }
        let queries: String = listed.iter().map(rows_query).collect();
        let printed = source.sql_in(database, &format!("{OUTPUT_SETTINGS}{queries}"));
        let mut printed = printed.lines();
        for table in &listed {
            let rows = printed.by_ref().take_while(|&line| line != "end");
            let expected = rows.map(|line| parse_row(table, line)).collect();
            let replayed = self.tables.get(&(database.to_owned(), table["oid"].as_u64().unwrap()));
            if let Some(Table { schema, .. }) = replayed {
                assert_eq!(schema.name(), table.name());
                assert_eq!(schema.column_names(), table.column_names(), "of {}", table.name());
            }
            let found = replayed.into_iter().flat_map(|table| table.rows.values().flatten());
            assert_same_rows(&table.name(), found.map(|(_, row)| row.clone()).collect(), expected);
        }
    }
}

impl Table {
    fn new(schema: &Line, before: Option<Self>) -> Self {
        let columns = schema.list("columns");
        let names = schema.column_names().into_iter().map(str::to_owned);
        let attnums: HashMap<_, _> = names.zip(columns.iter().map(attnum)).collect();
        let key = schema.list("key").iter().map(|name| attnums[name.as_str().unwrap()]).collect();
        let (older_rows, is_by_tid, has_stale_tids) =
            before.map(|it| (it.rows, it.is_by_tid, it.has_stale_tids)).unwrap_or_default();
        let (schema, rows) = (schema.clone(), HashMap::new());
        let mut table = Self { schema, attnums, key, rows, is_by_tid, has_stale_tids };
        for (tid, mut older) in older_rows.into_values().flatten() {
            let value = |column: &Value| {
                let kept = older.remove(&attnum(column));
                (attnum(column), kept.unwrap_or_else(|| column["missing"].clone()))
            };
            // The rows of a rewrite are about to be truncated, and need not fit the new key.
            table.put(tid, columns.iter().map(value).collect());
        }
        table
    }

    /// Returns how many rows are then found by the same name.
    fn put(&mut self, tid: Option<String>, row: Row) -> usize {
        let name =
            if self.is_by_tid { tid.clone().unwrap_or_default() } else { self.identity(&row) };
        let same = self.rows.entry(name).or_default();
        same.push((tid, row));
        same.len()
    }

    fn index_rows(&mut self, is_by_tid: bool) {
        if std::mem::replace(&mut self.is_by_tid, is_by_tid) != is_by_tid {
            let rows = std::mem::take(&mut self.rows).into_values().flatten();
            rows.for_each(|(tid, row)| _ = self.put(tid, row));
        }
    }

    fn identity(&self, row: &Row) -> String {
        match self.key.is_empty() {
            true => format!("{row:?}"),
            false => format!("{:?}", self.key.iter().map(|at| row.get(at)).collect::<Vec<_>>()),
        }
    }

    fn row(&self, values: &Value) -> Option<Row> {
        let values = values.as_object()?.iter();
        Some(values.map(|(name, value)| (self.attnums[name], value.clone())).collect())
    }

    fn change(&mut self, line: &Line) {
        let (new, old) = (self.row(&line["new"]), self.row(&line["old"]));
        let (tid, old_tid) = (line["tid"].as_str(), line["old_tid"].as_str());
        let has_tids = tid.or(old_tid).is_some();
        self.index_rows(has_tids && !self.has_stale_tids);
        let mut row = None;
        if let Some(tid) = old_tid.filter(|_| !self.has_stale_tids) {
            row = self.rows.get_mut(tid).and_then(Vec::pop);
            self.has_stale_tids = row.is_none();
        }
        if row.is_none() && matches!(line.op(), "update" | "delete") {
            self.index_rows(false);
            let named = old.as_ref().or(new.as_ref().filter(|_| !has_tids && !self.key.is_empty()));
            let identity = named.map(|named| self.identity(named));
            row = identity.and_then(|identity| self.rows.get_mut(&identity)?.pop());
            assert!(row.is_some() || self.has_stale_tids, "there is no such row: {}", line.0);
        }
        if let Some((_, row)) = &row {
            let is_true =
                old.iter().flatten().all(|(attnum, value)| row.get(attnum) == Some(value));
            assert!(is_true || self.has_stale_tids, "the old row was {row:?}: {}", line.0);
        }
        if let Some(new) = new {
            let (_, mut row) = row.unwrap_or_default();
            row.extend(new);
            let is_unique = self.is_by_tid || !self.key.is_empty() && !self.has_stale_tids;
            let same = self.put(tid.map(str::to_owned), row);
            assert!(same == 1 || !is_unique, "duplicate key or tuple id: {}", line.0);
        }
    }
}

fn attnum(column: &Value) -> u64 {
    column["attnum"].as_u64().unwrap()
}

/// Prints each row as a JSON array of its values' output, and then `end`.
/// It is in hex because psql drops some characters.
fn rows_query(table: &Line) -> String {
    let value = |column: &Value| {
        let name = quote_ident(column["name"].as_str().unwrap());
        let cast = if column["base"].as_str().unwrap().starts_with("reg") { "::oid" } else { "" };
        format!("CASE num_nulls({name}) WHEN 0 THEN format('%s', {name}{cast}) END")
    };
    let values = table.list("columns").iter().map(value).collect::<Vec<_>>().join(", ");
    let [schema, name] = ["schema", "table"].map(|key| quote_ident(table.text(key)));
    let json = format!("convert_to(to_json(ARRAY[{values}]::text[])::text, 'UTF8')");
    let rows = format!("SELECT encode({json}, 'hex') FROM ONLY {schema}.{name};");
    let rows = if table["populated"] == true { &rows } else { "" };
    format!("{rows} SELECT 'end';\n")
}

fn parse_row(table: &Line, printed: &str) -> Row {
    let texts: Vec<Option<String>> =
        serde_json::from_slice(&hex::decode(printed).unwrap()).unwrap();
    let value = |column: &Value, text: String| match column["base"].as_str().unwrap() {
        "bool" => Value::Bool(text == "t"),
        base if NUMBERS.contains(&base) => {
            serde_json::from_str(&text).unwrap_or(Value::String(text))
        }
        _ => Value::String(text),
    };
    let columns = table.list("columns").iter().zip(texts);
    columns
        .map(|(it, text)| (attnum(it), text.map_or(Value::Null, |text| value(it, text))))
        .collect()
}

#[track_caller]
fn assert_same_rows(table: &str, found: Vec<Row>, expected: Vec<Row>) {
    let mut surplus = BTreeMap::<String, i64>::new();
    for (rows, weight) in [(found, 1), (expected, -1)] {
        for row in rows {
            *surplus.entry(serde_json::to_string(&row).unwrap()).or_default() += weight;
        }
    }
    let first = |sign| surplus.iter().find(|(_, n)| n.signum() == sign).map_or("", |(row, _)| row);
    let (extra, lacking) = (first(1), first(-1));
    assert!(
        extra.is_empty() && lacking.is_empty(),
        "{table} differs\nonly replayed: {extra:.2000}\nonly in the source: {lacking:.2000}"
    );
}
