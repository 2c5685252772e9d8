//! Decimal and hexadecimal digits, without the formatting machinery.

use crate::decode::OutputCursor;

const ZEROS: u64 = u64::from_le_bytes([b'0'; 8]);
const PAIRS: [[u8; 2]; 100] = {
    let mut pairs = [[0; 2]; 100];
    let mut n = 0;
    while n < 100 {
        pairs[n] = [b'0' + n as u8 / 10, b'0' + n as u8 % 10];
        n += 1;
    }
    pairs
};

/// `n`, below 100, as two digits.
#[inline]
pub(super) const fn two(n: u32) -> [u8; 2] {
    PAIRS[n as usize]
}

/// `n`, below 10,000, as four digits.
#[inline]
pub(super) fn four(n: u32) -> [u8; 4] {
    let ([a, b], [c, d]) = (two(n / 100), two(n % 100));
    [a, b, c, d]
}

/// `byte` as two lower-case digits. Arithmetic, unlike a table, lets loops over it be vectorised.
#[inline]
pub(super) fn hex(byte: u8) -> [u8; 2] {
    let digit = |nibble: u8| nibble + if nibble < 10 { b'0' } else { b'a' - 10 };
    [digit(byte >> 4), digit(byte & 0xf)]
}

/// The eight digits of `n`, below 10^8, as values in little-endian bytes. Each step divides all lanes.
#[inline(always)]
pub(super) fn eight(n: u32) -> u64 {
    let fours = u64::from(n / 10_000) | u64::from(n % 10_000) << 32;
    let hundreds = ((fours * 10_486) >> 20) & 0x0000_007f_0000_007f;
    let twos = hundreds | (fours - 100 * hundreds) << 16;
    let tens = ((twos * 103) >> 10) & 0x000f_000f_000f_000f;
    tens | (twos - 10 * tens) << 8
}

/// Digit values laid over a template that has `0` in their places.
#[inline(always)]
pub(super) fn fill(template: &[u8; 8], digits: u64) -> [u8; 8] {
    (u64::from_le_bytes(*template) | digits).to_le_bytes()
}

#[inline(always)]
pub fn put_integer(value: i64, cursor: &mut OutputCursor<'_>) {
    match value {
        0..10 => cursor.put(&[b'0' + value as u8]),
        10..100_000_000 => {
            let digits = eight(value as u32);
            let zeros = digits.trailing_zeros() as usize / 8;
            cursor.put_prefix(&((digits | ZEROS) >> (8 * zeros)).to_le_bytes(), 8 - zeros);
        }
        _ => cursor.lend(|out| push_integer(value, out)),
    }
}

/// Upper-case digits, with no leading zeros.
#[inline(always)]
pub(super) fn put_hex(value: u32, cursor: &mut OutputCursor<'_>) {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    let spread = |lanes: u64, shift: u32, mask: u64| (lanes | lanes << shift) & mask;
    let bytes = spread(spread(value.into(), 16, 0x0000_ffff_0000_ffff), 8, 0x00ff_00ff_00ff_00ff);
    let nibbles = spread(bytes, 4, 0xf * ONES);
    let letters = ((nibbles + 6 * ONES) >> 4) & ONES;
    let text = (nibbles + ZEROS + u64::from(b'A' - b'9' - 1) * letters).swap_bytes();
    let zeros = (value | 1).leading_zeros() as usize / 4;
    cursor.put_prefix(&(text >> (8 * zeros)).to_le_bytes(), 8 - zeros);
}

#[inline(never)]
pub(super) fn push_integer(value: impl itoa::Integer, out: &mut Vec<u8>) {
    out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
}

pub(super) fn push_joined<Item>(
    items: impl IntoIterator<Item = Item>,
    separator: u8,
    out: &mut Vec<u8>,
    push: impl Fn(Item, &mut Vec<u8>),
) {
    for (index, item) in items.into_iter().enumerate() {
        if index > 0 {
            out.push(separator);
        }
        push(item, out);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digits_equal_those_of_the_standard_library() {
        let edges = (0..63).flat_map(|power| [1 << power, 10i64.saturating_pow(power)]);
        let near_edges = edges.flat_map(|edge| [edge - 1, edge, -edge]);
        for value in near_edges.chain((0..20_000).map(|n| n * 10_001)).chain(0..20_000) {
            let mut text = Vec::new();
            put_integer(value, &mut OutputCursor::new(&mut text));
            put_hex(value as u32, &mut OutputCursor::new(&mut text));
            assert_eq!(text, format!("{value}{:X}", value as u32).as_bytes());
        }
    }
}
