//! Types that print their bytes or bits as digits.

use super::datum::{BadValue, Reader};
use super::digits::{hex, push_template};

pub(super) fn print_bytea(datum: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(b"\\x");
    out.extend(datum.iter().flat_map(|&byte| hex(byte)));
}

pub(super) fn print_uuid(bytes: [u8; 16], out: &mut Vec<u8>) {
    let digits = bytes.map(hex);
    let digits = digits.as_flattened();
    let text = push_template(&[b'-'; 36], out);
    text[..8].copy_from_slice(&digits[..8]);
    text[9..13].copy_from_slice(&digits[8..12]);
    text[14..18].copy_from_slice(&digits[12..16]);
    text[19..23].copy_from_slice(&digits[16..20]);
    text[24..].copy_from_slice(&digits[20..]);
}

/// `bit` and `bit varying`.
pub(super) fn print_bits(datum: &[u8], out: &mut Vec<u8>) -> Result<(), BadValue> {
    let mut reader = Reader(datum);
    let count = reader.u32()? as usize;
    let end = out.len() + count;
    let digits = |byte: &u8| [7, 6, 5, 4, 3, 2, 1, 0].map(|shift| b'0' + ((byte >> shift) & 1));
    out.extend(reader.bytes(count.div_ceil(8))?.iter().flat_map(digits));
    out.truncate(end);
    Ok(())
}
