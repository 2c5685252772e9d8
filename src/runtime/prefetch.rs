//! Hints that hide the trip of a cache line from the core of a neighbouring stage.

const LINE_BYTES: usize = 64;

macro_rules! hint {
    ($name:ident, $x86_64:literal, $aarch64:literal) => {
        /// Fetches `LINES` cache lines from `ahead` bytes past `address`, which need not exist.
        #[inline(always)]
        pub fn $name<const LINES: usize, T>(address: *const T, ahead: usize) {
            for line in 0..LINES {
                let address = address.wrapping_byte_add(ahead + line * LINE_BYTES);
                // SAFETY: a prefetch changes no state that the program sees, and cannot fault.
                unsafe {
                    #[cfg(target_arch = "x86_64")]
                    std::arch::asm!($x86_64, in(reg) address.addr(), options(nostack, preserves_flags, nomem));
                    #[cfg(target_arch = "aarch64")]
                    std::arch::asm!($aarch64, in(reg) address.addr(), options(nostack, preserves_flags, nomem));
                }
            }
        }
    };
}

hint!(for_read, "prefetcht0 [{}]", "prfm pldl1keep, [{}]");
hint!(for_write, "prefetchw [{}]", "prfm pstl1keep, [{}]");
