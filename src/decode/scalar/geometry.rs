//! The geometric types, all of which are runs of `float8`.

use super::datum::{BadValue, Reader, exact};
use super::digits::push_joined;
use super::float::print_float8;

const POINT_BYTES: usize = 16;

// Each `#` stands for the next stored number.
pub(super) const POINT: &[u8] = b"(#,#)";
pub(super) const LINE: &[u8] = b"{#,#,#}";
pub(super) const SEGMENT: &[u8] = b"[(#,#),(#,#)]";
pub(super) const BOX: &[u8] = b"(#,#),(#,#)";
pub(super) const CIRCLE: &[u8] = b"<(#,#),#>";

/// Prints a shape of `BYTES` bytes by its pattern.
pub(super) fn print_shape<const BYTES: usize>(
    pattern: &[u8],
    datum: &[u8],
    out: &mut Vec<u8>,
) -> Result<(), BadValue> {
    fill_in(pattern, &exact::<BYTES>(datum)?, out);
    Ok(())
}

fn fill_in(pattern: &[u8], numbers: &[u8], out: &mut Vec<u8>) {
    let mut numbers = numbers.as_chunks().0.iter();
    for literal in pattern.split(|&byte| byte == b'#') {
        out.extend_from_slice(literal);
        if let Some(&number) = numbers.next() {
            print_float8(f64::from_le_bytes(number), out);
        }
    }
}

pub(super) fn print_path(datum: &[u8], out: &mut Vec<u8>) -> Result<(), BadValue> {
    let mut reader = Reader(datum);
    let (count, closed, _padding) = (reader.u32()?, reader.u32()?, reader.u32()?);
    let brackets = if closed == 0 { b"[]" } else { b"()" };
    push_points(reader.items(count)?, brackets, out);
    Ok(())
}

pub(super) fn print_polygon(datum: &[u8], out: &mut Vec<u8>) -> Result<(), BadValue> {
    let mut reader = Reader(datum);
    let (count, _bounding_box) = (reader.u32()?, reader.bytes(2 * POINT_BYTES)?);
    push_points(reader.items(count)?, b"()", out);
    Ok(())
}

fn push_points(points: &[[u8; POINT_BYTES]], brackets: &[u8; 2], out: &mut Vec<u8>) {
    out.push(brackets[0]);
    push_joined(points, b',', out, |point, out| fill_in(POINT, point, out));
    out.push(brackets[1]);
}
