//! CRC-32C steps with the Armv8 CRC extension.

use std::arch::aarch64::{__crc32cd, __crc32cw};

use super::{Crc, WithCrc};

/// Proof that the CPU has the CRC extension.
#[derive(Clone, Copy)]
pub(super) struct Hardware(());

impl Hardware {
    pub(super) fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("crc").then_some(Self(()))
    }

    pub(super) fn run<W: WithCrc>(self, work: W) -> W::Output {
        #[target_feature(enable = "crc")]
        fn with_crc<W: WithCrc>(crc: Hardware, work: W) -> W::Output {
            work.run(crc)
        }
        // SAFETY: `detect`, the only constructor, found the CRC extension.
        unsafe { with_crc(self, work) }
    }
}

impl Crc for Hardware {
    #[inline(always)]
    fn word(self, state: u32, word: u64) -> u32 {
        // SAFETY: `detect`, the only constructor, found the CRC extension.
        unsafe { __crc32cd(state, word) }
    }

    #[inline(always)]
    fn half_word(self, state: u32, half_word: u32) -> u32 {
        // SAFETY: `detect`, the only constructor, found the CRC extension.
        unsafe { __crc32cw(state, half_word) }
    }
}
