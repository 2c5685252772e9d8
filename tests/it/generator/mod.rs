//! Random schemas, rows and DDL on several connections. After each round both sinks equal the source.
//!
//! `WALPUMP_SEED` and `WALPUMP_GENERATOR_ROUNDS` steer it. A failure ends with a short script,
//! which belongs in `found/`.

mod script;
mod shrink;
mod statements;

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};

use script::{Step, World};
use statements::Writer;
use walpump::wal::Major;

use crate::support::{ClickHouse, Dice, each_major, newest, setting};

const CONNECTIONS: usize = 3;
const STATEMENTS_PER_ROUND: usize = 120;
const STATEMENTS_PER_RESTART: u64 = 50;
/// Then all is dropped, so that no script needs more history than this.
const ROUNDS_PER_SCHEMA: u64 = 5;

fn round(number: u64, dice: &mut Dice) -> Vec<Step> {
    // Every other round is followed live, and the rest as a backlog.
    let mut steps = Vec::from_iter((number % 2 == 1).then_some(Step::Follow));
    steps.extend(statements::tables(dice).into_iter().map(|create| Step::Sql(0, create)));
    let mut writers: [_; CONNECTIONS] = std::array::from_fn(Writer::new);
    for _ in 0..STATEMENTS_PER_ROUND {
        if number % 2 == 1 && dice.below(STATEMENTS_PER_RESTART) == 0 {
            steps.push(Step::Restart { kill: dice.below(2) == 0 });
        }
        let writer = &mut writers[dice.below(CONNECTIONS as u64) as usize];
        steps.push(Step::Sql(writer.number, writer.statement(dice)));
    }
    steps.push(Step::Compare);
    steps
}

fn fails(world: &mut World, steps: &[Step]) -> bool {
    catch_unwind(AssertUnwindSafe(|| steps.iter().for_each(|step| world.take(step)))).is_err()
}

/// Returns the steps since the last reset, if they failed.
fn explore(major: Major, server: &ClickHouse, seed: u64) -> Option<Vec<Step>> {
    let (mut dice, mut steps) = (Dice(seed * 100 + u64::from(major.number())), Vec::new());
    World::with(major, server, |world| {
        for number in 0..setting("WALPUMP_GENERATOR_ROUNDS", 6) {
            if number % ROUNDS_PER_SCHEMA == 0 {
                world.reset();
                steps.clear();
            }
            let start = steps.len();
            steps.extend(round(number, &mut dice));
            if fails(world, &steps[start..]) {
                return Some(steps);
            }
            println!("seed {seed}, round {number}: {} statements ran", world.accepted.len());
        }
        None
    })
}

#[test]
fn both_sinks_equal_the_source_after_random_work() {
    let (server, seed) = (ClickHouse::new(), setting("WALPUMP_SEED", 1));
    each_major(|major| {
        let Some(steps) = explore(major, &server, seed) else { return };
        let script = shrink::shortest(steps, |steps| {
            World::with(major, &server, |world| {
                world.reset();
                (fails(world, steps) || fails(world, &[Step::Compare]))
                    .then(|| std::mem::take(&mut world.accepted))
            })
        });
        let lines: Vec<_> = script.iter().map(Step::to_string).collect();
        panic!("WALPUMP_SEED={seed} fails. After schema.sql:\n{}", lines.join("\n"));
    });
}

#[test]
fn scripts_that_once_failed_pass() {
    let server = ClickHouse::new();
    let found = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/generator/found");
    World::with(newest(), &server, |world| {
        for path in fs::read_dir(found).unwrap().map(|entry| entry.unwrap().path()) {
            println!("{}", path.display());
            world.reset();
            let script = fs::read_to_string(path).unwrap();
            script.lines().for_each(|line| world.take(&Step::parse(line)));
        }
    });
}
