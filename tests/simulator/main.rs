//! Drives the real reorder buffer, resolver, subscriptions and checkpoint through seeded schedules of
//! writes, stalls and crashes, with no server, thread or clock. `docs/testing.md` says how to steer it.

mod copier;
mod database;
mod decoder;
#[expect(dead_code, reason = "the other tests use the rest")]
#[path = "../it/support/dice.rs"]
mod dice;
mod found;
mod run;
mod schedule;
mod sink;
mod source;
mod wal;

use std::cell::Cell;
use std::panic::catch_unwind;
use std::path::{Path, PathBuf};
use std::{env, fs};

use dice::Dice;
use schedule::Schedule;
use tempfile::TempDir;
use walpump::catalog::{DescriptorLog, LogHeader};
use walpump::wal::page::Cluster;
use walpump::wal::{Major, SegmentSize, SystemId};

thread_local! {
    static IS_NARRATING: Cell<bool> = const { Cell::new(false) };
}

/// Prints a line of the schedule, when one that has failed is played again.
macro_rules! note {
    ($($line:tt)*) => {
        if $crate::IS_NARRATING.get() {
            println!($($line)*)
        }
    };
}
use note;

fn pick<T>(dice: &mut Dice, items: impl IntoIterator<Item = T>) -> Option<T> {
    let mut items = Vec::from_iter(items);
    (!items.is_empty()).then(|| items.swap_remove(dice.below(items.len() as u64) as usize))
}

/// It is made once for many schedules, as that waits for the disk.
struct LogFile {
    path: PathBuf,
    empty: Vec<u8>,
    _dir: TempDir,
}

impl LogFile {
    fn new() -> Self {
        let dir = TempDir::new().unwrap();
        let (path, segment_size) = (dir.path().join("log"), SegmentSize::new(1 << 20).unwrap());
        let cluster = Cluster { major: Major::V18, system: SystemId(1), segment_size };
        DescriptorLog::create(&path, LogHeader { cluster, from: wal::START }).unwrap();
        Self { empty: fs::read(&path).unwrap(), path, _dir: dir }
    }

    fn emptied(&self) -> &Path {
        fs::remove_file(&self.path).and_then(|()| fs::write(&self.path, &self.empty)).unwrap();
        &self.path
    }
}

/// Returns a digest of each schedule.
fn play(seeds: impl IntoIterator<Item = u64>) -> Vec<u64> {
    let log = LogFile::new();
    let play = |seed| catch_unwind(|| Schedule::new(seed, log.emptied()).play());
    let narrate = |seed| {
        IS_NARRATING.set(true);
        _ = play(seed);
        panic!("WALPUMP_SEED={seed} WALPUMP_SIMULATOR_ROUNDS=1 fails, with the schedule above")
    };
    seeds.into_iter().map(|seed| play(seed).unwrap_or_else(|_| narrate(seed))).collect()
}

#[test]
fn every_sink_ends_equal_to_the_source_whatever_the_schedule() {
    let setting = |name, default| env::var(name).map_or(default, |it| it.parse().expect(name));
    let first: u64 = setting("WALPUMP_SEED", 1);
    play(first..first + setting("WALPUMP_SIMULATOR_ROUNDS", 2000));
}

#[test]
fn a_seed_gives_the_same_schedule_each_time() {
    assert_eq!(play(1..20), play(1..20));
}
