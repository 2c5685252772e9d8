//! Large values: their chunks, their pointers and their compression.

use std::ops::Range;

use foldhash::HashMap;

use super::BadValue;
use super::tuple::{Attribute, Attributes, Stored, word};
use crate::catalog::Storage;
use crate::wal::Oid;

/// A size shares its word with a compression method, which has the top two bits.
const SIZE_BITS: u32 = 30;
const SIZE_MASK: u32 = (1 << SIZE_BITS) - 1;
const PGLZ: u32 = 0;
const LZ4: u32 = 1;
/// The most that one byte can grow to, under lz4. For pglz it is less.
const MAX_EXPANSION: usize = 255;
const KEPT_BUFFER_BYTES: usize = 4 << 20;

/// Empties a buffer that is used again, and gives back what one huge value made it grow to.
#[inline]
pub fn recycle(buffer: &mut Vec<u8>) {
    buffer.clear();
    if buffer.capacity() > KEPT_BUFFER_BYTES {
        *buffer = Vec::new();
    }
}

/// The out-of-line values that were logged just before a row, with their chunks joined.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Toast {
    bytes: Vec<u8>,
    values: HashMap<Oid, Range<usize>>,
    /// The value and number of the chunk that would go on from the last one.
    next_chunk: Option<(Oid, u32)>,
}

impl Toast {
    /// A value as it was stored, so perhaps compressed.
    pub fn get(&self, id: Oid) -> Option<&[u8]> {
        self.values.get(&id).map(|range| &self.bytes[range.clone()])
    }

    /// Adds a row of a TOAST table. A first chunk replaces an earlier value with the same id.
    pub fn push_chunk(&mut self, toast_tuple: &[u8]) -> Result<(), BadValue> {
        let mut attributes = Attributes::new(toast_tuple)?;
        let mut take =
            |length| match attributes.take(Storage { length, align: 4, by_value: length > 0 })? {
                Attribute::Stored(Stored::Plain(bytes)) => Ok(bytes),
                _ => Err(BadValue::new("a TOAST chunk is damaged")),
            };
        let (id, number, data) = (Oid(word(take(4)?, 0)?), word(take(4)?, 0)?, take(-1)?);
        attributes.finish()?;
        if number != 0 && self.next_chunk != Some((id, number)) {
            return Err(BadValue::from(format!(
                "chunk {number} of TOAST value {id} does not follow chunk {}",
                number - 1
            )));
        }
        let start = self.bytes.len();
        self.bytes.extend_from_slice(data);
        let value = self.values.entry(id).or_default();
        *value = if number == 0 { start } else { value.start }..self.bytes.len();
        self.next_chunk = Some((id, number + 1));
        Ok(())
    }

    /// Adds a whole value.
    pub(super) fn insert(&mut self, id: Oid, value: &[u8]) {
        self.values.insert(id, self.bytes.len()..self.bytes.len() + value.len());
        self.bytes.extend_from_slice(value);
        self.next_chunk = Some((id, 0));
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.next_chunk.is_none()
    }

    #[inline]
    pub fn clear(&mut self) {
        if self.next_chunk.take().is_some() {
            recycle(&mut self.bytes);
            self.values.clear();
            // Clearing a map takes time in proportion to its capacity.
            self.values.shrink_to(64);
        }
    }
}

/// What a tuple holds in place of an out-of-line value.
pub(super) struct Pointer {
    pub id: Oid,
    pub content_bytes: usize,
    stored_bytes: usize,
}

impl Pointer {
    pub fn new(pointer: &[u8; 16]) -> Result<Self, BadValue> {
        Ok(Self {
            // The original size counts a length word.
            content_bytes: word(pointer, 0)?.wrapping_sub(4) as usize,
            stored_bytes: (word(pointer, 1)? & SIZE_MASK) as usize,
            id: Oid(word(pointer, 2)?),
        })
    }

    /// The value that these joined chunks make.
    pub fn stored<'a>(&self, chunks: &'a [u8]) -> Result<Stored<'a>, BadValue> {
        self.expect(chunks.len(), self.stored_bytes)?;
        // The method of pglz is zero, so only the sizes tell whether a value is compressed.
        Ok(match self.stored_bytes < self.content_bytes {
            true => Stored::Compressed(chunks),
            false => Stored::Plain(chunks),
        })
    }

    /// The content of the value pointed to, which must have the size that the pointer gives.
    pub fn content<'a>(
        &self,
        value: Stored<'a>,
        buffer: &'a mut Vec<u8>,
    ) -> Result<&'a [u8], BadValue> {
        let size = match value {
            Stored::Plain(content) => content.len(),
            Stored::Compressed(bytes) => expanded_bytes(bytes)?,
            Stored::OutOfLine(_) => self.content_bytes,
        };
        self.expect(size, self.content_bytes)?;
        value.content(buffer)
    }

    fn expect(&self, found: usize, expected: usize) -> Result<(), BadValue> {
        match found == expected {
            true => Ok(()),
            false => Err(BadValue::from(format!(
                "TOAST value {} has {found} bytes where its pointer says {expected}",
                self.id
            ))),
        }
    }
}

impl<'a> Stored<'a> {
    /// The content of a value that must be inline. It is in `buffer` if it was compressed.
    #[inline(always)]
    pub fn content(self, buffer: &'a mut Vec<u8>) -> Result<&'a [u8], BadValue> {
        match self {
            Self::Plain(content) => Ok(content),
            Self::Compressed(bytes) => decompress(bytes, buffer),
            Self::OutOfLine(_) => Err(BadValue::new("a TOAST pointer stands where none can be")),
        }
    }
}

/// The size that a compressed value says it has.
pub(super) fn expanded_bytes(bytes: &[u8]) -> Result<usize, BadValue> {
    Ok((word(bytes, 0)? & SIZE_MASK) as usize)
}

fn decompress<'a>(bytes: &[u8], buffer: &'a mut Vec<u8>) -> Result<&'a [u8], BadValue> {
    let (header, size, compressed) = (word(bytes, 0)?, expanded_bytes(bytes)?, &bytes[4..]);
    let damaged = || {
        BadValue::from(format!(
            "{} compressed bytes do not expand to the {size} that their header gives",
            compressed.len()
        ))
    };
    if size > compressed.len() * MAX_EXPANSION {
        return Err(damaged());
    }
    buffer.resize(size, 0);
    let written = match header >> SIZE_BITS {
        PGLZ => pglz::decompress_into(compressed, buffer, true),
        LZ4 => lz4_flex::block::decompress_into(compressed, buffer).ok(),
        method => return Err(BadValue::from(format!("unknown compression method {method}"))),
    };
    if written == Some(size) { Ok(buffer) } else { Err(damaged()) }
}
