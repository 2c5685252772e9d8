//! Fills in the large values that updates left alone, from each row's previous version: earlier
//! in the block, or else in the table. One query serves a whole block.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::block::{Block, Filling};
use super::client::Client;
use super::exact::take_texts;
use super::field::Field;
use super::kind::Kind;
use super::layout::Layout;
use super::names::{EXACT_COLUMN, EXACT_KEY_COLUMN, TID_COLUMN};
use super::sql;
use crate::error::Result;

/// A NULL in a key matches itself. The index on `_lsn`, or a larger buffer, would only add reading.
const LOOKUP_SETTINGS: &str =
    "transform_null_in = 1, use_skip_indexes = 0, max_read_buffer_size_local_fs = 8192";

/// Where a hole's value is.
#[derive(Clone, Copy)]
enum Origin {
    /// In this row of the block.
    Row(usize),
    /// In the table, under the key of this row of the block.
    Table(usize),
}

/// All earlier blocks must be in `table`. False: a previous version is not there.
pub fn carry_forward(
    block: &mut Block,
    layout: &Layout,
    client: &Client,
    table: &str,
) -> Result<bool> {
    let keys = keys(block, layout);
    let (mut latest, mut origins) = (HashMap::<&[u8], usize>::default(), HashMap::default());
    let (mut holes, mut moved) = (block.unchanged.iter().peekable(), block.moved.iter().peekable());
    for (row, key) in keys.iter().enumerate().filter(|&(row, _)| !block.is_deleted(row)) {
        let former = moved.next_if_eq(&&row).map_or(row, |_| row - 1);
        while let Some(&(_, field)) = holes.next_if(|hole| hole.0 == row) {
            let origin = match latest.get(keys[former].as_slice()) {
                Some(&earlier) => {
                    origins.get(&(earlier, field)).copied().unwrap_or(Origin::Row(earlier))
                }
                None => Origin::Table(former),
            };
            origins.insert((row, field), origin);
        }
        latest.insert(key, row);
    }

    let (mut asked, mut fields) = (BTreeSet::new(), BTreeSet::new());
    for (&(_, field), origin) in &origins {
        if let Origin::Table(row) = *origin {
            asked.insert(keys[row].as_slice());
            fields.insert(field);
        }
    }
    let answer =
        if asked.is_empty() { Vec::new() } else { ask(layout, client, table, &asked, &fields)? };
    let stored =
        parse(layout, &answer, &fields).ok_or_else(|| client.unexpected("a row is cut short"))?;
    let holed: BTreeSet<_> = block.unchanged.iter().map(|&(_, field)| field).collect();
    let cells: HashMap<_, Vec<_>> =
        holed.into_iter().map(|it| (it, block.cells(layout, it).collect())).collect();
    let texts: HashMap<_, _> =
        block.exact.iter().filter_map(|it| Some((it.place, it.text?))).collect();
    let fillings = origins.into_iter().map(|(hole @ (_, field), origin)| {
        let filling = match origin {
            Origin::Row(row) => match texts.get(&(row, field)) {
                Some(text) => Filling::Text(text.to_vec()),
                None => Filling::Cell(cells[&field][row].to_vec()),
            },
            Origin::Table(row) => stored.get(&(keys[row].as_slice(), field))?.clone(),
        };
        Some((hole, filling))
    });
    let Some(fillings) = fillings.collect::<Option<Vec<_>>>() else { return Ok(false) };
    block.fill(layout, fillings);
    Ok(true)
}

/// Each row's key in the RowBinary format.
fn keys(block: &Block, layout: &Layout) -> Vec<Vec<u8>> {
    let mut keys = vec![Vec::new(); block.rows];
    for &field in &layout.key {
        for (row, (key, cell)) in keys.iter_mut().zip(block.cells(layout, field)).enumerate() {
            let null_flag = block.columns[field].nulls.get(row);
            key.extend(null_flag);
            key.extend_from_slice(if null_flag == Some(&1) { &[] } else { cell });
        }
    }
    if layout.is_by_tid() {
        keys.iter_mut().zip(&block.tids).for_each(|(key, tid)| key.extend(tid));
    }
    if layout.has_exact_key() {
        block
            .exact
            .key_cells(&layout.key, block.rows, |row, cell| keys[row].extend_from_slice(cell));
    }
    keys
}

fn ask(
    layout: &Layout,
    client: &Client,
    table: &str,
    keys: &BTreeSet<&[u8]>,
    fields: &BTreeSet<usize>,
) -> Result<Vec<u8>> {
    let exact_key = layout.has_exact_key().then_some(EXACT_KEY_COLUMN);
    let key = sql::list([layout.key_names()].into_iter().chain(exact_key.map(|it| it.0.into())));
    let values = fields.iter().map(|&it| layout.fields[it].kind.selection(&layout.fields[it].name));
    let exact = has_texts(layout, fields).then(|| EXACT_COLUMN.0.into());
    let values = sql::list(exact.into_iter().chain(values));
    let structure = layout.key.iter().map(|&it| format!("k{it} {}", layout.fields[it].sent_type()));
    let own = layout.is_by_tid().then_some(TID_COLUMN).into_iter().chain(exact_key);
    let structure = sql::list(structure.chain(own.map(|(name, kind)| format!("k{name} {kind}"))));
    let (own_rows, structure) = (layout.own_rows(), sql::text(&structure));
    let keys: String = keys.iter().map(hex::encode).collect();
    // FINAL would read a granule of values from every part. This reads only keys and versions from
    // them, and then the values from the one granule that has the newest version. A merge in between
    // keeps that version, whereas it would change the row's `_part` and `_part_offset`.
    let newest = format!(
        "SELECT {key}, max(_lsn) FROM {table} WHERE {own_rows} AND ({key}) IN \
         (SELECT * FROM format(RowBinary, {structure}, unhex('{keys}'))) GROUP BY {key}"
    );
    let query = format!(
        "SELECT {key}, {values} FROM {table} PREWHERE {own_rows} AND ({key}, _lsn) IN ({newest}) \
         WHERE _is_deleted = 0 SETTINGS {LOOKUP_SETTINGS} FORMAT RowBinary"
    );
    client.read(table, &query)
}

/// Whether `_exact` may have a value of one of these fields.
fn has_texts(layout: &Layout, fields: &BTreeSet<usize>) -> bool {
    fields.iter().any(|&field| layout.fields[field].can_be_inexact())
}

type Stored<'a> = HashMap<(&'a [u8], usize), Filling>;

fn parse<'a>(
    layout: &Layout,
    mut answer: &'a [u8],
    fields: &BTreeSet<usize>,
) -> Option<Stored<'a>> {
    let take = |field: &Field, bytes: &mut &'a [u8]| match field.nullable {
        true => field.kind.take_nullable(bytes),
        false => field.kind.take_cell(bytes).map(Some),
    };
    let mut stored = Stored::default();
    while !answer.is_empty() {
        let row = answer;
        layout
            .key
            .iter()
            .try_for_each(|&field| take(&layout.fields[field], &mut answer).map(|_| ()))?;
        if layout.is_by_tid() {
            answer.split_off(..size_of::<u128>())?;
        }
        if layout.has_exact_key() {
            Kind::String.take_cell(&mut answer)?;
        }
        let key = &row[..row.len() - answer.len()];
        let texts = if has_texts(layout, fields) { take_texts(&mut answer)? } else { Vec::new() };
        for &index in fields {
            let field = &layout.fields[index];
            let cell = take(field, &mut answer)?;
            let filling = match texts.iter().find(|it| it.0 == field.name.as_bytes()) {
                Some((_, text)) => text.map(|text| Filling::Text(text.into())),
                None => cell.map(|cell| Filling::Cell(cell.into())),
            };
            stored.extend(filling.map(|filling| ((key, index), filling)));
        }
    }
    Some(stored)
}
