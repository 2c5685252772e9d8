//! Power cuts, in which writes that were not synced are lost.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use super::workload::Workload;
use super::{deliver, small_segments, with_table};
use crate::support::{Changes, Dice, Follower, Loss, Power, Source, Walpump, newest, setting};

const LOSSES: [Loss; 2] = [Loss::Everything, Loss::Contents];

/// The sink has a directory of its own, so that a sync of that does nothing for the state's name.
fn follower(source: &Source) -> Follower<'_> {
    let follower = Follower::new(source, "");
    let dir = follower.state().with_file_name("sink");
    fs::create_dir(&dir).unwrap();
    follower.with_sink(dir.join("changes.jsonl").to_str().unwrap().to_owned())
}

/// Whether it caught up before the power went.
#[track_caller]
fn catches_up(run: Walpump) -> bool {
    let outcome = run.option("--until-lsn", "current").run();
    outcome.status.signal() != Some(9) && outcome.succeeds().status.success()
}

/// Cuts the power before each sync of a first start in turn, and starts again.
fn check_first_start(loss: Loss, has_load: bool) {
    let source = with_table(small_segments(newest()));
    for number in 1.. {
        println!("{loss:?} is lost before sync {number}");
        source.sql("TRUNCATE t");
        let mut follower = follower(&source);
        if has_load {
            source.sql("INSERT INTO t VALUES (0, 'loaded')");
            follower = follower.with_load();
        }
        let power = Power::new(&follower);
        let first = power.run_until_sync(number).option("--until-lsn", "current").run();
        power.cut(loss);
        // Only the module can read this row.
        source.sql(
            "BEGIN; ALTER TABLE t ADD w int; INSERT INTO t VALUES (1, 'a', 1); ALTER TABLE t DROP w;
             COMMIT",
        );
        assert!(catches_up(power.run()));
        // Without a load, rows are promised from the moment that walpump says that it streams.
        if has_load || first.stderr.contains("walpump: streaming") {
            follower.assert_equals_source();
        }
        Walpump::new("remove").arg("--yes").option("--state", follower.state()).run().succeeds();
        assert_eq!(source.sql("SELECT count(*) FROM pg_replication_slots"), "0");
        if first.status.signal() != Some(9) {
            first.succeeds().says("walpump: streaming");
            assert!(number > 1, "the power never went");
            break;
        }
    }
}

#[test]
fn a_first_start_with_a_load_survives_the_loss_of_unsynced_files() {
    check_first_start(Loss::Everything, true);
}

#[test]
fn a_first_start_without_a_load_survives_the_loss_of_unsynced_contents() {
    check_first_start(Loss::Contents, false);
}

#[test]
fn the_file_has_every_change_once_whenever_the_power_goes() {
    let seed = setting("WALPUMP_SEED", 1);
    println!("WALPUMP_SEED={seed}");
    let source = small_segments(newest()).start();
    let (mut workload, mut dice, follower) =
        (Workload::new(&source), Dice(seed), follower(&source).with_load());
    let power = Power::new(&follower);
    let without_wide = |run: Walpump| run.option("--exclude-table", Workload::WIDE);
    assert!(catches_up(without_wide(power.run())));
    for round in 0..setting("WALPUMP_CRASH_ROUNDS", 30) {
        let (number, loss) = (1 + dice.below(24), LOSSES[round as usize % 2]);
        println!("round {round}: {loss:?} is lost before sync {number}");
        workload.run(&mut dice, 30);
        if round % 10 == 9 {
            workload.grow_descriptor_log();
        }
        catches_up(without_wide(power.run_until_sync(number)));
        power.cut(loss);
        // The source drops the WAL that the slot has let go.
        source.sql("SELECT pg_switch_wal(); CHECKPOINT");
    }
    workload.settle();
    let mut running = without_wide(power.run()).spawn().streaming();
    follower.wait_for_replay(&mut running);
    follower.assert_equal_catalog("app");
    running.terminate().succeeds();
    assert!(catches_up(without_wide(power.run())));
    follower.changes().replay().assert_equals(&source, "app", |name| name != "wide");
    assert_eq!(loads(&follower.changes(), "ledger"), 1);
    follower.assert_clean_shadow_log();
}

fn loads(changes: &Changes, table: &str) -> usize {
    changes.of(table).only(|line| line.op() == "truncate").lines.len()
}

#[test]
fn a_request_to_reload_survives_a_power_cut() {
    let source = with_table(small_segments(newest()));
    let follower = follower(&source);
    let power = Power::new(&follower);
    assert!(catches_up(power.run()));
    power.command("reload").arg("public.t").option("--state", follower.state()).run().succeeds();
    power.cut(Loss::Everything);
    assert!(catches_up(power.run()));
    assert_eq!(loads(&follower.changes(), "t"), 1);
}

#[test]
fn rotated_files_have_each_row_once_after_a_power_cut() {
    let source = with_table(small_segments(newest()));
    let follower = follower(&source);
    let power = Power::new(&follower);
    let rotated = |id: i32| follower.sink_file().with_extension(id.to_string());
    assert!(catches_up(power.run()));
    for id in 1..=4 {
        if id % 2 == 0 {
            // A start cuts the rotated file back, since the checkpoint lacks its last row.
            source.sql(&format!("INSERT INTO t VALUES ({id}, 'row {id}.')"));
            assert!(!catches_up(power.run().env("WALPUMP_FAILPOINT", "sink written:1")));
            fs::rename(follower.sink_file(), rotated(id)).unwrap();
            power.sync_all();
            assert!(catches_up(power.run()));
        } else {
            // The file is moved away between a row and its sync.
            let mut running = power.run().spawn().streaming();
            deliver(&source, &follower, &mut running, id);
            fs::rename(follower.sink_file(), rotated(id)).unwrap();
            running.terminate().succeeds();
        }
        power.cut(Loss::Everything);
    }
    assert!(catches_up(power.run()));
    let files = (1..=4).map(rotated).chain([follower.sink_file().to_owned()]);
    let text: String = files.map(|file| fs::read_to_string(file).unwrap()).collect();
    Changes::parse(&text).replay().assert_equals(&source, "app", |_| true);
}

#[test]
fn a_file_behind_stdout_keeps_the_rows_that_the_checkpoint_has_passed() {
    let source = with_table(small_segments(newest()));
    let follower = Follower::new(&source, "-");
    let path = follower.state().with_file_name("stdout");
    let file = fs::File::create(&path).unwrap();
    let power = Power::new(&follower);
    assert!(catches_up(power.run()));
    source.sql("INSERT INTO t VALUES (1, 'a')");
    power.run().option("--until-lsn", "current").spawn_into(file).wait().succeeds();
    power.cut(Loss::Everything);
    let changes = Changes::parse(&fs::read_to_string(path).unwrap());
    assert_eq!(changes.row_summaries(), ["insert t 1,a"]);
}
