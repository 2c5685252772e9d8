//! The parts of a line that are the same for a whole table or a whole transaction.

use std::sync::Arc;

use serde_json::json;

use super::value;
use crate::decode::scalar::{TextClass, print_timestamptz};
use crate::decode::{Stamp, Table};
use crate::wal::{Lsn, Xid};

/// Text that is written often. Most is short enough for a copy of fixed size, which needs no call.
pub(super) struct Snippet<const N: usize> {
    padded: [u8; N],
    text: Vec<u8>,
}

impl<const N: usize> From<String> for Snippet<N> {
    fn from(text: String) -> Self {
        let mut padded = [0; N];
        padded.iter_mut().zip(text.bytes()).for_each(|(place, byte)| *place = byte);
        Self { padded, text: text.into() }
    }
}

impl<const N: usize> Snippet<N> {
    #[inline(always)]
    pub fn write(&self, out: &mut Vec<u8>) {
        if self.text.len() <= N {
            out.extend_from_slice(&self.padded);
            out.truncate(out.len() - N + self.text.len());
        } else {
            out.extend_from_slice(&self.text);
        }
    }
}

pub(super) struct Layout {
    pub table: Arc<Table>,
    /// From the quote that closes `op` to the end of `oid`.
    pub names: Snippet<96>,
    pub columns: Vec<ColumnLayout>,
    pub has_foreign: bool,
}

pub(super) struct ColumnLayout {
    /// `,"name":`
    pub key: Snippet<32>,
    pub class: TextClass,
    pub has_foreign: bool,
}

impl Layout {
    pub fn new(table: &Arc<Table>) -> Self {
        let [db, schema, name] = [&table.database, &table.schema, &table.name].map(|s| json!(s));
        let oid = table.id.oid;
        let columns = table.columns.iter().map(|column| ColumnLayout {
            key: format!(",{}:", json!(column.name)).into(),
            class: value::class(&column.codec),
            has_foreign: column.codec.has_foreign(),
        });
        Self {
            table: table.clone(),
            names: format!(r#"","db":{db},"schema":{schema},"table":{name},"oid":{oid}"#).into(),
            columns: columns.collect(),
            has_foreign: table.columns.iter().any(|column| column.codec.has_foreign()),
        }
    }
}

impl ColumnLayout {
    /// `,"name"`
    pub fn list_item(&self) -> &[u8] {
        &self.key.text[..self.key.text.len() - 1]
    }
}

/// The text on either side of a line's own LSN.
#[derive(Default)]
pub(super) struct StampText {
    of: Option<(Xid, Lsn, i64)>,
    before: Vec<u8>,
    after: Vec<u8>,
}

impl StampText {
    #[inline]
    pub fn write(&mut self, stamp: Stamp, out: &mut Vec<u8>) {
        let transaction = Some((stamp.xid, stamp.commit_lsn, stamp.commit_time));
        if self.of != transaction {
            self.print(stamp);
            self.of = transaction;
        }
        out.extend_from_slice(&self.before);
        write_lsn(stamp.lsn, out);
        out.extend_from_slice(&self.after);
    }

    fn print(&mut self, stamp: Stamp) {
        let Self { before, after, .. } = self;
        before.clear();
        before.extend_from_slice(br#","xid":"#);
        before.extend_from_slice(itoa::Buffer::new().format(stamp.xid.0).as_bytes());
        before.extend_from_slice(br#","lsn":""#);
        after.clear();
        after.extend_from_slice(br#"","commit_lsn":""#);
        write_lsn(stamp.commit_lsn, after);
        after.extend_from_slice(br#"","commit_time":""#);
        print_timestamptz(stamp.commit_time, after);
        after.push(b'"');
    }
}

/// What `Lsn`'s `Display` writes, without the cost of `fmt`.
#[inline]
fn write_lsn(lsn: Lsn, out: &mut Vec<u8>) {
    let mut text = [b'/'; 17];
    let mut at = text.len();
    for (mut half, gap) in [(lsn.0 as u32, 1), ((lsn.0 >> 32) as u32, 0)] {
        loop {
            at -= 1;
            text[at] = b"0123456789ABCDEF"[half as usize & 15];
            half >>= 4;
            if half == 0 {
                break;
            }
        }
        at -= gap;
    }
    out.extend_from_slice(&text[at..]);
}
