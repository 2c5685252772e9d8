//! A seeded mix of rows and DDL on several connections, which goes on across crashes of the source.

use crate::support::{Dice, Session, Source};

const CONNECTIONS: u64 = 3;

/// `ledger` is never rewritten or reloaded, so a sink must have each of its changes.
const TABLES: &str = r"
CREATE TABLE ledger (id int PRIMARY KEY, n int, body text);
SELECT format('CREATE TABLE own%s (LIKE ledger INCLUDING ALL)', n) FROM generate_series(0, 2) n \gexec
CREATE TABLE stock (LIKE ledger INCLUDING ALL);
INSERT INTO stock SELECT g, 0, md5(g::text) FROM generate_series(1, 1500) g;
SELECT format('CREATE TABLE wide (id int PRIMARY KEY, %s)', string_agg(repeat('c', 55) || g || ' int', ','))
FROM generate_series(1, 1500) g \gexec";

pub struct Workload<'a> {
    source: &'a Source,
    writers: Vec<Writer>,
}

/// Each writes only its own keys and alters only its own tables, so that none waits for another.
struct Writer {
    session: Session,
    number: u64,
    is_open: bool,
    is_prepared: bool,
    savepoints: u64,
    ids: u64,
}

impl<'a> Workload<'a> {
    /// The table that only [`Self::grow_descriptor_log`] touches. It has no rows.
    pub const WIDE: &'static str = "public.wide";

    pub fn new(source: &'a Source) -> Self {
        source.sql(TABLES);
        let writer = |number| Writer {
            session: source.session(),
            number,
            is_open: false,
            is_prepared: false,
            savepoints: 0,
            ids: 0,
        };
        Self { source, writers: (0..CONNECTIONS).map(writer).collect() }
    }

    /// Transactions stay open or prepared afterwards.
    pub fn run(&mut self, dice: &mut Dice, steps: u64) {
        for _ in 0..steps {
            let writer = &mut self.writers[dice.below(CONNECTIONS) as usize];
            let statement = writer.step(dice);
            writer.session.run(&statement);
        }
    }

    /// Commits all that is open or prepared.
    pub fn settle(&mut self) {
        for writer in &mut self.writers {
            let name = if writer.is_prepared {
                format!("PREPARED 'p{}'", writer.number)
            } else {
                String::new()
            };
            writer.session.run(&format!("COMMIT {name}"));
            (writer.is_open, writer.is_prepared) = (false, false);
        }
    }

    /// After a crash of the source, which only prepared transactions survive.
    pub fn reconnect(&mut self) {
        for writer in &mut self.writers {
            (writer.session, writer.is_open) = (self.source.session(), false);
        }
    }

    /// Adds over a megabyte, which makes a compaction due.
    pub fn grow_descriptor_log(&self) {
        self.source
            .sql(&"ALTER TABLE wide RENAME id TO di; ALTER TABLE wide RENAME di TO id;".repeat(7));
    }
}

impl Writer {
    fn step(&mut self, dice: &mut Dice) -> String {
        let number = self.number;
        if self.is_prepared {
            let verdict = ["COMMIT", "COMMIT", "ROLLBACK"].get(dice.below(8) as usize);
            self.is_prepared = verdict.is_none();
            return verdict.map_or("SELECT".into(), |it| format!("{it} PREPARED 'p{number}'"));
        }
        match (self.is_open, dice.below(24)) {
            (false, 0..8) => {
                (self.is_open, self.savepoints) = (true, 0);
                "BEGIN".into()
            }
            (false, 8) => "SELECT pg_switch_wal()".into(),
            (false, 9) => format!("VACUUM FULL own{number}"),
            (false, 10) => "CHECKPOINT".into(),
            (true, roll @ 0..4) => {
                (self.is_open, self.is_prepared) = (false, roll == 0);
                let prepare = format!("PREPARE TRANSACTION 'p{number}'");
                [&prepare, "ROLLBACK", "COMMIT", "COMMIT"][roll as usize].into()
            }
            (true, 4..7) => {
                self.savepoints += 1;
                format!("SAVEPOINT s{}", self.savepoints - 1)
            }
            (true, roll @ 7..10) if self.savepoints > 0 => {
                self.savepoints = dice.below(self.savepoints);
                format!("{} s{}", ["RELEASE", "ROLLBACK TO"][roll as usize % 2], self.savepoints)
            }
            (_, 20..) => self.alter(dice),
            _ => self.write(dice),
        }
    }

    fn alter(&self, dice: &mut Dice) -> String {
        let (own, side) = (format!("own{}", self.number), format!("side{}", self.number));
        let (column, n) = (format!("c{}", dice.below(3)), dice.below(100));
        match dice.below(9) {
            0 | 1 => format!("ALTER TABLE {own} ADD IF NOT EXISTS {column} int DEFAULT {n}"),
            2 => format!("ALTER TABLE {own} DROP IF EXISTS {column}"),
            3 => format!("ALTER TABLE {own} ALTER n TYPE {} USING n + 1", ["int", "int8"][n as usize % 2]),
            4 => format!("TRUNCATE {own}"),
            // Only its multixact says whether the old row of `pg_description` is dead.
            5 | 6 => format!(
                "DO $$ BEGIN COMMENT ON TABLE {own} IS 'first';
                 PERFORM FROM pg_description WHERE objoid = '{own}'::regclass FOR KEY SHARE;
                 BEGIN COMMENT ON TABLE {own} IS '{n}';
                 EXCEPTION WHEN division_by_zero THEN NULL; END; END $$"
            ),
            _ => format!(
                "DROP TABLE IF EXISTS {side}; CREATE TABLE {side} (id int PRIMARY KEY, {column} text);
                 INSERT INTO {side} VALUES ({n}, 'new')"
            ),
        }
    }

    fn write(&mut self, dice: &mut Dice) -> String {
        let own = format!("own{}", self.number);
        let table = ["ledger", "ledger", "stock", &own][dice.below(4) as usize];
        let base = (self.number + 1) * 1_000_000;
        let first = base + self.ids.saturating_sub(dice.below(100));
        let some = format!("id BETWEEN {first} AND {}", first + dice.below(20));
        let id = base + self.ids + 1;
        match dice.below(7) {
            0 | 1 => {
                self.ids += 1;
                format!("INSERT INTO {table} (id, n, body) VALUES ({id}, 0, '{}')", dice.body())
            }
            2 | 3 => {
                self.ids += 20;
                let rows: String = (id..id + 20).map(|id| format!("{id}\t0\tcopied\n")).collect();
                format!("COPY {table} (id, n, body) FROM STDIN;\n{rows}\\.\nSELECT")
            }
            4 => format!("UPDATE {table} SET n = n + 1 WHERE {some}"),
            5 => format!("UPDATE {table} SET body = '{}' WHERE id = {first}", dice.body()),
            _ => format!("DELETE FROM {table} WHERE {some}"),
        }
    }
}
