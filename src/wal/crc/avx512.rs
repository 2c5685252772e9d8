//! A record's body folded 64 bytes at a time, with AVX-512's carry-less multiplies.
//!
//! CRC instructions form one chain, of three cycles a word. A heap record waits on thirty of them.

use std::arch::x86_64::*;

use zerocopy::transmute;

use super::algorithm::{Crc, WithCrc, keep_rolled, long_body, shifted};
use super::x86_64::Hardware;

const BLOCK: usize = 64;
const LANE: usize = 16;
/// From here on, folding several blocks at once repays its set-up.
const LONG_FROM_BYTES: usize = 1024;

/// Multipliers for the halves of a lane, which move it on by this many bytes, or back.
const fn moving(bytes: isize) -> [u64; 2] {
    const ONE: u32 = 1 << 31;
    [shifted(ONE, 8 * bytes + 31) as u64, shifted(ONE, 8 * bytes - 33) as u64]
}

const TO_NEXT_BLOCK: __m512i = transmute!([moving(BLOCK as isize); 4]);
const INITIAL_STATE: __m512i = transmute!([u32::MAX as u64, 0, 0, 0, 0, 0, 0, 0]);

/// By the bytes in the last block: multipliers that make each of its lanes end with the last byte.
static TO_END: [__m512i; BLOCK] = {
    let (mut table, mut entry) = ([[[0; 2]; 4]; BLOCK], 0);
    while entry < 4 * BLOCK {
        let (bytes, lane) = (entry / 4, entry % 4);
        table[bytes][lane] = moving(bytes as isize - (LANE * (lane + 1)) as isize);
        entry += 1;
    }
    transmute!(table)
};

/// Proof that the CPU has AVX-512BW and VPCLMULQDQ.
#[derive(Clone, Copy)]
pub(super) struct Wide(Hardware);

impl Wide {
    pub(super) fn detect() -> Option<Self> {
        let has = is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("vpclmulqdq");
        Hardware::detect().filter(|_| has).map(Self)
    }

    pub(super) fn run<W: WithCrc>(self, work: W) -> W::Output {
        #[target_feature(enable = "avx512bw,vpclmulqdq")]
        fn with_avx512<W: WithCrc>(crc: Wide, work: W) -> W::Output {
            work.run(crc)
        }
        // SAFETY: `detect`, the only constructor, found both.
        unsafe { with_avx512(self, work) }
    }
}

impl Crc for Wide {
    const FOLD_FROM_BYTES: usize = BLOCK;

    #[inline(always)]
    fn word(self, state: u32, word: u64) -> u32 {
        self.0.word(state, word)
    }

    #[inline(always)]
    fn half_word(self, state: u32, half_word: u32) -> u32 {
        self.0.half_word(state, half_word)
    }

    #[inline(always)]
    fn fold(self, body: &[u8]) -> u32 {
        if body.len() >= LONG_FROM_BYTES {
            return long_body(body);
        }
        // SAFETY: `detect`, the only constructor, found what it needs.
        let [low, high] = unsafe { fold_to_lane(body) };
        self.word(self.word(0, low), high)
    }
}

/// Sixteen bytes that leave the same state as the body does.
#[inline]
#[target_feature(enable = "avx512bw,vpclmulqdq")]
fn fold_to_lane(body: &[u8]) -> [u64; 2] {
    let moved = |lanes, by| {
        let low = _mm512_clmulepi64_epi128::<0x00>(lanes, by);
        _mm512_xor_si512(low, _mm512_clmulepi64_epi128::<0x11>(lanes, by))
    };
    let (blocks, rest) = body.as_chunks::<BLOCK>();
    let mut lanes = INITIAL_STATE;
    for &block in blocks {
        keep_rolled();
        lanes = moved(_mm512_xor_si512(lanes, transmute!(block)), TO_NEXT_BLOCK);
    }
    // SAFETY: the mask selects the bytes of `rest`, and no others are accessed.
    let last = unsafe { _mm512_maskz_loadu_epi8((1 << rest.len()) - 1, rest.as_ptr().cast()) };
    let lanes = moved(_mm512_xor_si512(lanes, last), TO_END[rest.len()]);
    let [low, high]: [__m256i; 2] = transmute!(lanes);
    let [low, high]: [__m128i; 2] = transmute!(_mm256_xor_si256(low, high));
    transmute!(_mm_xor_si128(low, high))
}
