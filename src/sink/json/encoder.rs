//! Turns changes into lines of JSON in a block. Knows nothing of where the block goes.

use serde_json::json;

use super::block::Block;
use super::layout::{Layout, StampText};
use super::value;
use crate::decode::{BadValue, NewRow, OldRow, Op, Row, RowReader, Stamp, Value};
use crate::error::Result;

/// After an error the block is as it was before the line.
#[derive(Default)]
pub(super) struct Encoder {
    reader: RowReader,
    stamp: StampText,
    scratch: Vec<u8>,
    /// The row's `unchanged` names, each after a comma.
    unchanged: Vec<u8>,
}

impl Encoder {
    #[inline]
    pub fn row(&mut self, layout: &Layout, row: &Row<'_>, block: &mut Block) -> Result<()> {
        let op = match row.op {
            Op::Insert => "insert",
            Op::Load => "load",
            Op::Update => "update",
            Op::Delete => "delete",
        };
        self.line(op, layout, row.stamp, block, |this, block| this.row_fields(layout, row, block))
    }

    /// A line that has nothing but its `op`.
    pub fn event(
        &mut self,
        op: &str,
        layout: &Layout,
        stamp: Option<Stamp>,
        block: &mut Block,
    ) -> Result<()> {
        self.line(op, layout, stamp, block, |_, _| Ok(()))
    }

    pub fn schema(
        &mut self,
        layout: &Layout,
        stamp: Option<Stamp>,
        block: &mut Block,
    ) -> Result<()> {
        self.line("schema", layout, stamp, block, |this, block| {
            this.schema_fields(layout, stamp, block)
        })
    }

    #[inline]
    fn line(
        &mut self,
        op: &str,
        layout: &Layout,
        stamp: Option<Stamp>,
        block: &mut Block,
        fields: impl FnOnce(&mut Self, &mut Block) -> Result<()>,
    ) -> Result<()> {
        let start = block.bytes.len();
        block.bytes.extend_from_slice(br#"{"op":""#);
        block.bytes.extend_from_slice(op.as_bytes());
        layout.names.write(&mut block.bytes);
        if let Some(stamp) = stamp {
            self.stamp.write(stamp, &mut block.bytes);
        }
        fields(self, block).inspect_err(|_| block.truncate(start))?;
        block.bytes.extend_from_slice(b"}\n");
        Ok(())
    }

    fn row_fields(&mut self, layout: &Layout, row: &Row<'_>, block: &mut Block) -> Result<()> {
        let Self { reader, scratch, unchanged, .. } = self;
        unchanged.clear();
        let mut members = Members { layout, stamp: row.stamp, scratch, unchanged };
        if !matches!(row.new, NewRow::None) {
            let start = open(br#","new":"#, &mut block.bytes);
            reader.read_new(
                &layout.table,
                row,
                #[inline(always)]
                |index, value| members.write(index, value, block),
            )?;
            close(start, *b"{}", &mut block.bytes);
        }
        if !matches!(row.old, OldRow::None) {
            let start = open(br#","old":"#, &mut block.bytes);
            reader
                .read_old(&layout.table, row, |index, value| members.write(index, value, block))?;
            close(start, *b"{}", &mut block.bytes);
        }
        if !unchanged.is_empty() {
            let start = open(br#","unchanged":"#, &mut block.bytes);
            block.bytes.extend_from_slice(unchanged);
            close(start, *b"[]", &mut block.bytes);
        }
        Ok(())
    }

    fn schema_fields(
        &mut self,
        layout: &Layout,
        stamp: Option<Stamp>,
        block: &mut Block,
    ) -> Result<()> {
        let table = &layout.table;
        if let Some(root) = &table.root {
            let (schema, name, oid) = (json!(root.schema), json!(root.name), root.id.oid);
            let root = format!(r#","root":{{"schema":{schema},"table":{name},"oid":{oid}}}"#);
            block.bytes.extend(root.bytes());
        }
        let start = open(br#","columns":"#, &mut block.bytes);
        for (index, column) in table.columns.iter().enumerate() {
            let (attnum, nullable) = (column.attnum, column.nullable);
            let (name, type_) = (json!(column.name), json!(column.type_name));
            let head = format!(
                r#",{{"attnum":{attnum},"name":{name},"type":{type_},"nullable":{nullable},"missing":"#
            );
            block.bytes.extend(head.bytes());
            (column.missing_value())
                .and_then(|value| {
                    write_value(layout, index, value, stamp, &mut self.scratch, block)
                })
                .map_err(|cause| table.unreadable(Some(index), stamp, cause))?;
            block.bytes.push(b'}');
        }
        close(start, *b"[]", &mut block.bytes);
        let start = open(br#","key":"#, &mut block.bytes);
        block.bytes.extend(table.key.iter().flat_map(|&index| layout.columns[index].list_item()));
        close(start, *b"[]", &mut block.bytes);
        Ok(())
    }
}

/// Writes the members of a row's `new` and `old`.
struct Members<'a> {
    layout: &'a Layout,
    stamp: Option<Stamp>,
    scratch: &'a mut Vec<u8>,
    unchanged: &'a mut Vec<u8>,
}

impl Members<'_> {
    #[inline(always)]
    fn write(&mut self, index: usize, value: Value<'_>, block: &mut Block) -> Result<(), BadValue> {
        let column = &self.layout.columns[index];
        if matches!(value, Value::Unchanged(_)) {
            self.unchanged.extend_from_slice(column.list_item());
            return Ok(());
        }
        column.key.write(&mut block.bytes);
        write_value(self.layout, index, value, self.stamp, self.scratch, block)
    }
}

#[inline(always)]
fn write_value(
    layout: &Layout,
    index: usize,
    value: Value<'_>,
    stamp: Option<Stamp>,
    scratch: &mut Vec<u8>,
    block: &mut Block,
) -> Result<(), BadValue> {
    let (table, column) = (&layout.table, &layout.columns[index]);
    match value {
        Value::Datum(datum) if column.has_foreign => block.leave_gap(table, index, stamp, datum),
        Value::Datum(datum) => {
            let codec = &table.columns[index].codec;
            value::datum(codec, column.class, datum, &table.charset, scratch, &mut block.bytes)
        }
        Value::Text(text) => value::text(column.class, text, &mut block.bytes),
        Value::Null | Value::Unchanged(_) => {
            block.bytes.extend_from_slice(b"null");
            Ok(())
        }
    }
}

/// Starts an object or a list, whose members each begin with a comma.
#[inline(always)]
fn open(key: &[u8], out: &mut Vec<u8>) -> usize {
    out.extend_from_slice(key);
    out.len()
}

/// The first member's comma becomes the opening bracket.
#[inline(always)]
fn close(start: usize, [opening, closing]: [u8; 2], out: &mut Vec<u8>) {
    match out.get_mut(start) {
        Some(comma) => *comma = opening,
        None => out.push(opening),
    }
    out.push(closing);
}
