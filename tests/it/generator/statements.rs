//! Random statements over a few names. Many are refused by the server, which is part of the mix.

use crate::support::Dice;

const PLAIN_TABLES: u64 = 4;
const TYPES: &str = "int|int8|text|text|varchar(9000)|bool|numeric|numeric(12, 2)|timestamp|\
    timestamptz|jsonb|hstore|mood|pair|amount|float8|bytea|int[]|mood[]|pair[]|date|interval|money";
/// The last has another name in ClickHouse.
const COLUMNS: [&str; 3] = ["c0", "c1", "_exact"];

/// Each `$` word is replaced by one random choice for the whole statement.
const ROWS: &[&str] = &[
    "CALL fill('$table', $low, $high)",
    "CALL fill('$table', $low, $high)",
    "CALL fill('$table', $low, $high)",
    "CALL change('$table', $low, $high)",
    "CALL change('$table', $low, $high)",
    "DELETE FROM $table WHERE id BETWEEN $low AND $low + 3",
    "UPDATE $table SET id = (id + 37) % 90 WHERE id BETWEEN $low AND $low + 3",
    "INSERT INTO $table (id) VALUES ($low) ON CONFLICT (id) DO UPDATE SET id = excluded.id",
    "MERGE INTO $table t USING generate_series($low, $high) g ON t.id = g WHEN MATCHED AND g % 2 = 0 THEN DELETE WHEN MATCHED THEN UPDATE SET body = body || 'x' WHEN NOT MATCHED THEN INSERT (id) VALUES (g)",
    "COPY $table (id) FROM PROGRAM 'seq $low $high'",
    "SELECT FROM $table WHERE id BETWEEN $low AND $high FOR KEY SHARE",
];
const DDL: &[&str] = &[
    "CREATE TABLE $plain (id int PRIMARY KEY, $column $type, body text)",
    "CREATE TABLE root (id int PRIMARY KEY, $column $type, body text) PARTITION BY RANGE (id)",
    "CREATE TABLE $leaf PARTITION OF root $bounds",
    "CREATE TABLE heir (own int, PRIMARY KEY (id)) INHERITS ($plain)",
    "CREATE TABLE bare (id int, $column $type, body text)",
    "CREATE TABLE bare (id int PRIMARY KEY DEFERRABLE, body text)",
    "INSERT INTO bare SELECT * FROM bare LIMIT 4",
    "DELETE FROM bare WHERE ctid = (SELECT min(ctid) FROM bare WHERE id >= $low)",
    "REFRESH MATERIALIZED VIEW CONCURRENTLY summary",
    "ALTER TABLE $table ADD $column $type",
    "ALTER TABLE $table ADD $column $type DEFAULT sample('$type', $low)::$type",
    "ALTER TABLE $table ADD $column int DEFAULT $low + 0 * random()",
    "ALTER TABLE $table DROP $column",
    "ALTER TABLE $table RENAME $column TO $second",
    "ALTER TABLE $table ALTER $column SET NOT NULL",
    "ALTER TABLE $table ALTER $column DROP NOT NULL",
    "ALTER TABLE $table REPLICA IDENTITY FULL",
    "ALTER TABLE $table REPLICA IDENTITY DEFAULT",
    "ALTER TABLE $plain RENAME TO $renamed",
    "ALTER TABLE $plain RENAME TO swap; ALTER TABLE $renamed RENAME TO $plain; ALTER TABLE swap RENAME TO $renamed",
    "ALTER TABLE $table SET SCHEMA other",
    "ALTER TABLE $table SET SCHEMA public",
    "ALTER TABLE $plain SET UNLOGGED; CALL fill('$plain', $low, $high); ALTER TABLE $plain SET LOGGED",
    "ALTER TABLE $plain SET UNLOGGED; DELETE FROM $plain WHERE id > $low / 2 - 20; ALTER TABLE $plain SET LOGGED",
    "LOCK $table",
    "CREATE TABLE $plain (LIKE $renamed INCLUDING ALL); INSERT INTO $plain TABLE ONLY $renamed",
    "CREATE INDEX ON $table (id)",
    "CALL rekey('$plain', '(id)')",
    "ALTER TABLE $plain ALTER id TYPE int8",
    "ALTER TABLE $keyed SET TABLESPACE spare",
    "ALTER TABLE $keyed SET TABLESPACE pg_default",
    "ALTER TYPE mood ADD VALUE 'n$low'",
    "ALTER SCHEMA other RENAME TO away; INSERT INTO anchor VALUES ($low); ALTER SCHEMA away RENAME TO other",
    "GRANT SELECT ON $table TO PUBLIC",
    "REINDEX TABLE $table",
    "REFRESH MATERIALIZED VIEW summary",
    "CREATE TEMP TABLE scratch AS TABLE $table; DROP TABLE scratch",
    "REFRESH MATERIALIZED VIEW summary WITH NO DATA",
    "CREATE UNIQUE INDEX one_$plain ON $plain (id); ALTER TABLE $plain REPLICA IDENTITY USING INDEX one_$plain",
    "ALTER TABLE $table ALTER body SET STORAGE EXTERNAL",
    "ALTER TABLE $table ALTER body SET COMPRESSION lz4",
    "ALTER TABLE root RENAME TO trunk; INSERT INTO trunk (id) VALUES ($low); ALTER TABLE trunk RENAME TO root",
    // Not a shared type: PostgreSQL lets that be dropped under another's uncommitted column.
    "CREATE DOMAIN brief AS int; ALTER TABLE $table ADD $column brief DEFAULT 1; CALL fill('$table', $low, $high); DROP DOMAIN brief CASCADE",
    "TRUNCATE $table, $renamed",
    "TRUNCATE $table",
    "TRUNCATE ONLY $plain",
    "DROP TABLE $plain CASCADE",
    "DROP TABLE root",
    "ALTER TABLE $plain ALTER $column DROP DEFAULT, ALTER $column TYPE text USING sample('text', id)",
    "ALTER TABLE $plain ALTER id TYPE int USING 89 - id",
    "ALTER TABLE heir NO INHERIT $plain",
    "ALTER TABLE heir INHERIT $plain",
    "ALTER TABLE $plain INHERIT $renamed",
    "ALTER TABLE root ATTACH PARTITION $leaf $bounds",
    "ALTER TABLE root DETACH PARTITION $leaf",
    "ALTER TABLE root DETACH PARTITION $leaf; CALL change('$leaf', $low, $high); ALTER TABLE root ATTACH PARTITION $leaf $bounds",
    "ALTER TABLE root ALTER $column DROP DEFAULT, ALTER $column TYPE text USING sample('text', id)",
    "ALTER TABLE $table RENAME id TO k; DELETE FROM $table WHERE k BETWEEN $low AND $low + 9; ALTER TABLE $table RENAME k TO id",
];
/// These may have a table loaded from the source, as the manual says.
const RELOADING: &[&str] = &[
    "ALTER TABLE $table ALTER $column TYPE $type",
    "ALTER TABLE $table ALTER $column DROP DEFAULT, ALTER $column TYPE $type USING sample('$type', id)::$type",
    "ALTER TABLE $table ALTER id TYPE int USING 89 - id",
    "ALTER TYPE mood RENAME VALUE 'm0' TO 'm2'; ALTER TYPE mood RENAME VALUE 'm1' TO 'm0'; ALTER TYPE mood RENAME VALUE 'm2' TO 'm1'",
    "ALTER TYPE pair ADD ATTRIBUTE $column int",
    "ALTER TYPE pair DROP ATTRIBUTE $column",
    "CREATE INDEX IF NOT EXISTS by_id_$table ON $table (id); CLUSTER $table USING by_id_$table",
    "CREATE TABLE $plain AS TABLE ONLY $renamed; ALTER TABLE $plain ADD PRIMARY KEY (id)",
    "ALTER TYPE pair RENAME ATTRIBUTE $column TO $second",
    "DROP TABLE $table",
    "ALTER TABLE root DETACH PARTITION $leaf CONCURRENTLY",
    "VACUUM FULL bare",
    "ALTER TABLE $table REPLICA IDENTITY NOTHING",
    "ALTER TABLE bare ADD PRIMARY KEY (id)",
    "ALTER TABLE bare DROP CONSTRAINT bare_pkey",
];
const MAINTENANCE: &[&str] = &[
    "VACUUM FULL $keyed",
    "VACUUM bare",
    // In a transaction that also builds an index, these would count as moving its rows.
    "ALTER TABLE bare SET TABLESPACE spare",
    "ALTER TABLE bare SET TABLESPACE pg_default",
    "VACUUM (FREEZE, ANALYZE) $table",
    "VACUUM FULL pg_class",
    "VACUUM FULL pg_attribute",
    "REINDEX TABLE pg_type",
    "REINDEX TABLE CONCURRENTLY $plain",
    "REINDEX TABLE CONCURRENTLY root",
    "CREATE INDEX CONCURRENTLY by_id_$plain ON $plain (id)",
    "CREATE INDEX IF NOT EXISTS by_id_$plain ON $plain (id); DROP INDEX CONCURRENTLY by_id_$plain",
    "CREATE UNIQUE INDEX CONCURRENTLY next_$plain ON $plain (id); CALL rekey('$plain', 'USING INDEX next_$plain')",
    "CHECKPOINT",
];

/// Comes before a statement that has one of these words, as that may discard the table's rows.
const WITNESS: &str = "CALL witness('$table')";
const DISCARDING: [&str; 7] = [
    "TRUNCATE",
    "DROP TABLE $",
    "DROP TABLE root",
    "id TYPE",
    "USING sample",
    "UNLOGGED",
    "random()",
];

pub fn templates() -> impl Iterator<Item = &'static str> {
    [ROWS, DDL, RELOADING, MAINTENANCE, &[WITNESS]].concat().into_iter()
}

pub struct Writer {
    pub number: usize,
    may_reload: bool,
    is_open: bool,
    /// The table that most of the open transaction is about, as the hard cases are runs on one.
    favourite: u64,
}

impl Writer {
    pub fn new(number: usize, may_reload: bool) -> Self {
        Self { number, may_reload, is_open: false, favourite: 0 }
    }

    /// Brings back the tables that are missing, so that most statements find theirs.
    pub fn tables(&self, dice: &mut Dice) -> Vec<String> {
        [0, 0, 0, 0, 0, 0, 1, 2, 2, 2, 2, 3, 4].map(|index| self.instance(DDL[index], dice)).into()
    }

    pub fn instance(&self, template: &str, dice: &mut Dice) -> String {
        fill_in(template, &self.words(dice))
    }

    /// One statement, and perhaps a witness before it.
    pub fn next(&mut self, dice: &mut Dice) -> Vec<String> {
        let template = self.template(dice);
        let words = self.words(dice);
        let statement = fill_in(template, &words);
        // While a reload is owed, the stream need not show a table's rows as they are.
        if self.may_reload || !DISCARDING.iter().any(|word| template.contains(word)) {
            return vec![statement];
        }
        let subject = template.split(' ').find(|word| word.starts_with('$') || *word == "root");
        let witness = WITNESS.replace("$table", subject.unwrap().trim_end_matches(','));
        vec![fill_in(&witness, &words), statement]
    }

    fn template(&mut self, dice: &mut Dice) -> &'static str {
        match (self.is_open, dice.below(40)) {
            (false, 0..7) => {
                (self.is_open, self.favourite) = (true, dice.below(PLAIN_TABLES));
                "BEGIN"
            }
            (false, 7..11) => pick(MAINTENANCE, dice),
            (false, 11..14) => "COMMIT PREPARED 'p$writer'",
            (false, 14) => "ROLLBACK PREPARED 'p$writer'",
            (true, roll @ 0..7) => {
                self.is_open = false;
                match roll {
                    0 => "ROLLBACK",
                    1 => "PREPARE TRANSACTION 'p$writer'",
                    _ => "COMMIT",
                }
            }
            (true, 7..10) => "SAVEPOINT $column",
            (true, 10..14) => "ROLLBACK TO $column",
            (true, 14) => "RELEASE $column",
            (_, 15..19) if self.may_reload => pick(RELOADING, dice),
            (_, 15..26) => pick(DDL, dice),
            _ => pick(ROWS, dice),
        }
    }

    fn words(&self, dice: &mut Dice) -> Vec<(&'static str, String)> {
        let favourite = (self.is_open && dice.below(4) > 0).then_some(self.favourite);
        let (part, low) = (dice.below(3), dice.below(80));
        let (plain, leaf) =
            (format!("t{}", favourite.unwrap_or(dice.below(PLAIN_TABLES))), format!("leaf{part}"));
        let tables = [&plain, &plain, &plain, &plain, "root", &leaf, "heir"];
        let keyed = pick(&tables, dice).to_owned();
        let types = TYPES.split('|');
        vec![
            ("$table", if dice.below(5) == 0 { "bare".into() } else { keyed.clone() }),
            ("$keyed", keyed),
            ("$renamed", format!("t{}", dice.below(PLAIN_TABLES))),
            ("$plain", plain),
            ("$leaf", leaf),
            ("$bounds", format!("FOR VALUES FROM ({}) TO ({})", 30 * part, 30 * part + 30)),
            ("$column", pick(&COLUMNS, dice).to_owned()),
            ("$second", pick(&COLUMNS, dice).to_owned()),
            ("$type", pick(&Vec::from_iter(types), dice).to_owned()),
            ("$low", low.to_string()),
            ("$high", (low + dice.below(10)).to_string()),
            ("$writer", self.number.to_string()),
        ]
    }
}

fn pick<'a>(choices: &[&'a str], dice: &mut Dice) -> &'a str {
    choices[dice.below(choices.len() as u64) as usize]
}

fn fill_in(template: &str, words: &[(&str, String)]) -> String {
    words.iter().fold(template.to_owned(), |text, (word, choice)| text.replace(word, choice))
}
