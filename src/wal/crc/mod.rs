//! CRC-32C of records, with the instruction set chosen at run time.

#[cfg(target_arch = "aarch64")]
mod aarch64;
mod algorithm;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
use aarch64::Hardware;
pub use algorithm::{Crc, WithCrc};
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
use x86_64::Hardware;

/// Runs `work` with the fastest CRC that this CPU has.
pub fn with_fastest<W: WithCrc>(work: W) -> W::Output {
    #[cfg(target_arch = "x86_64")]
    if let Some(wide) = avx512::Wide::detect() {
        return wide.run(work);
    }
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    if let Some(hardware) = Hardware::detect() {
        return hardware.run(work);
    }
    work.run(Portable)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wal::record::HEADER_BYTES;

    struct Of<'a>(&'a [u8]);

    impl WithCrc for Of<'_> {
        type Output = u32;

        fn run(self, crc: impl Crc) -> u32 {
            crc.record(self.0)
        }
    }

    #[test]
    fn hardware_and_portable_match_the_standard_at_every_length_and_alignment() {
        let bytes: Vec<u8> =
            (0..1200u32).map(|n| (n.wrapping_mul(2654435761) >> 24) as u8).collect();
        for start in 0..8 {
            for end in start + HEADER_BYTES..bytes.len() {
                let record = &bytes[start..end];
                let expected = crc_fast::crc32_iscsi(&[&record[24..], &record[..20]].concat());
                assert_eq!(Portable.record(record), expected, "portable, {start}..{end}");
                assert_eq!(with_fastest(Of(record)), expected, "fastest, {start}..{end}");
                #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
                if let Some(hardware) = Hardware::detect() {
                    assert_eq!(hardware.run(Of(record)), expected, "hardware, {start}..{end}");
                }
            }
        }
    }
}
