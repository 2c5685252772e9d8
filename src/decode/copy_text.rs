//! Splits a line that `COPY TO` wrote in text format.

use memchr::{memchr, memchr2};

use super::{BadValue, Value};

pub(super) struct Fields<'a> {
    /// `None` after the last field.
    rest: Option<&'a [u8]>,
}

impl<'a> Fields<'a> {
    pub fn new(line: &'a [u8], columns: usize) -> Self {
        // An empty line is one empty field, unless the table has no columns.
        Self { rest: Some(line).filter(|line| columns > 0 || !line.is_empty()) }
    }

    /// The next field. It is in `buffer` if it had escapes.
    #[inline]
    pub fn take<'b>(&mut self, buffer: &'b mut Vec<u8>) -> Result<Value<'b>, BadValue>
    where
        'a: 'b,
    {
        let rest = self.rest.ok_or_else(|| BadValue::new("the COPY line has too few columns"))?;
        let stop = memchr2(b'\t', b'\\', rest).unwrap_or(rest.len());
        let is_escaped = rest.get(stop) == Some(&b'\\');
        let end = if is_escaped { memchr(b'\t', rest).unwrap_or(rest.len()) } else { stop };
        self.rest = rest.get(end + 1..);
        let text = match &rest[..end] {
            br"\N" => return Ok(Value::Null),
            field if is_escaped => unescape(field, buffer)?,
            field => field,
        };
        match text.is_ascii() || std::str::from_utf8(text).is_ok() {
            true => Ok(Value::Text(text)),
            false => Err(BadValue::new("the text is not valid UTF-8")),
        }
    }

    pub fn finish(&self) -> Result<(), BadValue> {
        self.rest.map_or(Ok(()), |_| Err(BadValue::new("the COPY line has too many columns")))
    }
}

fn unescape<'a>(mut field: &[u8], buffer: &'a mut Vec<u8>) -> Result<&'a [u8], BadValue> {
    buffer.clear();
    while let Some(at) = memchr(b'\\', field) {
        buffer.extend_from_slice(&field[..at]);
        buffer.push(match field.get(at + 1) {
            Some(b'b') => 0x08,
            Some(b't') => b'\t',
            Some(b'n') => b'\n',
            Some(b'v') => 0x0B,
            Some(b'f') => 0x0C,
            Some(b'r') => b'\r',
            Some(b'\\') => b'\\',
            _ => return Err(BadValue::new("the text has an escape that COPY does not write")),
        });
        field = &field[at + 2..];
    }
    buffer.extend_from_slice(field);
    Ok(buffer)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn escaped(field: &Option<String>) -> String {
        let escapes = ['\\', '\x08', '\t', '\n', '\x0B', '\x0C', '\r'].into_iter();
        field.clone().map_or(r"\N".into(), |text| {
            let pairs = escapes.zip(r"\btnvfr".chars());
            pairs.fold(text, |text, (from, to)| text.replace(from, &format!("\\{to}")))
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn fields_come_back_as_a_plain_writer_escaped_them(
            row in prop::collection::vec(prop::option::of(r"[\x07-\x0E\\Nné ]{0,70}"), 0..5)
        ) {
            let line = row.iter().map(escaped).collect::<Vec<_>>().join("\t");
            let (mut fields, mut buffer) = (Fields::new(line.as_bytes(), row.len()), Vec::new());
            for field in &row {
                prop_assert!(fields.finish().is_err());
                let expected = field.as_ref().map_or(Value::Null, |f| Value::Text(f.as_bytes()));
                prop_assert_eq!(fields.take(&mut buffer).unwrap(), expected);
            }
            prop_assert!(fields.finish().is_ok() && fields.take(&mut buffer).is_err());
        }
    }
}
