//! `money`, as the C locale prints it: `-$1,234.56`.

use super::digits::two;

pub(super) fn print(cents: i64, out: &mut Vec<u8>) {
    if cents < 0 {
        out.push(b'-');
    }
    out.push(b'$');
    let cents = cents.unsigned_abs();
    let mut buffer = itoa::Buffer::new();
    let whole = buffer.format(cents / 100).as_bytes();
    for thousands in whole.rchunks(3).rev() {
        out.extend_from_slice(thousands);
        out.push(b',');
    }
    out.pop();
    out.push(b'.');
    out.extend_from_slice(&two((cents % 100) as u32));
}
