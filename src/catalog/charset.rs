//! A database's encoding, as a way to UTF-8.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

/// Every encoding that a database can have agrees with ASCII, and uses only bytes from 0x80 up
/// for its other characters.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Charset {
    /// UTF8, or SQL_ASCII, whose text is accepted where it is valid UTF-8.
    Utf8,
    /// The character of each byte from 0x80 up.
    SingleByte(Vec<Option<char>>),
    /// Each character's bytes, padded with zeros and read as big-endian, and its text. Sorted.
    MultiByte(Vec<(u32, String)>),
}

/// Most values are short, where the standard library's check goes byte by byte.
#[inline]
fn is_ascii(text: &[u8]) -> bool {
    const HIGH_BITS: u64 = 0x8080_8080_8080_8080;
    match text.last_chunk::<8>() {
        Some(last) if text.len() <= 64 => {
            let words = text.as_chunks::<8>().0.iter().chain([last]);
            words.fold(0, |bits, word| bits | u64::from_ne_bytes(*word)) & HIGH_BITS == 0
        }
        _ => text.is_ascii(),
    }
}

impl Charset {
    /// The encoding that has these characters besides ASCII: their bytes, and their text.
    pub fn of_characters(characters: Vec<(Vec<u8>, String)>) -> Self {
        if characters.iter().all(|(bytes, _)| bytes.len() == 1) {
            let find = |byte| characters.iter().find(|(bytes, _)| bytes[0] == byte);
            return Self::SingleByte((0x80..=0xff).map(|b| find(b)?.1.chars().next()).collect());
        }
        let mut table: Vec<_> =
            characters.into_iter().map(|(bytes, text)| (leading_word(&bytes), text)).collect();
        table.sort();
        Self::MultiByte(table)
    }

    /// `text` itself, if it is already what [`Self::append_utf8`] would append.
    #[inline(always)]
    pub fn borrow_utf8<'a>(&self, text: &'a [u8]) -> Option<&'a str> {
        if is_ascii(text) {
            // SAFETY: ASCII is UTF-8.
            return Some(unsafe { str::from_utf8_unchecked(text) });
        }
        matches!(self, Self::Utf8).then(|| simdutf8::basic::from_utf8(text).ok())?
    }

    /// Appends `text` as UTF-8. The error is the offset of the first byte that has no equivalent,
    /// and nothing is appended then.
    #[inline]
    pub fn append_utf8(&self, text: &[u8], out: &mut Vec<u8>) -> Result<(), usize> {
        if self.borrow_utf8(text).is_some() {
            out.extend_from_slice(text);
            return Ok(());
        }
        let start = out.len();
        self.convert(text, out).inspect_err(|_| out.truncate(start))
    }

    /// With U+FFFD for what has no equivalent.
    pub fn to_utf8_lossy<'a>(&self, mut text: &'a [u8]) -> Cow<'a, str> {
        if let Some(text) = self.borrow_utf8(text) {
            return text.into();
        }
        let mut out = Vec::new();
        while let Err(offset) = self.convert(text, &mut out) {
            out.extend_from_slice("\u{fffd}".as_bytes());
            text = &text[offset + 1..];
        }
        String::from_utf8_lossy(&out).into_owned().into()
    }

    /// Appends as much as has an equivalent.
    fn convert(&self, text: &[u8], out: &mut Vec<u8>) -> Result<(), usize> {
        out.reserve(text.len());
        let mut rest = text;
        loop {
            let (ascii, other) = rest.split_at(rest.iter().take_while(|b| b.is_ascii()).count());
            out.extend_from_slice(ascii);
            if other.is_empty() {
                return Ok(());
            }
            rest = &other[self.convert_some(other, out).ok_or(text.len() - other.len())?..];
        }
    }

    /// Appends at least the first character, which is not ASCII. Returns the bytes taken.
    #[inline]
    fn convert_some(&self, text: &[u8], out: &mut Vec<u8>) -> Option<usize> {
        let mut buffer = [0; 4];
        let (taken, converted): (_, &str) = match self {
            Self::Utf8 => {
                let valid = text.utf8_chunks().next()?.valid();
                (valid.len(), valid)
            }
            Self::SingleByte(table) => {
                (1, (*table.get(usize::from(text[0] & 0x7f))?)?.encode_utf8(&mut buffer))
            }
            Self::MultiByte(table) => {
                let word = leading_word(text);
                // No character begins another, so only the last one not above `word` can match.
                let (code, converted) = table[..table.partition_point(|c| c.0 <= word)].last()?;
                let length = 4 - code.trailing_zeros() as usize / 8;
                text.starts_with(&code.to_be_bytes()[..length]).then_some((length, &**converted))?
            }
        };
        out.extend_from_slice(converted.as_bytes());
        (taken > 0).then_some(taken)
    }
}

fn leading_word(bytes: &[u8]) -> u32 {
    u32::from_be_bytes(std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0)))
}
