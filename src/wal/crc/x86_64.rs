//! CRC-32C steps with SSE 4.2.

use std::arch::x86_64::{_mm_crc32_u32, _mm_crc32_u64};

use super::{Crc, WithCrc};

/// Proof that the CPU has SSE 4.2.
#[derive(Clone, Copy)]
pub(super) struct Hardware(());

impl Hardware {
    pub(super) fn detect() -> Option<Self> {
        is_x86_feature_detected!("sse4.2").then_some(Self(()))
    }

    pub(super) fn run<W: WithCrc>(self, work: W) -> W::Output {
        #[target_feature(enable = "sse4.2")]
        fn with_sse42<W: WithCrc>(crc: Hardware, work: W) -> W::Output {
            work.run(crc)
        }
        // SAFETY: `detect`, the only constructor, found SSE 4.2.
        unsafe { with_sse42(self, work) }
    }
}

impl Crc for Hardware {
    #[inline(always)]
    fn word(self, state: u32, word: u64) -> u32 {
        // SAFETY: `detect`, the only constructor, found SSE 4.2.
        unsafe { _mm_crc32_u64(state.into(), word) as u32 }
    }

    #[inline(always)]
    fn half_word(self, state: u32, half_word: u32) -> u32 {
        // SAFETY: `detect`, the only constructor, found SSE 4.2.
        unsafe { _mm_crc32_u32(state, half_word) }
    }
}
