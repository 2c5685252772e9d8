//! `jsonb`. Nesting is kept on a stack of our own, as it goes deeper than a thread's stack would.

use smallvec::SmallVec;

use super::datum::{BadValue, CUT_SHORT, Reader};
use super::numeric::Numeric;
use super::text::transcoded;
use crate::catalog::Charset;
use crate::decode::OutputCursor;
use crate::decode::escape::{json_string_content, put_if_plain};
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
    #[inline(always)]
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
    #[inline(always)]
    fn open(bytes: &'a [u8], cursor: &mut OutputCursor<'_>) -> Result<Self, BadValue> {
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
            cursor.put(&[*opener]);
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

/// Appends the value in UTF-8. `IN_STRING`: escaped once more, for the inside of a JSON string.
pub fn print<const IN_STRING: bool>(
    datum: &[u8],
    charset: &Charset,
    out: &mut Vec<u8>,
) -> Result<(), BadValue> {
    let (cursor, mut parents) = (&mut OutputCursor::new(out), SmallVec::<[Container; 8]>::new());
    let text_start = cursor.position();
    let mut current = Container::open(datum, cursor)?;
    loop {
        if let Some((kind, start, end)) = current.values.next() {
            if let Some((_, start, end)) = current.keys.next() {
                put_string::<IN_STRING>(current.bytes(start, end)?, charset, cursor)?;
                cursor.put(b": ");
            }
            let start = match kind {
                ENTRY_NUMERIC | ENTRY_CONTAINER => start.next_multiple_of(4),
                _ => start,
            };
            let bytes = current.bytes(start, end)?;
            match kind {
                ENTRY_CONTAINER => {
                    parents.push(std::mem::replace(&mut current, Container::open(bytes, cursor)?));
                    continue;
                }
                ENTRY_STRING => put_string::<IN_STRING>(bytes, charset, cursor)?,
                ENTRY_NUMERIC => {
                    Numeric::parse(Reader(bytes).varlena()?)?.put(cursor);
                    // Only a number prints far longer than it is stored: 1e131071 takes ten bytes.
                    check_text(cursor.position() - text_start)?;
                }
                ENTRY_FALSE => cursor.put(b"false"),
                ENTRY_TRUE => cursor.put(b"true"),
                ENTRY_NULL => cursor.put(b"null"),
                _ => return Err(DAMAGED),
            }
        } else {
            if let Some(closer) = current.closer {
                cursor.put(&[closer]);
            }
            let Some(parent) = parents.pop() else {
                return Ok(());
            };
            current = parent;
        }
        if !current.values.entries.is_empty() {
            cursor.put(b", ");
        }
    }
}

#[inline(always)]
fn put_string<const IN_STRING: bool>(
    text: &[u8],
    charset: &Charset,
    cursor: &mut OutputCursor<'_>,
) -> Result<(), BadValue> {
    let (quote, length) = if IN_STRING { (br#"\""#, 2) } else { (br#"" "#, 1) };
    cursor.put_prefix(quote, length);
    if !put_if_plain(text, cursor) {
        cursor.lend(|out| transcoded(escape::<IN_STRING>, text, charset, out))?;
    }
    cursor.put_prefix(quote, length);
    Ok(())
}

#[inline(never)]
fn escape<const IN_STRING: bool>(text: &[u8], out: &mut Vec<u8>) -> Result<(), BadValue> {
    let start = out.len();
    json_string_content(text, out);
    if IN_STRING && out.len() - start > text.len() {
        json_string_content(&out.split_off(start), out);
    }
    Ok(())
}
