//! The descriptor log when it is torn, damaged or compacted.

use std::fs;

use walpump::catalog::{DescriptorLog, Event, LogContents};

use super::{T, drain, finish, log_path, read_log, source, timeline, until_current};
use crate::support::{Changes, Follower, Scratch, newest};

#[test]
fn a_torn_tail_is_tolerated_and_damage_is_named() {
    let source = source(newest());
    source.sql(T);
    let follower = Follower::to_file(&source);
    follower.catch_up();
    let (path, older) = (log_path(&follower), read_log(&follower).entries.len());
    let older_bytes = fs::read(&path).unwrap().len();
    source.sql("BEGIN; ALTER TABLE t ADD w int; INSERT INTO t VALUES (1, 'a', 1); COMMIT");
    follower.catch_up();
    let (whole, entries) = (fs::read(&path).unwrap(), read_log(&follower).entries);

    let scratch = Scratch::new();
    let read = |bytes: &[u8]| {
        fs::write(scratch.join("log"), bytes).unwrap();
        LogContents::read(&scratch.join("log"))
    };
    for cut in older_bytes..whole.len() {
        let zeros = vec![0; whole.len() - cut];
        for torn in [&whole[..cut], &[&whole[..cut], &zeros].concat()] {
            let kept = read(torn).unwrap().entries;
            assert!(kept.len() >= older && entries.starts_with(&kept), "cut at {cut}");
        }
    }
    for at in 0..older_bytes {
        let mut damaged = whole.clone();
        damaged[at] ^= 0x10;
        assert!(read(&damaged).is_err(), "byte {at}");
    }

    let mut damaged = whole.clone();
    damaged[older_bytes / 2] ^= 1;
    fs::write(&path, damaged).unwrap();
    for outcome in
        [until_current(&follower).run(), drain(&follower).run(), timeline(&follower, "t")]
    {
        outcome.exits_with(3).says("descriptors.log is damaged at byte");
    }
    fs::write(&path, &whole[..older_bytes / 2]).unwrap();
    until_current(&follower).run().exits_with(3).says("descriptors.log is damaged");

    fs::write(&path, [&whole, &whole[older_bytes..older_bytes + 13]].concat()).unwrap();
    source.sql("ALTER TABLE t DROP v; INSERT INTO t VALUES (2, 2)");
    follower.catch_up();
    follower.assert_equals_source();
    assert!(read_log(&follower).entries.starts_with(&entries));
}

#[test]
fn a_row_that_no_descriptor_explains_is_an_error() {
    let source = source(newest());
    source.sql(T);
    let follower = Follower::to_file(&source);
    follower.catch_up();
    source.sql("INSERT INTO t VALUES (1, 'a')");
    let (path, contents) = (log_path(&follower), read_log(&follower));
    DescriptorLog::create(&path, contents.header).unwrap();
    let log = DescriptorLog::open(&path).unwrap();
    for mut entry in contents.entries {
        if let Event::Attach { objects, .. } = &mut entry.event {
            objects.clear();
        }
        log.head().append(entry).unwrap();
    }
    let file = source.sql("SELECT pg_relation_filenode('t')");
    until_current(&follower)
        .run()
        .exits_with(3)
        .says(&format!("{file}, which no descriptor names"));
}

#[test]
fn compaction_keeps_what_is_in_force() {
    let source = source(newest());
    let columns: Vec<_> = (0..1500).map(|number| format!("c{number:060} int")).collect();
    source.sql(&format!("{T} CREATE TABLE wide ({})", columns.join(",")));
    let follower = Follower::to_file(&source);
    let mut running = follower.spawn();
    source.sql(
        "CREATE SCHEMA s; CREATE TYPE mood AS ENUM ('ok'); ALTER TABLE t SET SCHEMA s;
         ALTER TABLE s.t ADD m mood DEFAULT 'ok'; INSERT INTO s.t VALUES (1, 'a')",
    );
    let history = source.flush_lsn();
    running.wait_until("the log is compacted", |_| {
        source.sql("TRUNCATE wide; TRUNCATE wide; SELECT pg_switch_wal()");
        std::thread::sleep(std::time::Duration::from_millis(150));
        read_log(&follower).header.from > history
    });
    source.sql("BEGIN; ALTER TABLE s.t DROP v; INSERT INTO s.t VALUES (2); COMMIT");
    finish(&follower, running);
    source.sql("INSERT INTO s.t VALUES (3)");
    follower.catch_up();
    follower.assert_equals_source();
    let offline = Changes::parse(&drain(&follower).run().succeeds().stdout);
    assert_eq!(offline.of("s.t").row_summaries(), ["insert s.t 2,ok", "insert s.t 3,ok"]);
    let shown = timeline(&follower, "s.t").succeeds().stdout;
    assert!(shown.contains("found as s.t (id integer, v text, m public.mood)"), "{shown}");
}
