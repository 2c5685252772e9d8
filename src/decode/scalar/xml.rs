//! `xml`: the stored text, with its declaration respelled or dropped as `xml_out` does.

use super::datum::BadValue;

const OPENER: &[u8] = b"<?xml";

/// What `xml_out` keeps of a declaration. It never keeps the encoding.
struct Declaration<'a> {
    version: &'a [u8],
    standalone: Option<&'a [u8]>,
    content: &'a [u8],
}

pub(super) fn print(datum: &[u8], out: &mut Vec<u8>) -> Result<(), BadValue> {
    let content = match Declaration::parse(datum) {
        Some(Declaration { version: b"1.0", standalone: None, content }) => content,
        Some(declaration) => {
            declaration.print(out);
            return Ok(());
        }
        None => datum,
    };
    // The newline after a dropped declaration goes with it, even if there was none to drop.
    out.extend_from_slice(content.strip_prefix(b"\n").unwrap_or(content));
    Ok(())
}

impl<'a> Declaration<'a> {
    fn parse(text: &'a [u8]) -> Option<Self> {
        let mut rest = text.strip_prefix(OPENER)?;
        let version = take_attribute(&mut rest, b"version")?;
        take_attribute(&mut rest, b"encoding");
        let standalone = take_attribute(&mut rest, b"standalone");
        let content = rest.trim_ascii_start().strip_prefix(b"?>")?;
        Some(Self { version, standalone, content })
    }

    fn print(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(OPENER);
        out.extend_from_slice(b" version=\"");
        out.extend_from_slice(self.version);
        if let Some(standalone) = self.standalone {
            out.extend_from_slice(b"\" standalone=\"");
            out.extend_from_slice(standalone);
        }
        out.extend_from_slice(b"\"?>");
        out.extend_from_slice(self.content);
    }
}

/// Takes ` name = "value"` off the front of `rest`, if it is there.
fn take_attribute<'a>(rest: &mut &'a [u8], name: &[u8]) -> Option<&'a [u8]> {
    rest.first().filter(|byte| byte.is_ascii_whitespace())?;
    let after_name = rest.trim_ascii_start().strip_prefix(name)?;
    let after_equals = after_name.trim_ascii_start().strip_prefix(b"=")?;
    let [quote @ (b'"' | b'\''), quoted @ ..] = after_equals.trim_ascii_start() else {
        return None;
    };
    let length = memchr::memchr(*quote, quoted)?;
    *rest = &quoted[length + 1..];
    Some(&quoted[..length])
}
