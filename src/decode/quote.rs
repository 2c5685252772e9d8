//! Quotes an element of an array, range or composite, in place, as PostgreSQL does.

use memchr::{memchr2_iter, memrchr2};

use super::BadValue;
use super::limits::check_text;

const LANES: usize = 16;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Within {
    Array { delimiter: u8 },
    Range,
    Composite,
}

impl Within {
    /// What needs quotes, besides white space, `"` and `\`.
    pub(super) fn punctuation(self) -> [u8; 5] {
        match self {
            Self::Array { delimiter } => [b'{', b'}', delimiter, delimiter, delimiter],
            Self::Range => *b"(),[]",
            Self::Composite => *b"(),,,",
        }
    }

    fn needs_quotes(self, text: &[u8]) -> bool {
        let punctuation = self.punctuation();
        let (blocks, tail) = text.as_chunks();
        let mut last = [b'a'; LANES];
        last[..tail.len()].copy_from_slice(tail);
        text.is_empty()
            || matches!(self, Self::Array { .. }) && text.eq_ignore_ascii_case(b"NULL")
            || blocks.iter().any(|block| has_special(block, LANES, punctuation))
            || has_special(&last, tail.len(), punctuation)
    }
}

/// Looks at the first `used` bytes. It has no branches, so it compiles to vector comparisons.
#[inline(always)]
fn has_special(block: &[u8; LANES], used: usize, [a, b, c, d, e]: [u8; 5]) -> bool {
    let mut found = 0;
    for (lane, &byte) in block.iter().enumerate() {
        let is_space = (byte == b' ') | (byte.wrapping_sub(b'\t') <= b'\r' - b'\t');
        let is_mark = (byte == a) | (byte == b) | (byte == c) | (byte == d) | (byte == e);
        let is_escaped = (byte == b'"') | (byte == b'\\');
        found |= u8::from((is_space | is_mark | is_escaped) & ((lane as u8) < used as u8));
    }
    found != 0
}

/// Quotes `out[start..]`, if it needs that.
pub(crate) fn quote(out: &mut Vec<u8>, start: usize, within: Within) -> Result<(), BadValue> {
    if !within.needs_quotes(&out[start..]) {
        return Ok(());
    }
    let mut end = out.len();
    let mut shift = memchr2_iter(b'"', b'\\', &out[start..]).count() + 1;
    check_text(end - start + shift)?;
    out.resize(end + shift + 1, b'"');
    // From the back, so that each byte moves once.
    while let Some(at) = memrchr2(b'"', b'\\', &out[start..end]).map(|at| start + at) {
        let escape = if matches!(within, Within::Array { .. }) { b'\\' } else { out[at] };
        out.copy_within(at..end, at + shift);
        shift -= 1;
        out[at + shift] = escape;
        end = at;
    }
    out.copy_within(start..end, start + 1);
    out[start] = b'"';
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plainly_quoted(text: &[u8], within: Within) -> Vec<u8> {
        let (marks, is_array): (&[u8], _) = match within {
            Within::Array { delimiter } => (&[b'{', b'}', delimiter], true),
            Within::Range => (b"()[],", false),
            Within::Composite => (b"(),", false),
        };
        let is_special = |byte| marks.contains(byte) || b" \t\n\x0B\x0C\r\"\\".contains(byte);
        if !text.is_empty() && !text.iter().any(is_special) {
            return text.to_vec();
        }
        let escaped = text.iter().flat_map(|&byte| match byte {
            b'"' | b'\\' => vec![if is_array { b'\\' } else { byte }, byte],
            _ => vec![byte],
        });
        [b'"'].into_iter().chain(escaped).chain([b'"']).collect()
    }

    #[test]
    fn quoting_equals_its_plain_twin_for_every_byte_at_every_place() {
        let arrays = [b';', b'a'].map(|delimiter| Within::Array { delimiter });
        for within in [Within::Range, Within::Composite].into_iter().chain(arrays) {
            for (length, byte) in (0..36).flat_map(|length| (0..=255).map(move |b| (length, b))) {
                for place in 0..=length {
                    let mut text = vec![b'x'; length];
                    text.iter_mut().skip(place).step_by(19).for_each(|slot| *slot = byte);
                    let mut out = [b"\"", &text[..]].concat();
                    quote(&mut out, 1, within).unwrap();
                    assert_eq!(out[1..], plainly_quoted(&text, within), "{within:?}");
                }
            }
        }
    }
}
