//! `jsonb`. Nesting is kept on a stack of our own, as it goes deeper than a thread's stack would.

use smallvec::SmallVec;

use super::datum::{BadValue, CUT_SHORT, Reader};
use super::numeric::Numeric;
use crate::decode::escape::json_string_content;
use crate::decode::limits::check_text;

/// A header's count of elements or pairs, and an entry's length or end offset.
const LOW_BITS: u32 = 0x0fff_ffff;

const ARRAY: u32 = 0x4;
const OBJECT: u32 = 0x2;
/// A lone scalar is stored as an array of one.
const SCALAR: u32 = 0x5;

const ENTRY_HAS_END: u32 = 0x8000_0000;
const ENTRY_STRING: u32 = 0;
const ENTRY_NUMERIC: u32 = 1;
const ENTRY_FALSE: u32 = 2;
const ENTRY_TRUE: u32 = 3;
const ENTRY_NULL: u32 = 4;
const ENTRY_CONTAINER: u32 = 5;

const DAMAGED: BadValue = BadValue::new("the stored jsonb has a malformed entry");

/// A run of entries, each of which describes the next bytes of a container's data.
#[derive(Clone, Copy)]
struct Entries<'a> {
    entries: &'a [[u8; 4]],
    offset: usize,
}

impl Entries<'_> {
    /// The next entry's kind, and where its bytes start and end.
    #[inline]
    fn next(&mut self) -> Option<(u32, usize, usize)> {
        let entry = u32::from_le_bytes(*self.entries.split_off_first()?);
        let start = self.offset;
        let base = if entry & ENTRY_HAS_END == 0 { start } else { 0 };
        self.offset = base + (entry & LOW_BITS) as usize;
        Some(((entry >> 28) & 7, start, self.offset))
    }
}

/// A container that is being printed. An object stores all its keys, and then all its values.
struct Container<'a> {
    keys: Entries<'a>,
    values: Entries<'a>,
    data: &'a [u8],
    closer: Option<u8>,
}

impl<'a> Container<'a> {
    #[inline]
    fn open(bytes: &'a [u8], out: &mut Vec<u8>) -> Result<Self, BadValue> {
        let mut reader = Reader(bytes);
        let header = reader.u32()?;
        let count = (header & LOW_BITS) as usize;
        let (key_count, brackets) = match header >> 28 {
            OBJECT => (count, Some(b"{}")),
            ARRAY => (0, Some(b"[]")),
            SCALAR if count == 1 => (0, None),
            _ => return Err(DAMAGED),
        };
        let entries = reader.bytes(4 * (key_count + count))?.as_chunks().0;
        let mut values = Entries { entries, offset: 0 };
        for _ in 0..key_count {
            if values.next().is_some_and(|(_, start, end)| end < start) {
                return Err(DAMAGED);
            }
        }
        if let Some([opener, _]) = brackets {
            out.push(*opener);
        }
        Ok(Self {
            keys: Entries { entries: &entries[..key_count], offset: 0 },
            values,
            data: reader.0,
            closer: brackets.map(|pair| pair[1]),
        })
    }

    #[inline]
    fn bytes(&self, start: usize, end: usize) -> Result<&'a [u8], BadValue> {
        self.data.get(start..end).ok_or(CUT_SHORT)
    }
}

pub(super) fn print(datum: &[u8], out: &mut Vec<u8>) -> Result<(), BadValue> {
    let text_start = out.len();
    let mut parents = SmallVec::<[Container; 8]>::new();
    let mut current = Container::open(datum, out)?;
    loop {
        if let Some((kind, start, end)) = current.values.next() {
            if let Some((_, start, end)) = current.keys.next() {
                push_string(current.bytes(start, end)?, out);
                out.extend_from_slice(b": ");
            }
            let start = match kind {
                ENTRY_NUMERIC | ENTRY_CONTAINER => start.next_multiple_of(4),
                _ => start,
            };
            let bytes = current.bytes(start, end)?;
            if kind == ENTRY_CONTAINER {
                parents.push(std::mem::replace(&mut current, Container::open(bytes, out)?));
                continue;
            }
            print_scalar(kind, bytes, text_start, out)?;
        } else {
            if let Some(closer) = current.closer {
                out.push(closer);
            }
            let Some(parent) = parents.pop() else {
                return Ok(());
            };
            current = parent;
        }
        if !current.values.entries.is_empty() {
            out.extend_from_slice(b", ");
        }
    }
}

#[inline]
fn print_scalar(
    kind: u32,
    bytes: &[u8],
    text_start: usize,
    out: &mut Vec<u8>,
) -> Result<(), BadValue> {
    match kind {
        ENTRY_STRING => push_string(bytes, out),
        ENTRY_NUMERIC => {
            Numeric::parse(Reader(bytes).varlena()?)?.print(out);
            // Only a number prints far longer than it is stored: 1e131071 takes ten bytes.
            check_text(out.len() - text_start)?;
        }
        ENTRY_FALSE => out.extend_from_slice(b"false"),
        ENTRY_TRUE => out.extend_from_slice(b"true"),
        ENTRY_NULL => out.extend_from_slice(b"null"),
        _ => return Err(DAMAGED),
    }
    Ok(())
}

#[inline]
pub(super) fn push_string(text: &[u8], out: &mut Vec<u8>) {
    out.push(b'"');
    json_string_content(text, out);
    out.push(b'"');
}
