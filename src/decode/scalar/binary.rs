//! Types that print their bytes or bits as digits.

use super::datum::{BadValue, Reader};
use super::digits::hex;
use crate::decode::OutputCursor;

pub(super) fn print_bytea(datum: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(b"\\x");
    out.extend(datum.iter().flat_map(|&byte| hex(byte)));
}

#[inline(always)]
pub(super) fn put_uuid(bytes: [u8; 16], cursor: &mut OutputCursor<'_>) {
    let mut digits = [[0; 2]; 16];
    digits.iter_mut().zip(bytes).for_each(|(pair, byte)| *pair = hex(byte));
    let [a, b, c, d, e, f, g, h]: [[u8; 4]; 8] = zerocopy::transmute!(digits);
    cursor.put(&a);
    for group in [b, c, d, e] {
        cursor.put(&group);
        cursor.put(b"-");
    }
    cursor.put::<12>(&zerocopy::transmute!([f, g, h]));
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
