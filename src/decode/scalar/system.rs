//! Types that PostgreSQL has for its own catalogs and transactions, and that any column may use.

use super::datum::{BadValue, Reader, exact};
use super::digits::{push_integer, push_joined, put_hex};
use crate::decode::OutputCursor;
use crate::wal::Lsn;

/// `"char"`, which is one byte in no encoding.
pub(super) fn print_char([byte]: [u8; 1], out: &mut Vec<u8>) {
    match byte {
        0 => {}
        1..0x80 => out.push(byte),
        _ => {
            out.push(b'\\');
            out.extend([6, 3, 0].map(|shift| b'0' + ((byte >> shift) & 7)));
        }
    }
}

pub(super) fn print_tid(datum: &[u8], out: &mut Vec<u8>) -> Result<(), BadValue> {
    let mut reader = Reader(&exact::<6>(datum)?);
    // The block number is stored as two halves, the high one first.
    let place = [reader.u32()?.rotate_left(16), reader.u16()?.into()];
    out.push(b'(');
    push_joined(place, b',', out, push_integer);
    out.push(b')');
    Ok(())
}

#[inline(always)]
pub fn put_lsn(lsn: Lsn, cursor: &mut OutputCursor<'_>) {
    put_hex((lsn.0 >> 32) as u32, cursor);
    cursor.put(b"/");
    put_hex(lsn.0 as u32, cursor);
}

pub(super) fn print_snapshot(datum: &[u8], out: &mut Vec<u8>) -> Result<(), BadValue> {
    let mut reader = Reader(datum);
    let count = reader.u32()?;
    for xmin_or_xmax in [reader.u64()?, reader.u64()?] {
        push_integer(xmin_or_xmax, out);
        out.push(b':');
    }
    let running = reader.items(count)?.iter().map(|&xid| u64::from_le_bytes(xid));
    push_joined(running, b',', out, push_integer);
    Ok(())
}

/// `int2vector` and `oidvector`, which are stored as arrays of one dimension without nulls.
pub(super) fn print_vector<const N: usize, Element: itoa::Integer>(
    datum: &[u8],
    element: fn([u8; N]) -> Element,
    out: &mut Vec<u8>,
) -> Result<(), BadValue> {
    let mut reader = Reader(datum);
    let (dimensions, nulls_offset, _element_type) = (reader.u32()?, reader.u32()?, reader.u32()?);
    if (dimensions, nulls_offset) != (1, 0) {
        return Err(BadValue::new("the stored vector has nulls, or not one dimension"));
    }
    let (count, _lower_bound) = (reader.u32()?, reader.u32()?);
    let elements = reader.items(count)?.iter().copied().map(element);
    push_joined(elements, b' ', out, push_integer);
    Ok(())
}
