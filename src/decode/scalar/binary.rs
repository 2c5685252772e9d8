//! Types that print their bytes or bits as digits.

use super::digits::hex;

pub(super) fn print_bytea(datum: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(b"\\x");
    out.extend(datum.iter().flat_map(|&byte| hex(byte)));
}

pub(super) fn print_uuid(bytes: [u8; 16], out: &mut Vec<u8>) {
    let digits = bytes.map(hex);
    let digits = digits.as_flattened();
    let mut text = [b'-'; 36];
    text[..8].copy_from_slice(&digits[..8]);
    text[9..13].copy_from_slice(&digits[8..12]);
    text[14..18].copy_from_slice(&digits[12..16]);
    text[19..23].copy_from_slice(&digits[16..20]);
    text[24..].copy_from_slice(&digits[20..]);
    out.extend_from_slice(&text);
}
