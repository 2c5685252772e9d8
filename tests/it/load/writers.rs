//! Seeded writers that go on while a test does something else.

use std::thread;

use crate::support::Source;

/// Tables `keyed` and `bare`, with rows.
pub const TABLES: &str = "
CREATE TABLE keyed (id int PRIMARY KEY, n int, big text);
ALTER TABLE keyed ALTER big SET STORAGE EXTERNAL;
INSERT INTO keyed SELECT g, 0, CASE WHEN g % 50 = 0 THEN repeat(g::text, 2000) END FROM generate_series(1, 2000) g;
CREATE TABLE bare (id int, n int); ALTER TABLE bare REPLICA IDENTITY FULL;
INSERT INTO bare SELECT g % 500, 0 FROM generate_series(1, 2000) g;
CREATE UNLOGGED SEQUENCE ids START 10000; CREATE UNLOGGED TABLE halt ();";

/// Each writer keeps to the ids of its own parity, so they cannot deadlock.
const WRITE: &str = "
DO $$ DECLARE k int; BEGIN
    PERFORM setseed(0.1 + PARITY / 10.0);
    WHILE NOT EXISTS (SELECT FROM halt) LOOP
        k := 2 * floor(random() * 1000) + PARITY;
        PERFORM set_config('synchronous_commit', (random() < 0.7)::text, true);
        UPDATE keyed SET n = n + 1 WHERE id = k;
        UPDATE keyed SET id = 2 * nextval('ids') + PARITY WHERE id = k + 2 AND k % 10 > 7;
        INSERT INTO bare VALUES (k, 0);
        PERFORM pg_sleep(random() / 100);
        DELETE FROM keyed WHERE id = k + 4;
        INSERT INTO keyed VALUES (k + 6, 0, repeat('x', k * 2)) ON CONFLICT DO NOTHING;
        UPDATE bare SET n = n + 1 WHERE id = k + 2;
        DELETE FROM bare WHERE id = k + 4;
        IF random() < 0.1 THEN ROLLBACK; ELSE COMMIT; END IF;
    END LOOP;
END $$";

struct Halt<'a>(&'a Source);

impl Drop for Halt<'_> {
    fn drop(&mut self) {
        self.0.sql("INSERT INTO halt DEFAULT VALUES");
    }
}

pub fn while_writing<T>(source: &Source, work: impl FnOnce() -> T) -> T {
    until_halted(source, &["0", "1"].map(|parity| WRITE.replace("PARITY", parity)), work)
}

/// Commits some PL/pgSQL statements over and over. They may use the integer `k`.
pub fn while_running<T>(source: &Source, statements: &str, work: impl FnOnce() -> T) -> T {
    source.sql("CREATE UNLOGGED TABLE halt ()");
    let script = format!(
        "DO $$ DECLARE k int; BEGIN
             PERFORM setseed(0.5);
             WHILE NOT EXISTS (SELECT FROM halt) LOOP {statements} COMMIT; PERFORM pg_sleep(0.002); END LOOP;
         END $$"
    );
    until_halted(source, &[script], work)
}

fn until_halted<T>(source: &Source, scripts: &[String], work: impl FnOnce() -> T) -> T {
    let result = thread::scope(|scope| {
        for script in scripts {
            scope.spawn(move || source.sql(&format!("SET statement_timeout = 0; {script}")));
        }
        let _halt = Halt(source);
        work()
    });
    // The writers' last commits may be asynchronous, and so beyond `--until-lsn current`.
    source.sql("SELECT pg_logical_emit_message(true, 'flush', '')");
    result
}
