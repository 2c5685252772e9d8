//! Writes one value as JSON.

use crate::catalog::Charset;
use crate::decode::escape::json_string_content;
use crate::decode::scalar::TextClass;
use crate::decode::{BadValue, Codec, recycle};

#[inline(always)]
pub(super) fn string(text: &[u8], out: &mut Vec<u8>) {
    out.push(b'"');
    json_string_content(text, out);
    out.push(b'"');
}

pub(super) fn class(codec: &Codec) -> TextClass {
    match codec {
        Codec::Scalar(scalar) => scalar.text_class(),
        _ => TextClass::Any,
    }
}

/// Writes a stored value. `scratch` holds text that may need escapes.
#[inline(always)]
pub(super) fn datum(
    codec: &Codec,
    class: TextClass,
    datum: &[u8],
    charset: &Charset,
    scratch: &mut Vec<u8>,
    out: &mut Vec<u8>,
) -> Result<(), BadValue> {
    match (codec, class) {
        (Codec::Scalar(scalar), TextClass::Integer) => scalar.print(datum, charset, out)?,
        (_, TextClass::Bool) if datum == [1] => out.extend_from_slice(b"true"),
        (_, TextClass::Bool) if datum == [0] => out.extend_from_slice(b"false"),
        (Codec::Scalar(scalar), TextClass::Plain) => {
            out.push(b'"');
            scalar.print(datum, charset, out)?;
            out.push(b'"');
        }
        (Codec::Scalar(scalar), TextClass::Float) => {
            let start = out.len();
            scalar.print(datum, charset, out)?;
            if !out.last().is_some_and(u8::is_ascii_digit) {
                out.insert(start, b'"');
                out.push(b'"');
            }
        }
        (_, TextClass::Verbatim) if charset.borrow_utf8(datum).is_some() => string(datum, out),
        _ => {
            let written =
                codec.print(datum, charset, scratch).and_then(|()| text(class, scratch, out));
            recycle(scratch);
            written?;
        }
    }
    Ok(())
}

/// Writes a value that has been printed already.
#[inline]
pub(super) fn text(class: TextClass, text: &[u8], out: &mut Vec<u8>) -> Result<(), BadValue> {
    match (class, text) {
        (TextClass::Bool, b"t") => out.extend_from_slice(b"true"),
        (TextClass::Bool, b"f") => out.extend_from_slice(b"false"),
        (TextClass::Integer | TextClass::Float, _) if is_number(text) => {
            out.extend_from_slice(text)
        }
        (TextClass::Float, b"NaN" | b"Infinity" | b"-Infinity")
        | (TextClass::Plain | TextClass::Verbatim | TextClass::Any, _) => string(text, out),
        (TextClass::Bool | TextClass::Integer | TextClass::Float, _) => {
            return Err(BadValue::new("its text is not what PostgreSQL prints for the type"));
        }
    }
    Ok(())
}

/// Whether this is a number in JSON.
fn is_number(text: &[u8]) -> bool {
    fn after_digits(text: &[u8]) -> Option<&[u8]> {
        let count = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
        (count > 0).then(|| &text[count..])
    }
    let unsigned = text.strip_prefix(b"-").unwrap_or(text);
    let rest = unsigned.strip_prefix(b"0").or_else(|| after_digits(unsigned));
    let rest = rest.and_then(|rest| rest.strip_prefix(b".").map_or(Some(rest), after_digits));
    match rest {
        Some([b'e', b'+' | b'-', exponent @ ..]) => after_digits(exponent) == Some(&[]),
        rest => rest == Some(&[]),
    }
}
