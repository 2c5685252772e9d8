//! CRC-32C steps from a table: the twin of the hardware steps.

use super::algorithm::{Crc, shifted};

static TABLE: [u32; 256] = {
    let (mut table, mut byte) = ([0; 256], 0);
    while byte < 256 {
        table[byte] = shifted(byte as u32, 8);
        byte += 1;
    }
    table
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
