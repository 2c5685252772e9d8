//! `interval`, in the `postgres` style.

use super::datetime::push_clock;
use super::datum::{BadValue, Reader, exact};
use super::digits::push_integer;

/// From PostgreSQL 17, the two values with every field at its limit are infinities.
pub(super) fn print(datum: &[u8], out: &mut Vec<u8>) -> Result<(), BadValue> {
    match fields(datum)? {
        (i64::MAX, i32::MAX, i32::MAX) => out.extend_from_slice(b"infinity"),
        (i64::MIN, i32::MIN, i32::MIN) => out.extend_from_slice(b"-infinity"),
        _ => print_finite(datum, out)?,
    }
    Ok(())
}

pub(super) fn print_finite(datum: &[u8], out: &mut Vec<u8>) -> Result<(), BadValue> {
    let (micros, days, months) = fields(datum)?;
    let start = out.len();
    // A positive field shows its sign if the field before it is negative.
    let mut separator: &[u8] = b"";
    for (count, unit) in [(months / 12, " year"), (months % 12, " mon"), (days, " day")] {
        if count == 0 {
            continue;
        }
        push_separator(separator, count < 0, out);
        push_integer(count.unsigned_abs(), out);
        out.extend_from_slice(unit.as_bytes());
        if count != 1 {
            out.push(b's');
        }
        separator = if count < 0 { b" +" } else { b" " };
    }
    if micros != 0 || out.len() == start {
        push_separator(separator, micros < 0, out);
        push_clock(micros.unsigned_abs(), out);
    }
    Ok(())
}

fn push_separator(separator: &[u8], negative: bool, out: &mut Vec<u8>) {
    if negative {
        out.extend(separator.first());
        out.push(b'-');
    } else {
        out.extend_from_slice(separator);
    }
}

/// Microseconds, days and months.
fn fields(datum: &[u8]) -> Result<(i64, i32, i32), BadValue> {
    let mut reader = Reader(&exact::<16>(datum)?);
    Ok((reader.u64()? as i64, reader.u32()? as i32, reader.u32()? as i32))
}
