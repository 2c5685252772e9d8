//! Reads a table's rows back as PostgreSQL prints them, going by the notes in its comments.

use std::io::Read;

use super::cell::{self, EPOCH_DAYS, EPOCH_MICROS};
use super::client::Client;
use super::inventory::{Inventory, Note};
use super::kind::{Kind, take_length, unwrap};
use super::layout::owner_of;
use super::settings::Url;
use super::sql;
use super::state::State;
use crate::catalog::Charset;
use crate::decode::scalar::Scalar;
use crate::decode::{Codec, Table, Within, quote};
use crate::error::{Error, Result};
use crate::runtime::Stop;
use crate::wal::{Lsn, SystemId, Xid};

const READ_BYTES: usize = 256 << 10;

type Values = Vec<Option<String>>;
/// The transaction that wrote a row, and its commit. `None` for a row of a load.
pub type Writer = Option<(Xid, Lsn)>;

pub struct ReadBack {
    client: Client,
    inventory: Inventory,
    /// How many loads the checkpoint knows of.
    loads: u64,
}

/// What ClickHouse has of one source table.
pub struct Sent {
    /// Only the columns that were sent, and the key that tells rows apart here.
    pub table: Table,
    name: String,
    note: Note,
    columns: Vec<SentColumn>,
}

struct SentColumn {
    name: String,
    /// Among all of the source table's columns.
    place: usize,
    kind: Kind,
    nullable: bool,
    has_zone: bool,
    /// The operator chose a type in which a value may be spelled otherwise, like 1.5 as 1.50.
    is_respelled: bool,
}

impl ReadBack {
    /// `state` is that of the sink's last barrier.
    pub fn open(url: &Url, system: SystemId, state: Option<&[u8]>) -> Result<Self> {
        let client = Client::new(url, String::new(), &Stop::default());
        let mut inventory = Inventory::new(system);
        inventory.refresh(&client, &[])?;
        let state = State::read(state)?;
        Ok(Self { client, inventory, loads: state.map_or(u64::MAX, |state| state.loads) })
    }

    /// Whether the table has been truncated, altered or dropped by a commit at or after
    /// `position`, or loaded since the checkpoint.
    pub fn has_moved_on(&self, table: &Table, position: Lsn) -> bool {
        let owner = owner_of(table);
        (self.inventory.applied_before(owner) >> 64) as u64 >= position.0
            || self.inventory.of(owner).is_some_and(|(_, note)| note.load > self.loads)
    }

    /// Whether any of these has happened since `sent` was found.
    pub fn has_changed(&mut self, sent: &Sent) -> Result<bool> {
        self.inventory.refresh(&self.client, &[&sent.name])?;
        Ok(self.inventory.named(&sent.name).and_then(|it| it.note.as_ref()) != Some(&sent.note))
    }

    pub fn find(&self, source: &Table) -> Result<Option<Sent>> {
        let owner = source.root.as_deref().unwrap_or(source);
        let Some((existing, note)) = self.inventory.of(owner.id) else { return Ok(None) };
        let mut table = Table { columns: Vec::new(), key: Vec::new(), ..source.clone() };
        let mut columns = Vec::new();
        for (place, column) in source.columns.iter().enumerate() {
            let in_owner = owner.columns.iter().position(|it| it.name == column.name);
            let attnum = in_owner.map(|at| owner.columns[at].attnum);
            let Some(stored) = attnum.and_then(|it| existing.column(it)) else { continue };
            let type_name = &stored.type_name;
            let type_name = unwrap(type_name, "LowCardinality").unwrap_or(type_name);
            let kind: Kind = type_name.parse().map_err(|_| {
                Error::permanent(format!(
                    "column {} of the ClickHouse table {} has been changed to {type_name}. Undo \
                     that, or run {}",
                    stored.name,
                    existing.name,
                    source.full_name().reload_command()
                ))
            })?;
            let modifier = source.relation.columns[column.attnum as usize - 1].type_modifier;
            table.key.extend(in_owner.filter(|at| owner.key.contains(at)).map(|_| columns.len()));
            table.columns.push(column.clone());
            columns.push(SentColumn {
                name: sql::name(&stored.name),
                place,
                nullable: unwrap(type_name, "Nullable").is_some(),
                has_zone: has_zone(&column.codec),
                is_respelled: kind != Kind::natural(&column.codec, modifier),
                kind,
            });
        }
        Ok(Some(Sent { table, name: existing.name.clone(), note: note.clone(), columns }))
    }

    /// The latest version of each row, unless that is a deletion.
    pub fn rows(&self, sent: &Sent, each: impl FnMut(Writer, Values) -> Result<()>) -> Result<()> {
        self.select(sent, "FINAL", &Vec::from_iter(0..sent.columns.len()), each)
    }

    /// Every version that merges have left, deletions too, with nulls outside the key.
    pub fn keys(&self, sent: &Sent, each: impl FnMut(Writer, Values) -> Result<()>) -> Result<()> {
        self.select(sent, "", &sent.table.key, each)
    }

    fn select(
        &self,
        sent: &Sent,
        modifier: &str,
        chosen: &[usize],
        mut each: impl FnMut(Writer, Values) -> Result<()>,
    ) -> Result<()> {
        let names = chosen.iter().map(|&at| sent.columns[at].name.clone());
        let names = sql::list(["_lsn".into(), "_xid".into()].into_iter().chain(names));
        let table = format!("{}.{}", sql::name(&self.client.url.database), sql::name(&sent.name));
        let leaf = sent.note.is_partitioned.then(|| format!("WHERE _leaf = {}", sent.table.id.oid));
        let leaf = leaf.unwrap_or_default();
        let query = format!("SELECT {names} FROM {table} {modifier} {leaf} FORMAT RowBinary");
        let (mut answer, mut buffer) = (self.client.stream(&table, &query)?, Vec::new());
        loop {
            // At least doubles what is left over, so a long row is not parsed too often.
            let wanted = buffer.len().max(READ_BYTES) as u64;
            let read = answer.by_ref().take(wanted).read_to_end(&mut buffer);
            match read.map_err(|error| self.client.lost(error))? {
                0 if buffer.is_empty() => return Ok(()),
                0 => return Err(self.client.unexpected("a row is cut short")),
                _ => {}
            }
            let mut rest = buffer.as_slice();
            while let Some((writer, values, after)) = sent.parse(chosen, rest) {
                each(writer, values)?;
                rest = after;
            }
            buffer.drain(..buffer.len() - rest.len());
        }
    }
}

impl Sent {
    /// Whether a source row differs from what [`Self::narrow`] makes of it, or has another key.
    pub fn is_narrower_than(&self, source: &Table) -> bool {
        self.table != *source || self.columns.iter().any(|column| column.is_respelled)
    }

    /// A source row as it should be read back.
    pub fn narrow(&self, mut row: Values) -> Values {
        let value = |column: &SentColumn| {
            let (text, mut cell) = (row[column.place].take()?, Vec::new());
            let is_respelled = column.is_respelled
                && cell::from_text(&column.kind, text.as_bytes(), &mut cell).is_some();
            Some(if is_respelled { column.text(&cell) } else { text })
        };
        self.columns.iter().map(value).collect()
    }

    /// A row and what follows it, if all of it is there.
    fn parse<'a>(&self, chosen: &[usize], bytes: &'a [u8]) -> Option<(Writer, Values, &'a [u8])> {
        let (version, rest) = bytes.split_first_chunk()?;
        let (xid, mut rest) = rest.split_first_chunk()?;
        let mut values = vec![None; self.columns.len()];
        for &at in chosen {
            let column = &self.columns[at];
            let cell = match column.nullable {
                true => column.kind.take_nullable(&mut rest)?,
                false => Some(column.kind.take_cell(&mut rest)?),
            };
            values[at] = cell.map(|cell| column.text(cell));
        }
        let (xid, commit) = (u32::from_le_bytes(*xid), u128::from_le_bytes(*version) >> 64);
        Some(((xid != 0).then_some((Xid(xid), Lsn(commit as u64))), values, rest))
    }
}

fn has_zone(codec: &Codec) -> bool {
    match codec {
        Codec::Array(element) => has_zone(&element.codec),
        _ => *codec == Codec::Scalar(Scalar::Timestamptz),
    }
}

impl SentColumn {
    fn text(&self, cell: &[u8]) -> String {
        let mut text = Vec::new();
        match self.print(&self.kind, cell, &mut text) {
            Some(()) => String::from_utf8_lossy(&text).into_owned(),
            None => format!("out of range: {}", hex::encode(cell)),
        }
    }

    /// `None`: no PostgreSQL value is like it.
    fn print(&self, kind: &Kind, mut cell: &[u8], out: &mut Vec<u8>) -> Option<()> {
        let mut scalar =
            |scalar: Scalar, datum: &[u8]| scalar.print(datum, &Charset::Utf8, out).ok();
        match *kind {
            Kind::Bool => scalar(Scalar::Bool, cell)?,
            Kind::Float32 => scalar(Scalar::Float4, cell)?,
            Kind::Float64 => scalar(Scalar::Float8, cell)?,
            Kind::Date32 => {
                let days = i32::from_le_bytes(cell.try_into().ok()?);
                scalar(Scalar::Date, &days.checked_sub(EPOCH_DAYS as i32)?.to_le_bytes())?;
            }
            Kind::DateTime64 => {
                let micros = i64::from_le_bytes(cell.try_into().ok()?).checked_sub(EPOCH_MICROS)?;
                let printer = if self.has_zone { Scalar::Timestamptz } else { Scalar::Timestamp };
                scalar(printer, &micros.to_le_bytes())?;
            }
            Kind::Uuid => {
                let halves = u128::from_le_bytes(cell.try_into().ok()?);
                scalar(Scalar::Uuid, &halves.rotate_left(64).to_be_bytes())?;
            }
            Kind::Integer { signed, .. } => print_number(cell, signed, 0, out),
            Kind::Decimal { scale, .. } => print_number(cell, true, scale.into(), out),
            Kind::String => {
                take_length(&mut cell)?;
                out.extend_from_slice(cell);
            }
            Kind::Array(ref element) => {
                out.push(b'{');
                for index in 0..take_length(&mut cell)? {
                    out.extend((index > 0).then_some(b','));
                    let start = out.len();
                    match element.take_nullable(&mut cell)? {
                        Some(item) => {
                            self.print(element, item, out)?;
                            quote(out, start, Within::Array { delimiter: b',' }).ok()?;
                        }
                        None => out.extend_from_slice(b"NULL"),
                    }
                }
                out.push(b'}');
            }
        }
        Some(())
    }
}

/// A little-endian integer of up to 256 bits, with `scale` of its digits after the point.
fn print_number(cell: &[u8], signed: bool, scale: usize, out: &mut Vec<u8>) {
    let is_negative = signed && cell.last().is_some_and(|&byte| byte >= 0x80);
    let mut bytes = [if is_negative { 0xFF } else { 0 }; 32];
    bytes[..cell.len()].copy_from_slice(cell);
    let mut limbs: [u64; 4] = zerocopy::transmute!(bytes);
    if is_negative {
        let mut carry = true;
        limbs.iter_mut().for_each(|limb| (*limb, carry) = (!*limb).overflowing_add(carry.into()));
        out.push(b'-');
    }
    let start = out.len();
    while limbs != [0; 4] || out.len() - start <= scale {
        let mut rest = 0u128;
        for limb in limbs[..cell.len().div_ceil(8)].iter_mut().rev() {
            rest = rest << 64 | u128::from(*limb);
            (*limb, rest) = ((rest / 10) as u64, rest % 10);
        }
        out.push(b'0' + rest as u8);
    }
    if scale > 0 {
        out.insert(start + scale, b'.');
    }
    out[start..].reverse();
}
