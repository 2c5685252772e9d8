//! A value of any type has one hash, whether it comes from WAL, a load or a default.

use std::fs;

use super::{KEY, USERS_RULE, assert_no_secret, assert_replays_to, catch_up, oracle, verify};
use crate::support::values::{FOREIGN_HSTORE, GENERATORS, OUTPUT_SETTINGS, scalar_values};
use crate::support::{Follower, Source, newest};

const OTHER_TYPES: [(&str, &str); 7] = [
    ("mood", "'ok'"),
    ("hstore", r#"'a => "b c", d => NULL'"#),
    ("hstore[]", "ARRAY['a => 1'::hstore, NULL]"),
    ("text[]", r#"ARRAY['', 'NULL', NULL, 'é "\']"#),
    ("pair", "ROW(NULL, 'k => v')"),
    ("int4multirange", "'{[1,3),[5,)}'"),
    ("text", "repeat('compressed', 50000)"),
];

#[test]
fn every_type_has_the_hash_of_its_text_when_streamed_and_when_loaded() {
    let source = Source::new(newest());
    source.sql(FOREIGN_HSTORE);
    source.sql(&format!(
        "{GENERATORS} {} CREATE TYPE mood AS ENUM ('ok');
         CREATE TYPE pair AS (n int, h hstore); CREATE TABLE first (v int)",
        oracle(KEY)
    ));
    let rules = "[rules.'public.*']\nhash_columns = 'v'";
    let streamed = Follower::to_file(&source);
    catch_up(&streamed, rules).run().succeeds();
    let scalars = scalar_values(newest());
    let scalars = scalars.iter().map(|it| (it.type_name, it.query(3)));
    let others = OTHER_TYPES.map(|(name, value)| (name, format!("SELECT ({value})::{name}")));
    let tables: Vec<_> = scalars.chain(others).collect();
    let mut script = format!("{OUTPUT_SETTINGS} SELECT setseed(0.5); BEGIN;");
    for (n, (type_name, query)) in tables.iter().enumerate() {
        script += &format!(
            "CREATE TABLE v{n} (v {type_name}); INSERT INTO v{n} {query}; INSERT INTO v{n} VALUES (NULL);"
        );
    }
    source.sql(&(script + "COMMIT"));
    let loaded = Follower::to_file(&source).with_load();
    for follower in [&streamed, &loaded] {
        catch_up(follower, rules).run().succeeds();
        for (n, (type_name, _)) in tables.iter().enumerate() {
            let list = if type_name.starts_with("reg") { "hashed(v::oid)" } else { "hashed(v)" };
            assert_replays_to(follower, &format!("v{n}"), list);
        }
    }
    verify(&streamed).run().succeeds();
}

#[test]
fn money_is_hashed_with_the_locales_decimals_in_rows_and_in_a_default() {
    let source = Source::builder(newest()).setting("lc_monetary", "ja_JP.UTF-8").start();
    source.sql(&format!(
        "{} CREATE TABLE fare (id int PRIMARY KEY, v money); INSERT INTO fare VALUES (1, 1500)",
        oracle(KEY)
    ));
    let rules = "[rules.'public.fare']\nhash_columns = ['v']";
    let follower = Follower::to_file(&source).with_load();
    // Without the module, a default comes as the server's text.
    let run = || catch_up(&follower, rules).arg("--no-module").run().succeeds();
    run();
    source.sql(
        "INSERT INTO fare VALUES (2, 1500); ALTER TABLE fare RENAME v TO w;
         ALTER TABLE fare ADD v money DEFAULT 7;",
    );
    run();
    assert_replays_to(&follower, "fare", "id, hashed('$1,500'::text), hashed('$7'::text)");
    assert_eq!(follower.changes().row_summaries().len(), 3, "it was loaded again");
}

#[test]
fn a_row_type_inside_another_table_is_withheld_as_its_own_table_is() {
    let source = Source::new(newest());
    let insert = |id: u32| {
        format!(
            r#"INSERT INTO audit SELECT {id}, u, ARRAY[u, NULL], ROW(u)::wrapper FROM users u;
               INSERT INTO audit VALUES ({id}, ROW(NULL, NULL, NULL, ''), '{{}}', NULL);"#
        )
    };
    source.sql(FOREIGN_HSTORE);
    source.sql(&format!(
        r#"{}
           CREATE TABLE users (ssn text, gone int, id int, email hstore, city text);
           ALTER TABLE users DROP gone;
           INSERT INTO users VALUES ('s3cret, "1"', 1, '"s3cret (" => 1', 'a "b", c');
           CREATE TYPE wrapper AS (inside users);
           CREATE TABLE audit (n int, one users, many users[], deep wrapper); {}
           CREATE FUNCTION sent(u users) RETURNS record LANGUAGE sql STRICT
               AS $$ SELECT ROW(NULL::text, u.id, hashed(u.email), u.city) $$;"#,
        oracle(KEY),
        insert(1)
    ));
    let follower = Follower::to_file(&source).with_load();
    let run = |rules| catch_up(&follower, rules).args(["--table", "public.audit"]).run().succeeds();
    run("");
    let before = fs::read_to_string(follower.sink_file()).unwrap().len();
    run(USERS_RULE);
    source.sql(&insert(2));
    run(USERS_RULE);
    let list = "n, sent(one), ARRAY(SELECT sent(many[i]) FROM generate_subscripts(many, 1) i),
                CASE WHEN num_nulls(deep) = 0 THEN ROW(sent((deep).inside)) END";
    assert_replays_to(&follower, "audit", list);
    assert_no_secret(&fs::read_to_string(follower.sink_file()).unwrap()[before..]);
    verify(&follower).run().succeeds();
}

#[test]
fn a_rule_may_name_a_composite_type() {
    let source = Source::new(newest());
    source.sql(&format!(
        "{} CREATE TYPE users AS (ssn text, email text); CREATE TABLE t (u users);
         INSERT INTO t VALUES (ROW('s3cret', 's3cret'))",
        oracle(KEY)
    ));
    let follower = Follower::to_file(&source).with_load();
    catch_up(&follower, USERS_RULE).run().succeeds();
    source.sql("ALTER TYPE users RENAME ATTRIBUTE ssn TO tax; INSERT INTO t SELECT * FROM t");
    catch_up(&follower, USERS_RULE).run().succeeds();
    assert_replays_to(&follower, "t", "ROW(NULL, hashed((u).email))");
}
