//! CRC-32C steps from a table: the twin of the hardware steps.

use super::{Crc, STRIDE};

const POLYNOMIAL: u32 = 0x82F6_3B78;

/// The state after this many zero bits or, for a negative count, before them.
pub(super) const fn shifted(mut state: u32, mut bits: isize) -> u32 {
    while bits != 0 {
        state = match bits > 0 {
            true => (state >> 1) ^ ((state & 1) * POLYNOMIAL),
            false => (state ^ ((state >> 31) * POLYNOMIAL)) << 1 | state >> 31,
        };
        bits -= bits.signum();
    }
    state
}

static TABLE: [u32; 256] = {
    let (mut table, mut byte) = ([0; 256], 0);
    while byte < 256 {
        table[byte] = shifted(byte as u32, 8);
        byte += 1;
    }
    table
};

/// `LEAD_STATES[n]` becomes the initial state, all ones, after `n` zero bytes.
pub(super) static LEAD_STATES: [u32; STRIDE] = {
    let (mut states, mut bytes) = ([0; STRIDE], 0);
    while bytes < STRIDE {
        states[bytes] = shifted(!0, -8 * bytes as isize);
        bytes += 1;
    }
    states
};

#[derive(Clone, Copy)]
pub struct Portable;

fn bytes(state: u32, bytes: &[u8]) -> u32 {
    bytes.iter().fold(state, |state, byte| state >> 8 ^ TABLE[usize::from(state as u8 ^ byte)])
}

impl Crc for Portable {
    fn word(self, state: u32, word: u64) -> u32 {
        bytes(state, &word.to_le_bytes())
    }

    fn half_word(self, state: u32, half_word: u32) -> u32 {
        bytes(state, &half_word.to_le_bytes())
    }
}
