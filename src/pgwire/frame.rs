//! The framing both directions share: a tag byte, a length that counts itself, and a body.

use std::io::{self, Read};

/// The tag and the length.
pub const HEADER_BYTES: usize = 5;
const LENGTH_BYTES: usize = 4;

/// Reads one message into `body`, replacing its content, and returns the tag.
///
/// A body over `limit_bytes` is `InvalidData`. A closed stream is `UnexpectedEof`.
pub fn read(from: &mut impl Read, limit_bytes: usize, body: &mut Vec<u8>) -> io::Result<u8> {
    let mut tag = [0];
    from.read_exact(&mut tag)?;
    read_untagged(from, limit_bytes, body)?;
    Ok(tag[0])
}

/// Like [`read`], for a client's first message, which has no tag.
pub fn read_untagged(
    from: &mut impl Read,
    limit_bytes: usize,
    body: &mut Vec<u8>,
) -> io::Result<()> {
    let mut length = [0; LENGTH_BYTES];
    from.read_exact(&mut length)?;
    let expected = body_bytes(length, limit_bytes)?;
    body.clear();
    if from.take(expected as u64).read_to_end(body)? < expected {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(())
}

/// What precedes a body of this size, which must be under 2 GiB.
pub fn header(tag: u8, body_bytes: usize) -> [u8; HEADER_BYTES] {
    let length = i32::try_from(LENGTH_BYTES + body_bytes).expect("a message is under 2 GiB");
    let [a, b, c, d] = length.to_be_bytes();
    [tag, a, b, c, d]
}

/// Appends one message whose body is `parts`, end to end.
pub fn append(out: &mut Vec<u8>, tag: u8, parts: &[&[u8]]) {
    out.extend(header(tag, parts.iter().map(|part| part.len()).sum()));
    for part in parts {
        out.extend_from_slice(part);
    }
}

/// The size of the body that a length word announces.
pub(super) fn body_bytes(length: [u8; LENGTH_BYTES], limit_bytes: usize) -> io::Result<usize> {
    let length = u32::from_be_bytes(length) as usize;
    length.checked_sub(LENGTH_BYTES).filter(|&body| body <= limit_bytes).ok_or_else(|| {
        io::Error::new(
            io::ErrorKind::InvalidData,
            format!(
                "the peer announced a message of {length} bytes, outside {LENGTH_BYTES} to {}; \
                 check that it speaks PostgreSQL's protocol",
                limit_bytes.saturating_add(LENGTH_BYTES)
            ),
        )
    })
}
