//! The writer of the shadow's WAL, against our reader.
//!
//! The first byte chooses the major. Each four others are a record: a choice, a scale and a length.
#![no_main]

#[path = "../../it/pump/round_trip.rs"]
mod round_trip;

use libfuzzer_sys::fuzz_target;
use walpump::wal::Major;
use walpump_fuzz::{start, take};

/// Each may take a segment or two.
const MAX_RECORDS: usize = 24;

fn run(mut input: &[u8]) {
    let [major] = take(&mut input).map(usize::from);
    let records = input.as_chunks().0.iter().map(|&[choice, scale, low, high]| {
        let length = usize::from(u16::from_le_bytes([low, high]));
        (length + (usize::from(scale).saturating_sub(224) << 16), choice)
    });
    round_trip::check(Major::ALL[major % Major::ALL.len()], records.take(MAX_RECORDS));
}

/// A first record that ends near the end of a page or of a segment, then one of each choice.
fn seeds() -> Vec<Vec<u8>> {
    let firsts =
        (0..=128).step_by(8).flat_map(|n| [[0, 0, 128 + n / 2, 31], [1 + n, 239, 64 + n, 243]]);
    let others = [[3, 0, 9, 0], [0, 0, 0, 1], [1, 0, 0, 0], [2, 0, 0, 32]];
    firsts.map(|first| [&first[2..3], &first, others.as_flattened()].concat()).collect()
}

fuzz_target!(init: start(seeds), |input: &[u8]| run(input));
