//! `walpump remove` takes away all that walpump made, and nothing else.

use std::fs;

use super::{SLOTS, tool};
use crate::support::{Follower, Scratch, Source, Stop, Walpump, files_below, newest};

#[test]
fn it_needs_a_yes_and_a_stopped_walpump_and_keeps_other_files() {
    let source = Source::new(newest());
    let follower = Follower::new(&source, "null");
    let running = follower.spawn();
    tool("remove", &follower).arg("--yes").run().exits_with(1).says("is running");
    let shadow = follower.shadow_pid().unwrap();
    running.kill();
    for answer in ["", "n\n", "yes please\n"] {
        tool("remove", &follower).input(answer).run().exits_with(2);
    }
    assert_eq!(source.sql(SLOTS), "1");
    fs::write(follower.state().join("notes.txt"), "mine").unwrap();
    fs::write(follower.state().join("checkpoint"), "damaged").unwrap();
    tool("remove", &follower).input("Yes\r\n").run().succeeds();
    assert_eq!(source.sql(SLOTS), "0");
    assert_eq!(fs::read_dir(follower.state()).unwrap().count(), 1);
    assert!(fs::read(format!("/proc/{shadow}/cmdline")).unwrap_or_default().is_empty());
}

#[test]
fn the_state_outlives_a_slot_that_cannot_be_dropped_unless_forced() {
    let source = Source::new(newest());
    let follower = Follower::new(&source, "null");
    follower.catch_up();
    let other = Source::builder(newest()).own_system_id().start();
    let remove = || tool("remove", &follower).arg("--yes");
    remove().option("--source", other.url()).run().exits_with(3).says("another cluster");
    source.stop(Stop::Fast);
    let kept = remove().run().exits_with(1).says("--force");
    assert!(follower.shadow_dir().exists());
    remove().arg("--force").run().succeeds().says("pg_drop_replication_slot");
    assert!(!follower.state().exists());
    source.start();
    source.sql(kept.stderr.lines().find(|line| line.contains("SELECT")).unwrap());
    assert_eq!(source.sql(SLOTS), "0");
}

#[test]
fn a_damaged_origin_still_gives_up_its_slot() {
    let source = Source::new(newest());
    let follower = Follower::new(&source, "null");
    follower.catch_up();
    let origin = fs::read(follower.state().join("origin")).unwrap();
    fs::write(follower.state().join("origin"), &origin[..origin.len() - 1]).unwrap();
    tool("remove", &follower).args(["--yes", "--source", &source.url()]).run().succeeds();
    assert_eq!(source.sql(SLOTS), "0");
}

#[test]
fn a_directory_that_is_not_ours_is_left_alone() {
    let dir = Scratch::new();
    fs::create_dir(dir.join("shadow")).unwrap();
    for name in ["shadow/work", "checkpoint"] {
        fs::write(dir.join(name), "mine").unwrap();
    }
    Walpump::new("remove")
        .option("--state", dir.path())
        .args(["--yes", "--force"])
        .run()
        .exits_with(2);
    assert_eq!(files_below(&dir).len(), 2);
}

#[test]
fn a_standby_that_lacks_the_slot_is_not_taken_for_the_primary() {
    let source = Source::new(newest());
    let follower = Follower::new(&source, "null");
    follower.catch_up();
    let standby =
        Source::builder(newest()).before_start(|it| it.write_file("standby.signal", "")).start();
    let remove = |url: &str| tool("remove", &follower).args(["--yes", "--source", url]).run();
    remove(&standby.url()).exits_with(3).says("is a standby");
    let [first, second] = [&standby, &source].map(|server| server.socket_dir().display());
    remove(&format!("host={first},{second} user=postgres dbname=app")).succeeds();
    assert_eq!(source.sql(SLOTS), "0");
}
