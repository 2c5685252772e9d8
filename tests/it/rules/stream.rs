//! Rules in JSON lines: every kind of line, through schema changes, restarts and other rules.

use std::fs;

use super::{
    KEY, KEY_VARIABLE, USERS, USERS_RULE, assert_no_secret, assert_replays_to, catch_up, oracle,
    verify, with_rules,
};
use crate::load::wait_for;
use crate::support::{Changes, Follower, Source, Walpump, newest};
use crate::verify::shows;

const LARGE: &str =
    "(SELECT 's3cret' || string_agg(md5(g::text), '') FROM generate_series(1, 500) g)";

fn text_of(follower: &Follower) -> String {
    fs::read_to_string(follower.sink_file()).unwrap()
}

/// The tables of which a load begins after the first `skipped` lines.
fn loaded_after(follower: &Follower, skipped: usize) -> Vec<String> {
    let lines = follower.changes().lines.into_iter().skip(skipped);
    super::sorted(lines.filter(|line| line.op() == "truncate").map(|line| line.name()))
}

#[test]
fn no_line_has_a_withheld_value_and_a_drain_gives_the_same_lines() {
    let source = Source::builder(newest()).setting("wal_keep_size", "1GB").start();
    source.sql(&format!(
        "{} CREATE TABLE users (email text PRIMARY KEY, ssn text, notes text, city text);
         CREATE TABLE whole (LIKE users); ALTER TABLE whole REPLICA IDENTITY FULL;
         INSERT INTO users VALUES ('s3cret@0', 's3cret', NULL, 'Oslo'); SELECT pg_switch_wal()",
        oracle(KEY)
    ));
    let rules = "[rules.'public.*']\nexclude_columns = ['ssn']\nhash_columns = ['email', 'notes']";
    let follower = Follower::to_file(&source).with_load();
    catch_up(&follower, rules).run().succeeds();
    for table in ["users", "whole"] {
        source.sql(&format!(
            "INSERT INTO {table} SELECT 's3cret@' || n, {LARGE}, {LARGE}, 'Rome' FROM generate_series(1, 3) n;
             UPDATE {table} SET city = 'Bern' WHERE email = 's3cret@1';
             UPDATE {table} SET email = 's3cret@4' WHERE email = 's3cret@2';
             DELETE FROM {table} WHERE email = 's3cret@3';
             ALTER TABLE {table} DROP ssn, ADD ssn text DEFAULT 's3cret';
             ALTER TABLE {table} RENAME notes TO earlier;
             ALTER TABLE {table} ADD notes text DEFAULT 's3cret';
             UPDATE {table} SET city = 'Riga' WHERE email = 's3cret@4';"
        ));
    }
    catch_up(&follower, rules).run().succeeds();
    let list = "hashed(email), hashed(earlier), city, hashed(notes)";
    ["users", "whole"].iter().for_each(|table| assert_replays_to(&follower, table, list));
    let update = &follower.changes().only(|line| line.op() == "update").lines[0];
    assert_eq!(update.list("unchanged"), ["notes"]);

    source.sql("ALTER TABLE users ALTER email TYPE bytea USING email::bytea");
    let mut running = with_rules(follower.command(), &follower, rules).spawn().streaming();
    shows(&verify(&follower).run().succeeds(), &["users: equal, 3 rows", "whole: equal, 2 rows"]);
    follower.wait_for_replay(&mut running);
    let environment = fs::read(format!("/proc/{}/environ", follower.shadow_pid().unwrap()));
    assert_no_secret(&String::from_utf8_lossy(&environment.unwrap()));
    assert_no_secret(&running.terminate().succeeds().stderr);
    assert_replays_to(&follower, "users", list);
    let schema = follower.changes().of("users").only(|line| line.op() == "schema").lines;
    assert_eq!(schema.last().unwrap()["columns"][0]["type"], "text");
    assert_eq!(schema.last().unwrap().list("key"), ["email"]);
    assert_no_secret(&text_of(&follower));
    assert_no_secret(&follower.report().to_string());
    follower.assert_state_lacks(KEY);

    let drain = Walpump::new("drain").arg(source.data_dir().join("pg_wal"));
    let drain = drain.option("--descriptors", follower.state().join("descriptors.log"));
    // The file's sink is the run's, which a drain would replace.
    let config = format!("sink = {:?}\n{rules}", follower.sink_file());
    let drained = with_rules(drain, &follower, &config).run().succeeds().stdout;
    let streamed = |all: Changes| all.only(|it| !it["xid"].is_null() && it.op() != "schema").lines;
    assert_eq!(streamed(Changes::parse(&drained)), streamed(follower.changes()));
    assert_no_secret(&drained);
}

#[test]
fn rules_stay_with_their_columns_through_renames_detaches_and_restarts() {
    let source = Source::new(newest());
    source.sql(&format!(
        "{} CREATE TABLE users (id int PRIMARY KEY, ssn text, email text) PARTITION BY LIST (id);
         CREATE TABLE low PARTITION OF users FOR VALUES IN (1, 2);
         CREATE TABLE staff (id int, ssn text, email text)",
        oracle(KEY)
    ));
    let rules = &format!("{USERS_RULE}{}", USERS_RULE.replace("users", "staff"));
    let follower = Follower::to_file(&source).with_load();
    catch_up(&follower, rules).run().succeeds();
    source.sql(
        "BEGIN; ALTER TABLE users RENAME ssn TO tax; ALTER TABLE users RENAME email TO mail;
         ALTER TABLE users RENAME TO people; INSERT INTO people VALUES (1, 's3cret', 's3cret@1'); COMMIT;
         CREATE SCHEMA old; ALTER TABLE staff SET SCHEMA old; ALTER TABLE old.staff RENAME ssn TO tax;",
    );
    catch_up(&follower, rules).run().succeeds();
    source.sql(
        "CREATE TABLE high (mail text, tax text, id int NOT NULL);
         ALTER TABLE people ATTACH PARTITION high FOR VALUES IN (3);
         CREATE TABLE child (own text, email text, tax text, id int); ALTER TABLE child INHERIT old.staff;
         INSERT INTO child VALUES ('own', 's3cret@5', 's3cret', 5);
         INSERT INTO people VALUES (3, 's3cret', 's3cret@3');
         ALTER TABLE people DETACH PARTITION low; ALTER TABLE child NO INHERIT old.staff",
    );
    catch_up(&follower, rules).run().succeeds();
    source.sql(
        "INSERT INTO low VALUES (2, 's3cret', 's3cret@2'); INSERT INTO child SELECT * FROM child;
         CREATE TABLE users AS SELECT 's3cret' AS ssn, 's3cret@6'::text AS email; DROP TABLE old.staff",
    );
    catch_up(&follower, rules).run().succeeds();
    // What a rule has matched may be gone, and a start does not take that for a typo.
    catch_up(&follower, rules).run().succeeds();
    assert_replays_to(&follower, "low", "id, hashed(mail)");
    assert_replays_to(&follower, "high", "hashed(mail), id");
    assert_replays_to(&follower, "child", "own, hashed(email), id");
    assert_replays_to(&follower, "users", "hashed(email)");
    assert_no_secret(&text_of(&follower));
    verify(&follower).run().succeeds();
}

#[test]
fn a_new_rule_covers_rows_that_were_written_under_earlier_names() {
    let source = Source::new(newest());
    let follower = Follower::to_file(&source);
    follower.catch_up();
    source.sql(&format!(
        "{} CREATE TABLE draft (a text, b text); INSERT INTO draft VALUES ('s3cret', 's3cret');
         ALTER TABLE draft RENAME a TO ssn; ALTER TABLE draft RENAME b TO email;
         ALTER TABLE draft RENAME TO users",
        oracle(KEY)
    ));
    catch_up(&follower, USERS_RULE).run().succeeds();
    assert_replays_to(&follower, "users", "hashed(email)");
    assert_no_secret(&text_of(&follower));
}

#[test]
fn other_rules_or_another_key_load_just_the_tables_whose_output_changes() {
    let source = Source::new(newest());
    source.sql(&format!(
        "{} {USERS} INSERT INTO users VALUES (1, 's3cret', 's3cret', 'Oslo');
         CREATE TABLE other AS SELECT 1 AS id, 's3cret' AS ssn",
        oracle(KEY)
    ));
    let follower = Follower::to_file(&source).with_load();
    follower.catch_up();
    let loads = |rules: &str, key: &str| {
        let before = follower.changes().lines.len();
        catch_up(&follower, rules).env(KEY_VARIABLE, key).run().succeeds();
        verify(&follower).env(KEY_VARIABLE, key).run().succeeds();
        loaded_after(&follower, before)
    };
    let before = text_of(&follower).len();
    source.sql("INSERT INTO users VALUES (2, 's3cret', 's3cret', 'Rome')");
    assert_eq!(loads(USERS_RULE, KEY), ["users"]);
    assert_replays_to(&follower, "users", "id, hashed(email), city");
    assert_no_secret(&text_of(&follower)[before..]);
    let wider = "[rules.'*']\nexclude_columns = 'SSN'\nhash_columns = 'email'";
    assert_eq!(loads(wider, KEY), ["other"]);
    assert_eq!(loads(wider, KEY), [""; 0]);

    source.sql(&oracle("another"));
    assert_eq!(loads(wider, "another"), ["users"]);
    assert_replays_to(&follower, "users", "id, hashed(email), city");
    verify(&follower).run().exits_with(2).says("is not the key");
    verify(&follower).env(KEY_VARIABLE, "").run().exits_with(2).says(KEY_VARIABLE);
    let altered = text_of(&follower).replace("Rome", "Rame");
    fs::write(follower.sink_file(), &altered).unwrap();
    let differs = verify(&follower).env(KEY_VARIABLE, "another").run().exits_with(3);
    shows(&differs, &["different id=2: city"]);

    assert_eq!(loads("", ""), ["other", "users"]);
    follower.assert_equals_source();
}

#[test]
fn a_sink_that_is_added_after_a_rename_and_a_kill_has_the_rules_of_the_others() {
    let source = Source::new(newest());
    source
        .sql(&format!("{} {USERS} INSERT INTO users VALUES (1, 's3cret', 's3cret')", oracle(KEY)));
    let follower = Follower::to_file(&source).with_load();
    catch_up(&follower, USERS_RULE).run().succeeds();
    let mut running = with_rules(follower.command(), &follower, USERS_RULE).spawn().streaming();
    source.sql(
        "ALTER TABLE users RENAME ssn TO tax; ALTER TABLE users RENAME email TO mail;
         ALTER TABLE users RENAME TO people; INSERT INTO people VALUES (2, 's3cret', 's3cret')",
    );
    wait_for(&follower, &mut running, r#""op":"insert""#, 1);
    running.kill();
    catch_up(&follower, USERS_RULE).run().succeeds();
    let added = catch_up(&follower, USERS_RULE).option("--sink", "-").run().succeeds().stdout;
    assert_eq!(Changes::parse(&added).summaries()[0], "schema people id,mail,city");
    assert_no_secret(&(added + &text_of(&follower)));
    assert_replays_to(&follower, "people", "id, hashed(mail), city");
}
