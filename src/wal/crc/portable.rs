//! CRC-32C steps from a table: the twin of the hardware steps.

use super::{Crc, STRIDE};

const POLYNOMIAL: u32 = 0x82F6_3B78;

static TABLE: [u32; 256] = {
    let mut table = [0; 256];
    let mut byte = 0;
    while byte < 256 {
        let (mut state, mut bit) = (byte as u32, 0);
        while bit < 8 {
            state = (state >> 1) ^ ((state & 1) * POLYNOMIAL);
            bit += 1;
        }
        table[byte] = state;
        byte += 1;
    }
    table
};

/// `LEAD_STATES[n]` becomes the initial state, all ones, after `n` zero bytes.
pub(super) static LEAD_STATES: [u32; STRIDE] = {
    let mut states = [!0; STRIDE];
    let (mut state, mut bits) = (!0u32, 1);
    while bits < 8 * STRIDE {
        let carried = state >> 31;
        state = (state ^ (carried * POLYNOMIAL)) << 1 | carried;
        if bits % 8 == 0 {
            states[bits / 8] = state;
        }
        bits += 1;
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
