//! What ClickHouse reads to carry forward a large value that an update left alone.

use super::follow;
use super::oracle::assert_equal;
use crate::support::{ClickHouse, Source, newest};

const VALUE_BYTES: u64 = 3200;
/// In each round and table.
const UPDATES: u64 = 20;
/// The bytes of the rows that were selected, of compressed blocks, and of files.
const COUNTERS: [&str; 3] =
    ["SelectedBytes", "ReadCompressedBytes", "ReadBufferFromFileDescriptorReadBytes"];
const KEYS: [(&str, &str); 2] = [("int", "n"), ("uuid", "md5(n::text)::uuid")];

fn bytes_read(server: &ClickHouse) -> [u64; 3] {
    let query = |counter| format!("SELECT sum(value) FROM system.events WHERE event = '{counter}'");
    COUNTERS.map(|counter| server.sql(&query(counter)).parse().unwrap())
}

#[test]
fn an_untouched_value_costs_under_a_hundred_times_its_size_to_read() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    for (kind, key) in KEYS {
        source.sql(&format!(
            "CREATE TABLE by_{kind} (id {kind} PRIMARY KEY, n int, round int, body text);
             ALTER TABLE by_{kind} ALTER body SET STORAGE EXTERNAL;
             INSERT INTO by_{kind} SELECT {key}, n, 0, string_agg(md5(n || '.' || piece), '')
             FROM generate_series(0, 5999) n, generate_series(1, {VALUE_BYTES} / 32) piece GROUP BY n"
        ));
    }
    let follower = follow(&source, &server);
    follower.catch_up();
    // Rounds 2 and 4 find their rows in the part that the round before made.
    for (round, remainder) in [(1, 7), (2, 7), (3, 150), (4, 150), (5, 99)] {
        for (kind, _) in KEYS {
            let table = format!("sink.by_{kind}");
            if round == 5 {
                server.sql(&format!("SYSTEM START MERGES {table}"));
                server.sql(&format!("OPTIMIZE TABLE {table} FINAL"));
            }
            // Their reading would count too.
            server.sql(&format!("SYSTEM STOP MERGES {table}"));
            source.sql(&format!(
                "UPDATE by_{kind} SET round = {round} WHERE n % (6000 / {UPDATES}) = {remainder}"
            ));
        }
        let before = bytes_read(&server);
        follower.catch_up();
        for ((after, before), counter) in bytes_read(&server).into_iter().zip(before).zip(COUNTERS)
        {
            let times = (after - before) as f64 / (2 * UPDATES * VALUE_BYTES) as f64;
            assert!((0.5..100.0).contains(&times), "round {round}: {counter} is {times} times");
        }
    }
    assert_equal(&source, &server);
}
