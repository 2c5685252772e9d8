//! Records of random lengths, through the WAL writer and back.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use walpump::wal::Major;

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(48) })]

    #[test]
    fn the_reader_finds_what_was_written_and_padding_keeps_positions(
        records in prop::collection::vec(
            (prop_oneof![30 => 0..300usize, 20 => 8000..8300usize, 1 => 0..3_000_000usize], 0..40u8),
            1..80,
        )
    ) {
        super::round_trip::check(Major::V17, records);
    }
}
