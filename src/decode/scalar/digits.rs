//! Decimal and hexadecimal digits, without the formatting machinery.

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
pub(super) fn two(n: u32) -> [u8; 2] {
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

#[inline]
pub(super) fn push_integer(value: impl itoa::Integer, out: &mut Vec<u8>) {
    match itoa::Buffer::new().format(value).as_bytes() {
        // A few digits are sooner copied one by one than through a call.
        digits if digits.len() < 8 => digits.iter().for_each(|&digit| out.push(digit)),
        digits => out.extend_from_slice(digits),
    }
}

/// Appends the first `length` bytes. A copy of a fixed size is a few moves, where any other is a call.
#[inline]
pub(super) fn push_prefix<const N: usize>(bytes: [u8; N], length: usize, out: &mut Vec<u8>) {
    let end = out.len() + length;
    out.extend_from_slice(&bytes);
    out.truncate(end);
}

/// Appends a template, to be filled in where it lies. Filled in beforehand, it would be read back
/// whole from many small writes, which stalls.
#[inline(always)]
pub(super) fn push_template<'a, const N: usize>(
    template: &[u8; N],
    out: &'a mut Vec<u8>,
) -> &'a mut [u8; N] {
    out.extend_from_slice(template);
    out.last_chunk_mut().expect("it was just appended")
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
