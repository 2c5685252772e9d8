//! The few messages that a server sends to a walreceiver.

use std::fmt::Display;

use super::frame::append;

const TEXT_TYPE: u32 = 25;

/// Lets the client in with no password.
pub fn welcome(out: &mut Vec<u8>, server_version: &str) {
    append(out, b'R', &[&[0; 4]]);
    append(out, b'S', &[b"server_version\0", server_version.as_bytes(), b"\0"]);
    append(out, b'Z', &[b"I"]);
}

/// A result set of one row of text, in columns with no names.
pub fn row(out: &mut Vec<u8>, values: &[&dyn Display]) {
    let count = (values.len() as u16).to_be_bytes();
    let column = [&[0; 7][..], &TEXT_TYPE.to_be_bytes(), &[0xFF; 6], &[0; 2]].concat();
    append(out, b'T', &[&count, &column.repeat(values.len())]);
    let mut fields = Vec::new();
    for text in values.iter().map(ToString::to_string) {
        fields.extend((text.len() as u32).to_be_bytes());
        fields.extend(text.bytes());
    }
    append(out, b'D', &[&count, &fields]);
}

pub fn complete(out: &mut Vec<u8>, tag: &str) {
    append(out, b'C', &[tag.as_bytes(), b"\0"]);
}

/// Ends the last result of a command.
pub fn finish(out: &mut Vec<u8>, tag: &str) {
    complete(out, tag);
    append(out, b'Z', &[b"I"]);
}

pub fn start_copy_both(out: &mut Vec<u8>) {
    append(out, b'W', &[&[0; 3]]);
}
