//! `money`, in the C locale's form but with the source's number of decimals: `-$1,234.56`, `$1,500`.

use crate::catalog::MoneyDecimals;

pub(super) fn print(stored: i64, MoneyDecimals(decimals): MoneyDecimals, out: &mut Vec<u8>) {
    if stored < 0 {
        out.push(b'-');
    }
    out.push(b'$');
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(stored.unsigned_abs()).as_bytes();
    let (whole, fraction) = digits.split_at(digits.len().saturating_sub(decimals.into()));
    for thousands in if whole.is_empty() { b"0" } else { whole }.rchunks(3).rev() {
        out.extend_from_slice(thousands);
        out.push(b',');
    }
    out.pop();
    if decimals > 0 {
        out.push(b'.');
        out.resize(out.len() + usize::from(decimals) - fraction.len(), b'0');
        out.extend_from_slice(fraction);
    }
}
