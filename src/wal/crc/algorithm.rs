//! The CRC of a record, built from the steps that each instruction set supplies.

use crate::wal::record::HEADER_BYTES;

/// The header bytes that the CRC covers: all but the CRC itself.
const COVERED_HEADER_BYTES: usize = HEADER_BYTES - 4;
const STRIDE: usize = 16;
/// A stride of zeros, then a stride of ones.
static LEAD_MASK: [u8; 2 * STRIDE] = zerocopy::transmute!([[0u8; STRIDE], [0xFF; STRIDE]]);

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

/// `LEAD_STATES[n]` becomes the initial state, all ones, after `n` zero bytes.
static LEAD_STATES: [u32; STRIDE] = {
    let (mut states, mut bytes) = ([0; STRIDE], 0);
    while bytes < STRIDE {
        states[bytes] = shifted(!0, -8 * bytes as isize);
        bytes += 1;
    }
    states
};

#[inline(always)]
pub(super) fn long_body(body: &[u8]) -> u32 {
    !crc_fast::crc32_iscsi(body)
}

/// Keeps a short loop from being unrolled, so that it has one branch to predict and not three.
#[inline(always)]
pub(super) fn keep_rolled() {
    // SAFETY: it does nothing.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    unsafe {
        std::arch::asm!("", options(nomem, nostack, preserves_flags));
    }
}

/// One CRC step, on a CPU known to support it.
pub trait Crc: Copy {
    /// From this size of body on, folding with carry-less multiplies repays its set-up.
    const FOLD_FROM_BYTES: usize = 488;

    fn word(self, state: u32, word: u64) -> u32;
    fn half_word(self, state: u32, half_word: u32) -> u32;

    #[inline(always)]
    fn fold(self, body: &[u8]) -> u32 {
        long_body(body)
    }

    /// The state after a record's body, which the CRC covers first.
    #[inline(always)]
    fn body(self, record: &[u8]) -> u32 {
        if record.len() >= HEADER_BYTES + Self::FOLD_FROM_BYTES {
            return self.fold(&record[HEADER_BYTES..]);
        }
        // Whole strides only: start early, inside the header, and mask the extra bytes to zero.
        // `LEAD_STATES` undoes their effect. A tail loop would be one more mispredicted branch.
        let extra = (record.len() - HEADER_BYTES).wrapping_neg() % STRIDE;
        let (strides, _) = record[HEADER_BYTES - extra..].as_chunks::<STRIDE>();
        let Some((first, strides)) = strides.split_first() else { return !0 };
        let word = |bytes: &[u8], index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
        let mask = &LEAD_MASK[STRIDE - extra..][..STRIDE];
        let state = self.word(LEAD_STATES[extra], word(first, 0) & word(mask, 0));
        let mut state = self.word(state, word(first, 1) & word(mask, 1));
        for stride in strides {
            keep_rolled();
            state = self.word(self.word(state, word(stride, 0)), word(stride, 1));
        }
        state
    }

    /// The CRC of a record, given the state after its body.
    #[inline(always)]
    fn finish(self, body: u32, record: &[u8]) -> u32 {
        let (words, rest) = record[..COVERED_HEADER_BYTES].as_chunks::<8>();
        let state = self.word(body, u64::from_le_bytes(words[0]));
        let state = self.word(state, u64::from_le_bytes(words[1]));
        !self.half_word(state, u32::from_le_bytes(rest.as_chunks().0[0]))
    }

    #[inline(always)]
    fn record(self, record: &[u8]) -> u32 {
        self.finish(self.body(record), record)
    }

    /// Stores the CRC of a record that was changed, given the state after its body.
    #[inline(always)]
    fn seal(self, body: u32, record: &mut [u8]) {
        let crc = self.finish(body, record);
        record[COVERED_HEADER_BYTES..HEADER_BYTES].copy_from_slice(&crc.to_le_bytes());
    }
}

/// Work that is compiled once for each instruction set. Mark `run` `#[inline(always)]`, so that
/// the CRC instructions are inlined into it.
pub trait WithCrc {
    type Output;
    fn run(self, crc: impl Crc) -> Self::Output;
}
