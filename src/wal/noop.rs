//! Rewrites a record in place to an `XLOG_NOOP` of the same length.

use super::crc::Crc;
use super::page::PAGE_BYTES;
use super::record::{HEADER_BYTES, MAIN_LONG, MAIN_SHORT};

/// `info`, the resource manager and padding.
const NOOP_KIND: [u8; 4] = [0x20, 0, 0, 0];
const KIND_OFFSET: usize = 16;
const SHORT_FILL: usize = 32;
const LONGEST_SHORT_BODY: usize = 2 * SHORT_FILL;
const CACHED_LENGTHS: usize = 2 * PAGE_BYTES;

pub struct Rewriter {
    /// A NOOP's body depends only on its length, so its CRC state is computed once. Zero: not yet.
    body_states: Box<[u32; CACHED_LENGTHS]>,
}

impl Default for Rewriter {
    fn default() -> Self {
        Self { body_states: Box::new([0; CACHED_LENGTHS]) }
    }
}

impl Rewriter {
    /// Keeps the length, the back-link and the xid, so the WAL stays readable at its positions.
    /// The record must have passed the walk, which rules out the one body no NOOP has: one byte.
    #[inline(always)]
    pub fn rewrite(&mut self, crc: impl Crc, record: &mut [u8]) {
        blank(record);
        let state = match self.body_states.get_mut(record.len()) {
            Some(cached) => {
                if *cached == 0 {
                    *cached = crc.body(record);
                }
                *cached
            }
            None => crc.body(record),
        };
        crc.seal(state, record);
    }
}

/// Makes the record a NOOP of zeros, and leaves its CRC to the caller.
#[inline(always)]
pub(super) fn blank(record: &mut [u8]) {
    let (header, body) = record.split_at_mut(HEADER_BYTES);
    header[KIND_OFFSET..][..NOOP_KIND.len()].copy_from_slice(&NOOP_KIND);
    match body.len() {
        // Most index records. Two overlapping stores of fixed size spare them a call.
        length @ SHORT_FILL..=LONGEST_SHORT_BODY => {
            body[..SHORT_FILL].fill(0);
            body[length - SHORT_FILL..].fill(0);
        }
        _ => body.fill(0),
    }
    match body.len() {
        0 => {}
        length @ ..=257 => body[..2].copy_from_slice(&[MAIN_SHORT, (length - 2) as u8]),
        length => {
            body[0] = MAIN_LONG;
            body[1..5].copy_from_slice(&(length as u32 - 5).to_le_bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wal::crc::Portable;
    use crate::wal::{Kind, record};

    #[test]
    fn a_noop_of_any_length_parses_and_keeps_only_its_links() {
        let mut rewriter = Rewriter::default();
        for length in (24..600).chain([CACHED_LENGTHS - 1, CACHED_LENGTHS, 100_000, 300, 30]) {
            if length == HEADER_BYTES + 1 {
                continue;
            }
            let mut bytes = vec![0xAB; length];
            rewriter.rewrite(Portable, &mut bytes);
            let parsed = record::parse(&bytes).unwrap();
            assert_eq!(parsed.header.kind(), Kind::NOOP);
            assert_eq!(parsed.header.crc, Portable.record(&bytes), "length {length}");
            assert_eq!(bytes[..16], [0xAB; 16]);
            assert!(parsed.blocks.is_empty() && parsed.main.iter().all(|&byte| byte == 0));
        }
    }
}
