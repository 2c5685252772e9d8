//! Rules in ClickHouse: its tables, their defaults and keys, and the values that it had before.

use super::{
    KEY, USERS_RULE, assert_no_secret, catch_up, expected, oracle, sorted, verify, with_rules,
};
use crate::support::values::FOREIGN_HSTORE;
use crate::support::{ClickHouse, Follower, Source, newest};

#[track_caller]
fn assert_holds(server: &ClickHouse, source: &Source, table: &str, list: &str) {
    let found = server.sql(&format!("SELECT COLUMNS('^[^_]') FROM db.{table} FINAL"));
    let found = found.lines().map(|row| row.replace('\t', "|").replace(r"\N", "-"));
    assert_eq!(sorted(found), expected(source, &format!("SELECT {list} FROM {table}")));
}

/// All versions of all rows, and each table's definition, where a default is in hex.
#[track_caller]
fn assert_lacks_secrets(server: &ClickHouse) {
    for table in server.sql("SHOW TABLES FROM db").lines() {
        assert_no_secret(&server.sql(&format!("SELECT * FROM db.`{table}`")));
        let definition = server.sql(&format!("SHOW CREATE TABLE db.`{table}`"));
        assert!(!definition.contains(&hex::encode(super::SECRET)), "{definition}");
    }
}

#[test]
fn a_replica_loses_what_new_rules_withhold_and_follows_changes_by_a_hashed_key() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    source.sql(FOREIGN_HSTORE);
    source.sql(&format!(
        "{}
         CREATE TABLE users (id int PRIMARY KEY, ssn text, tags hstore, notes text, day date);
         ALTER TABLE users ALTER notes SET STORAGE EXTERNAL;
         INSERT INTO users SELECT n, 's3cret', 's3cret => 1', repeat('s3cret', 900), '2000-01-01'
             FROM generate_series(1, 3) n;
         CREATE TABLE parted (k int PRIMARY KEY, ssn text) PARTITION BY LIST (k);
         CREATE TABLE low PARTITION OF parted FOR VALUES IN (1);
         CREATE TABLE high (ssn text, k int NOT NULL);
         ALTER TABLE parted ATTACH PARTITION high DEFAULT;
         INSERT INTO parted VALUES (1, 's3cret'), (2, 's3cret')",
        oracle(KEY)
    ));
    let follower = Follower::new(&source, &server.url("db")).with_load();
    follower.catch_up();
    source.sql("ALTER TABLE parted ADD notes text DEFAULT 's3cret'");
    follower.catch_up();
    let rules = "[rules.'*']\nexclude_columns = ['ssn']\nhash_columns = ['id', 'tags', 'notes']";
    server.allow_reloads("public.users", 1);
    server.allow_reloads("public.parted", 3);
    catch_up(&follower, rules).run().succeeds();
    assert_lacks_secrets(&server);
    server.assert_reloads_were_allowed();

    source.sql(
        "UPDATE users SET id = 4 WHERE id = 1; DELETE FROM users WHERE id = 2;
         UPDATE users SET tags = 's3cret => 2' WHERE id = 3; INSERT INTO users (id) VALUES (5);
         ALTER TABLE users RENAME tags TO labels; ALTER TABLE users ADD tags hstore DEFAULT 's3cret => 3';
         UPDATE parted SET k = 3, notes = 's3cret again' WHERE k = 1",
    );
    catch_up(&follower, rules).run().succeeds();
    let list = "hashed(id), hashed(labels), hashed(notes), day, hashed(tags)";
    assert_holds(&server, &source, "users", list);
    assert_holds(&server, &source, "parted", "k, hashed(notes)");
    server.assert_reloads_were_allowed();

    source.sql("UPDATE users SET day = 'infinity' WHERE id = 3");
    catch_up(&follower, rules).run().succeeds().says("infinity in column day of public.users");
    assert_eq!(
        server.sql("SELECT _exact FROM db.users FINAL WHERE notEmpty(_exact)"),
        "{'day':'infinity'}"
    );
    assert_lacks_secrets(&server);
    verify(&follower).run().succeeds();
}

#[test]
fn a_replica_loses_the_values_of_what_is_renamed_or_attached_into_a_rule() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    source.sql(&format!(
        "{} CREATE TABLE users (id int PRIMARY KEY, ssn text, email text) PARTITION BY LIST (id);
         CREATE TABLE loose (email text, ssn text, id int PRIMARY KEY);
         INSERT INTO loose VALUES ('s3cret', 's3cret', 1);
         CREATE TABLE staff (id int PRIMARY KEY, tax text, mail text);
         INSERT INTO staff VALUES (1, 's3cret', 's3cret')",
        oracle(KEY)
    ));
    let rules = &USERS_RULE.replace("public.users", "public.*s");
    let follower = Follower::new(&source, &server.url("db")).with_load();
    catch_up(&follower, rules).run().succeeds();
    let mut running = with_rules(follower.command(), &follower, rules).spawn().streaming();
    server.allow_reloads("public.*", 2);
    source.sql(
        "ALTER TABLE users ATTACH PARTITION loose DEFAULT;
         ALTER TABLE staff RENAME tax TO ssn; ALTER TABLE staff RENAME mail TO email;
         ALTER TABLE staff RENAME TO clerks; UPDATE clerks SET id = 2",
    );
    running.wait_until("the replica is equal", |_| verify(&follower).run().status.success());
    running.terminate().succeeds();
    assert_holds(&server, &source, "users", "id, hashed(email)");
    assert_holds(&server, &source, "clerks", "id, hashed(email)");
    // The attached table's own is set aside, for the operator to drop.
    for table in server.sql("SHOW TABLES FROM db LIKE 'loose\\_\\_dropped%'").lines() {
        server.sql(&format!("DROP TABLE db.{table}"));
    }
    assert_lacks_secrets(&server);
}

#[test]
fn a_rule_of_one_partition_is_refused_as_its_rows_share_a_table() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    source.sql(
        "CREATE TABLE parted (id int PRIMARY KEY, email text) PARTITION BY LIST (id);
         CREATE TABLE users PARTITION OF parted DEFAULT",
    );
    let follower = Follower::new(&source, &server.url("db")).with_load();
    for treatment in ["hash_columns", "exclude_columns"] {
        let rules = format!("[rules.'public.users']\n{treatment} = 'email'");
        source.sql("INSERT INTO users SELECT count(*), 's3cret' FROM users");
        let stopped = catch_up(&follower, &rules).run().exits_with(3);
        assert_no_secret(&stopped.says("rule for the partitioned table").stderr);
    }
    assert_lacks_secrets(&server);
}

#[test]
fn a_value_that_does_not_fit_is_kept_and_logged_only_as_its_rule_allows() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    source.sql(&format!(
        "{} CREATE TYPE person AS (ssn text, age int);
         CREATE TABLE users (id int PRIMARY KEY, ssn text[], email text[], kin person[]);
         INSERT INTO users VALUES (1, '{{{{s3cret}}}}', '{{{{s3cret}}}}', ARRAY[[('s3cret', 7)::person]])",
        oracle(KEY)
    ));
    let rules = format!(
        "{USERS_RULE}[rules.'public.person']\nexclude_columns = ['ssn']\n\
         [clickhouse.tables.'public.users']\ntypes.email = 'Int8'"
    );
    let follower = Follower::new(&source, &server.url("db")).with_load();
    let hash = source.sql("SELECT hashed(email) FROM users");
    for change in ["", "INSERT INTO users SELECT 2, ssn, email, kin FROM users"] {
        source.sql(change);
        let outcome = catch_up(&follower, &rules).run().succeeds();
        assert_no_secret(&outcome.says(&format!("{hash} in column email")).says("(,7)").stderr);
    }
    assert_eq!(server.sql("SELECT DISTINCT _exact['email'] FROM db.users"), hash);
    assert_lacks_secrets(&server);
}
