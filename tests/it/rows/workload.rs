//! A seeded mix of interleaved transactions, held against PostgreSQL's own `test_decoding`.

use std::collections::HashMap;
use std::env;

use serde_json::Value;

use crate::support::{Changes, Dice, Follower, Line, Source, each_major, wait_until};

const CONNECTIONS: u64 = 4;
const STEPS: usize = 900;

const TABLES: &str = "
CREATE TABLE keyed (id int PRIMARY KEY, n int, body text);
CREATE TABLE indexed (id int NOT NULL UNIQUE, n int, body text);
ALTER TABLE indexed REPLICA IDENTITY USING INDEX indexed_id_key;
CREATE TABLE whole (id int UNIQUE, n int, body text);
ALTER TABLE whole REPLICA IDENTITY FULL;
CREATE TABLE nameless (id int PRIMARY KEY, n int, body text);
ALTER TABLE nameless REPLICA IDENTITY NOTHING;
CREATE TABLE parted (id int PRIMARY KEY, n int, body text) PARTITION BY HASH (id);
CREATE TABLE part0 PARTITION OF parted FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE part1 (body text, n int, id int NOT NULL);
ALTER TABLE parted ATTACH PARTITION part1 FOR VALUES WITH (MODULUS 2, REMAINDER 1);
SELECT format('CREATE TABLE own%s (LIKE keyed INCLUDING ALL)', n) FROM generate_series(0, 3) n \\gexec
SELECT pg_replication_origin_create('origin0');

-- An insert checks for a conflict, writes its row, and then waits here to enter the first index.
CREATE FUNCTION gate(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS
    'BEGIN IF n = 1 THEN PERFORM pg_advisory_xact_lock(1); END IF; RETURN n; END';
CREATE TABLE raced (id int, n int, body text);
CREATE INDEX ON raced (gate(n));
ALTER TABLE raced ADD PRIMARY KEY (id);
SELECT pg_create_logical_replication_slot('oracle', 'test_decoding');";

/// Each connection writes only its own keys, so that none waits for another.
#[derive(Default)]
struct Writer {
    number: u64,
    is_open: bool,
    is_prepared: bool,
    savepoints: u64,
    fresh_ids: u64,
}

impl Writer {
    fn step(&mut self, dice: &mut Dice) -> String {
        let number = self.number;
        if std::mem::take(&mut self.is_prepared) {
            let verdict = if dice.below(3) == 0 { "ROLLBACK" } else { "COMMIT" };
            return format!("{verdict} PREPARED 'p{number}'");
        }
        match (self.is_open, dice.below(24)) {
            (false, 0..16) => {
                (self.is_open, self.savepoints) = (true, 0);
                "BEGIN".to_owned()
            }
            (true, roll @ 0..4) => {
                (self.is_open, self.is_prepared) = (false, roll == 0);
                let prepare = format!("PREPARE TRANSACTION 'p{number}'");
                [&prepare, "ROLLBACK", "COMMIT", "COMMIT"][roll as usize].to_owned()
            }
            (true, 4..9) => {
                self.savepoints += 1;
                format!("SAVEPOINT s{}", self.savepoints - 1)
            }
            (true, roll @ 9..13) if self.savepoints > 0 => {
                self.savepoints = dice.below(self.savepoints);
                format!("{} s{}", ["RELEASE", "ROLLBACK TO"][roll as usize % 2], self.savepoints)
            }
            _ => self.write(dice),
        }
    }

    fn fresh_id(&mut self) -> u64 {
        self.fresh_ids += 1;
        self.number * 100_000 + self.fresh_ids
    }

    fn write(&mut self, dice: &mut Dice) -> String {
        let own = format!("own{}", self.number);
        let table =
            ["keyed", "indexed", "whole", "nameless", "parted", &own][dice.below(6) as usize];
        let first = self.number * 100_000 + dice.below(self.fresh_ids + 1);
        let last = first + dice.below(40);
        let some = format!("id BETWEEN {first} AND {last}");
        let one = format!("(SELECT max(id) FROM {table} WHERE {some})");
        let (n, body) = (dice.below(100), format!("nullif('{}', '')", dice.body()));
        let insert = |id: &str| format!("INSERT INTO {table} VALUES ({id}, {n}, {body})");
        match dice.below(10) {
            0 => insert(&self.fresh_id().to_string()),
            1 | 2 => {
                let row = |_| format!("({}, {n}, nullif('{}', ''))", self.fresh_id(), dice.body());
                let rows = (0..8).map(row).collect::<Vec<_>>().join(", ");
                format!("COPY (VALUES {rows}) TO PROGRAM 'cat > rows'; COPY {table} FROM 'rows'")
            }
            roll @ (3 | 4) => {
                let action = ["NOTHING", "UPDATE SET body = excluded.body"][roll as usize % 2];
                let id = format!("coalesce({one}, {})", self.fresh_id());
                format!("{} ON CONFLICT (id) DO {action}", insert(&id))
            }
            5 => format!("UPDATE {table} SET n = n + 1 WHERE {some}"),
            6 => format!("UPDATE {table} SET body = {body} WHERE {some}"),
            7 => format!("UPDATE {table} SET id = {} WHERE id = {one}", self.fresh_id()),
            8 if n < 30 => format!("TRUNCATE {own}"),
            _ => format!("DELETE FROM {table} WHERE id = {one}"),
        }
    }
}

fn interleave(source: &Source, dice: &mut Dice) {
    let connect = |number| (source.session(), Writer { number, ..Writer::default() });
    let mut writers: Vec<_> = (0..CONNECTIONS).map(connect).collect();
    writers[0].0.run("SELECT pg_replication_origin_session_setup('origin0')");
    for _ in 0..STEPS {
        let (session, writer) = &mut writers[dice.below(CONNECTIONS) as usize];
        session.run(&writer.step(dice));
    }
    for (session, writer) in &mut writers {
        session.run(&if writer.is_prepared { writer.step(dice) } else { "COMMIT".to_owned() });
    }
}

/// Makes `ON CONFLICT` find its conflict only after it has written its row.
fn race(source: &Source, dice: &mut Dice) {
    let (mut loser, mut winner) = (source.session(), source.session());
    for (id, action) in [(1, "NOTHING"), (2, "UPDATE SET body = excluded.body")] {
        let body: String = (0..8).map(|_| dice.body()).collect();
        winner.run("SELECT pg_advisory_lock(1)");
        loser.start(&format!(
            "INSERT INTO raced VALUES ({id}, 1, '{body}'), ({id}0, 0, 'next')
             ON CONFLICT (id) DO {action}"
        ));
        let waiting = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted";
        wait_until("the insert waits", || winner.run(waiting) == "1");
        winner.run(&format!("INSERT INTO raced VALUES ({id}, 0); SELECT pg_advisory_unlock(1)"));
        loser.finish();
    }
}

/// The line as `test_decoding` prints it, after the xid and a `|`.
fn as_test_decoding(line: &Line, schema: Option<&Line>) -> String {
    let tuple = |key: &str| -> String {
        let column = |column: &Value| {
            let [name, type_] = ["name", "type"].map(|key| column[key].as_str().unwrap());
            let text = match line[key].get(name) {
                None | Some(Value::Null) if key == "old" => return String::new(),
                None => UNCHANGED.to_owned(),
                Some(Value::String(text)) => format!("'{text}'"),
                Some(value) => value.to_string(),
            };
            format!(" {name}[{type_}]:{text}")
        };
        schema.unwrap().list("columns").iter().map(column).collect()
    };
    let rest = match (line.op(), line["old"].is_null()) {
        ("truncate", _) => " (no-flags)".to_owned(),
        ("delete", true) => " (no-tuple-data)".to_owned(),
        ("delete", false) => tuple("old"),
        (_, true) => tuple("new"),
        (_, false) => format!(" old-key:{} new-tuple:{}", tuple("old"), tuple("new")),
    };
    format!("{}|table public.{}: {}:{rest}", line["xid"], line.name(), line.op().to_uppercase())
}

const UNCHANGED: &str = "unchanged-toast-datum";

/// walpump takes an untouched value from a full old row, which `test_decoding` does not.
fn fill_from_old(line: &str) -> String {
    match line.split(' ').find_map(|word| word.strip_prefix("body[text]:")) {
        Some(old) => line.replace(UNCHANGED, old),
        None => line.to_owned(),
    }
}

fn assert_equals_test_decoding(source: &Source, changes: &Changes) {
    let oracle = source.sql(
        "SELECT xid, data FROM pg_logical_slot_get_changes('oracle', NULL, NULL)
         WHERE data LIKE 'table %'",
    );
    let (mut expected, mut schemas) = (oracle.lines().map(fill_from_old), HashMap::new());
    for line in &changes.lines {
        if line.op() == "schema" {
            schemas.insert(line.table_id(), line);
        } else {
            let found = as_test_decoding(line, schemas.get(&line.table_id()).copied());
            let expected = expected.next().unwrap_or_default();
            assert!(found == expected, "found {found:.300}\nexpected {expected:.300}");
        }
    }
    assert_eq!(expected.next(), None);
}

#[test]
fn interleaved_transactions_give_what_test_decoding_gives() {
    each_major(|major| {
        let seed = env::var("WALPUMP_SEED").unwrap_or(major.to_string());
        println!("WALPUMP_SEED={seed}");
        let (source, dice) = (Source::new(major), &mut Dice(seed.parse().unwrap()));
        source.sql(TABLES);
        let follower = Follower::to_file(&source);
        let running = follower.spawn();
        interleave(&source, dice);
        race(&source, dice);
        running.terminate().succeeds();
        follower.catch_up();

        let changes = follower.changes();
        for op in ["insert", "update", "delete", "truncate"] {
            assert!(changes.lines.iter().any(|line| line.op() == op), "no {op}");
        }
        assert_equals_test_decoding(&source, &changes);
        let replica = changes.only(|line| line.name() != "nameless").replay();
        replica.assert_equals(&source, "app", |name| name != "nameless");
    });
}
