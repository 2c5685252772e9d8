//! No error shows a value that a rule withholds.

use super::{KEY, USERS_RULE, assert_no_secret, assert_replays_to, catch_up, oracle};
use crate::support::{Follower, Source, newest};

/// WIN1252 has no character for this byte. The server's error shows it, and so does walpump's.
const UNCONVERTIBLE: &str = r"convert_from('s3cret\201', 'WIN1252')";
const BYTE: &str = "0x81";

#[test]
fn a_value_that_cannot_be_converted_is_not_quoted_and_its_row_is_named_by_its_hash() {
    let source = Source::new(newest());
    source.sql(&oracle(KEY));
    let named = format!("in the row with email = {}", source.sql("SELECT hashed('s3cret'::text)"));
    for encoding in ["WIN1252", "SQL_ASCII"] {
        let database = &encoding.to_lowercase();
        source.sql(&format!(
            "CREATE DATABASE {database} ENCODING {encoding} LOCALE 'C' TEMPLATE template0"
        ));
        source.sql_in(database, "CREATE TABLE users (ssn text, city text, email text PRIMARY KEY)");
        let follower = || Follower::to_file(&source).with_url(source.url_for(database));
        for (values, status, says) in [
            (format!("{UNCONVERTIBLE}, 'Oslo', 's3cret'"), 0, ""),
            (format!("NULL, 'Oslo', {UNCONVERTIBLE}"), 3, "is not shown"),
            (r"NULL, convert_from('\201', 'WIN1252'), 's3cret'".into(), 3, &*named),
        ] {
            let values = values.replace("WIN1252", encoding);
            source.sql_in(database, "TRUNCATE users");
            let streamed = follower();
            catch_up(&streamed, USERS_RULE).arg("--no-module").run().succeeds();
            source.sql_in(database, &format!("INSERT INTO users VALUES ({values})"));
            let stream = catch_up(&streamed, USERS_RULE).arg("--no-module").run();
            let load = catch_up(&follower().with_load(), USERS_RULE).arg("--no-module").run();
            let (stream, load) = (stream.exits_with(status).says(says), load.exits_with(status));
            for log in [&stream.stderr, &load.stderr] {
                assert_no_secret(log);
                assert!(says == named || !log.contains(BYTE), "{log}");
            }
            if says == named && encoding == "SQL_ASCII" {
                load.says(&named);
            }
            source.sql("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE NOT active");
        }
    }
}

#[test]
fn a_key_that_comes_to_have_an_excluded_column_gives_way_to_tuple_ids() {
    let source = Source::new(newest());
    source.sql(&format!("{} CREATE TABLE users (id int, ssn text, email text)", oracle(KEY)));
    let follower = Follower::to_file(&source);
    catch_up(&follower, USERS_RULE).run().succeeds();
    source.sql(
        "ALTER TABLE users ADD PRIMARY KEY (id, ssn);
         INSERT INTO users VALUES (1, 's3cret', NULL), (1, 's3cret too', NULL);
         DELETE FROM users WHERE ssn = 's3cret'; ALTER TABLE users DROP CONSTRAINT users_pkey",
    );
    assert_no_secret(&catch_up(&follower, USERS_RULE).run().succeeds().stderr);
    let changes = follower.changes();
    assert_eq!(
        changes.row_summaries(),
        ["insert users 1,null", "insert users 1,null", "delete users"]
    );
    assert_replays_to(&follower, "users", "id, email");
    assert!(changes.lines.iter().all(|line| line.list("key").is_empty()));

    let hashed = "[rules.'public.users']\nhash_columns = ['ssn', 'email']";
    catch_up(&follower, hashed).run().succeeds();
    assert_replays_to(&follower, "users", "id, hashed(ssn), email");
}
