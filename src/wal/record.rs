//! A record's header area: the walker, and the parser that slices payloads by what it found.

use std::fmt;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::page::{self, Cluster, PAGE_BYTES};
use super::{Kind, Locator, Lsn, OriginId, Rmgr, Xid};

pub const HEADER_BYTES: usize = 24;
/// PostgreSQL cannot read back a record larger than its largest allocation.
pub const MAX_RECORD_BYTES: usize = 1 << 30;

pub(super) const MAIN_SHORT: u8 = 255;
pub(super) const MAIN_LONG: u8 = 254;
const ORIGIN: u8 = 253;
const TOP_XID: u8 = 252;
const MAX_BLOCK_ID: u8 = 32;

const FORK_MASK: u8 = 0x0F;
pub(super) const HAS_IMAGE: u8 = 0x10;
const HAS_DATA: u8 = 0x20;
const WILL_INIT: u8 = 0x40;
pub(super) const SAME_RELATION: u8 = 0x80;

pub(super) const IMAGE_HAS_HOLE: u8 = 0x01;
pub(super) const IMAGE_PGLZ: u8 = 0x04;
pub(super) const IMAGE_LZ4: u8 = 0x08;
const IMAGE_ZSTD: u8 = 0x10;
pub(super) const IMAGE_COMPRESSED: u8 = IMAGE_PGLZ | IMAGE_LZ4 | IMAGE_ZSTD;

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct RecordHeader {
    pub length: u32,
    pub xid: Xid,
    pub previous: Lsn,
    pub info: u8,
    pub rmgr: Rmgr,
    _padding: u16,
    pub crc: u32,
}

const _: () = assert!(size_of::<RecordHeader>() == HEADER_BYTES);

impl RecordHeader {
    #[inline(always)]
    pub fn read(record: &[u8]) -> Result<Self, Malformed> {
        Fields(record).take()
    }

    /// How many bytes of WAL the header at `at` takes, with a page's header if one cuts it.
    pub fn span_at(cluster: Cluster, at: Lsn) -> usize {
        let room = PAGE_BYTES - page::offset(at);
        HEADER_BYTES + if room < HEADER_BYTES { cluster.header_bytes(at + room) } else { 0 }
    }

    /// `wal` starts at `at`, and has at least [`Self::span_at`] bytes.
    pub fn from_wal(cluster: Cluster, at: Lsn, mut wal: Vec<u8>) -> Option<Self> {
        let room = (PAGE_BYTES - page::offset(at)).min(HEADER_BYTES);
        wal.drain(room..room + Self::span_at(cluster, at) - HEADER_BYTES);
        Self::read(&wal).ok()
    }

    #[inline(always)]
    pub fn kind(&self) -> Kind {
        Kind::new(self.rmgr, self.info)
    }

    /// Leaves the record's CRC to the caller.
    pub fn set_kind(record: &mut [u8], kind: Kind) {
        record[std::mem::offset_of!(Self, info)] = kind.info();
        record[std::mem::offset_of!(Self, rmgr)] = kind.rmgr().0;
    }

    /// Sets the bits of `info` that are flags. Leaves the CRC to the caller.
    pub(super) fn set_flags(record: &mut [u8], flags: u8) {
        record[std::mem::offset_of!(Self, info)] |= flags;
    }

    /// Leaves the CRC to the caller.
    pub(super) fn set_length(record: &mut [u8]) {
        let length = record.len() as u32;
        record[..size_of::<u32>()].copy_from_slice(length.as_bytes());
    }
}

/// A record without blocks, whose main data is `parts` joined. Its writer adds back-link and CRC.
pub fn build(kind: Kind, xid: Xid, parts: &[&[u8]]) -> Vec<u8> {
    let mut record = RecordHeader { xid, ..RecordHeader::new_zeroed() }.as_bytes().to_vec();
    match parts.iter().map(|part| part.len()).sum::<usize>() {
        0 => {}
        length @ ..=255 => record.extend([MAIN_SHORT, length as u8]),
        length => record.extend([MAIN_LONG].iter().chain((length as u32).as_bytes())),
    }
    parts.iter().for_each(|part| record.extend_from_slice(part));
    RecordHeader::set_kind(&mut record, kind);
    RecordHeader::set_length(&mut record);
    record
}

#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct BlockHeader {
    id: u8,
    flags: u8,
    data_bytes: u16,
}

#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C, packed)]
struct UsualShape {
    _header: RecordHeader,
    block: BlockHeader,
    locator: Locator,
    number: u32,
    main_id: u8,
    main_bytes: u8,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, packed)]
pub(super) struct ImageHeader {
    pub bytes: u16,
    pub hole_offset: u16,
    pub info: u8,
}

/// Why bytes are not what their header says they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed(pub &'static str);

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

/// Reads fixed-size fields off the front of a slice.
#[derive(Clone, Copy)]
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    const SHORT: Malformed = Malformed("it is shorter than its fields");

    #[inline(always)]
    pub fn take<T: FromBytes>(&mut self) -> Result<T, Malformed> {
        let (value, rest) = T::read_from_prefix(self.0).map_err(|_| Self::SHORT)?;
        self.0 = rest;
        Ok(value)
    }

    #[inline(always)]
    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..count).ok_or(Self::SHORT)
    }

    /// A 32-bit count, then that many items of `item_bytes` each.
    #[inline]
    pub fn counted(&mut self, item_bytes: usize) -> Result<&'a [u8], Malformed> {
        let count = self.take::<u32>()? as usize;
        self.bytes(count * item_bytes)
    }
}

/// The whole `T`s in `bytes`, which need not be aligned.
pub fn items<T: FromBytes>(bytes: &[u8]) -> impl Iterator<Item = T> + use<'_, T> {
    let mut fields = Fields(bytes);
    std::iter::from_fn(move || fields.take().ok())
}

/// A reference to a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    pub id: u8,
    pub(super) flags: u8,
    pub locator: Locator,
    pub number: u32,
    /// Where this block's image, then its data, start among the record's payloads.
    payload_offset: u32,
    image_bytes: u16,
    data_bytes: u16,
}

impl Block {
    pub fn fork(&self) -> u8 {
        self.flags & FORK_MASK
    }

    /// Whether replay rebuilds the page without reading what it held before.
    pub fn replaces_page(&self) -> bool {
        self.flags & (HAS_IMAGE | WILL_INIT) != 0
    }
}

/// What the header area says besides its block references.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// Set on a subtransaction's first record.
    pub top_xid: Xid,
    pub origin: OriginId,
    pub main_bytes: u32,
    /// Where the payloads start in the record.
    payloads: u32,
}

/// Checks the header area of one whole, contiguous record and reports each block reference.
/// It reads no payload.
#[inline(always)]
pub fn walk(record: &[u8], mut visit: impl FnMut(Block)) -> Result<Layout, Malformed> {
    let Some((layout, block)) = usual_shape(record) else { return walk_any(record, visit) };
    visit(block);
    Ok(layout)
}

/// Most records name one page, with no image, and have short main data. This takes them in
/// one branch, and leaves all else to [`walk_any`].
#[inline(always)]
fn usual_shape(record: &[u8]) -> Option<(Layout, Block)> {
    let (usual, payloads) = UsualShape::ref_from_prefix(record).ok()?;
    let &UsualShape { block: BlockHeader { id, flags, data_bytes }, locator, number, .. } = usual;
    let is_usual = (id == 0)
        & (flags & (HAS_IMAGE | SAME_RELATION) == 0)
        & ((flags & HAS_DATA != 0) == (data_bytes != 0))
        & (usual.main_id == MAIN_SHORT)
        & (payloads.len() == usize::from(data_bytes) + usize::from(usual.main_bytes));
    let (main_bytes, payloads) = (usual.main_bytes.into(), size_of::<UsualShape>() as u32);
    let (payload_offset, image_bytes) = (0, 0);
    is_usual.then_some((
        Layout { main_bytes, payloads, ..Layout::default() },
        Block { id: 0, flags, locator, number, payload_offset, image_bytes, data_bytes },
    ))
}

#[inline(always)]
fn walk_any(record: &[u8], mut visit: impl FnMut(Block)) -> Result<Layout, Malformed> {
    let mut fields = Fields(record);
    fields.bytes(HEADER_BYTES)?;
    let mut layout = Layout::default();
    let mut payload_bytes = 0;
    let mut lowest_id = 0;
    let mut locator = Locator::default();
    while fields.0.len() > payload_bytes {
        let id = fields.0[0];
        if id <= MAX_BLOCK_ID {
            let header: BlockHeader = fields.take()?;
            if header.id < lowest_id {
                return Err(Malformed("its block references are out of order"));
            }
            if (header.flags & HAS_DATA != 0) != (header.data_bytes != 0) {
                return Err(Malformed("a block's data length contradicts its flags"));
            }
            let image_bytes = if header.flags & HAS_IMAGE != 0 { image(&mut fields)? } else { 0 };
            if header.flags & SAME_RELATION == 0 {
                // Field by field: copied as a whole it goes through memory, and stalls each read.
                let mut oids = Fields(fields.bytes(size_of::<Locator>())?);
                locator = Locator {
                    tablespace: oids.take()?,
                    database: oids.take()?,
                    file: oids.take()?,
                };
            } else if lowest_id == 0 {
                return Err(Malformed("its first block names no relation"));
            }
            visit(Block {
                id,
                flags: header.flags,
                locator,
                number: fields.take()?,
                payload_offset: payload_bytes as u32,
                image_bytes,
                data_bytes: header.data_bytes,
            });
            payload_bytes += usize::from(image_bytes) + usize::from(header.data_bytes);
            lowest_id = id + 1;
            continue;
        }
        fields.bytes(1)?;
        // The main data's length is always the last header. The usual case skips a jump table.
        if id == MAIN_SHORT {
            layout.main_bytes = fields.take::<u8>()?.into();
            break;
        }
        std::hint::cold_path();
        match id {
            MAIN_LONG => {
                layout.main_bytes = fields.take()?;
                break;
            }
            ORIGIN => layout.origin = fields.take()?,
            TOP_XID => layout.top_xid = fields.take()?,
            _ => return Err(Malformed("it has an invalid block id")),
        }
    }
    if fields.0.len() != payload_bytes + layout.main_bytes as usize {
        return Err(Malformed("its parts do not add up to its length"));
    }
    layout.payloads = (record.len() - fields.0.len()) as u32;
    Ok(layout)
}

/// Checks a page image's header, and returns the stored length.
#[inline(always)]
fn image(fields: &mut Fields) -> Result<u16, Malformed> {
    let ImageHeader { bytes, hole_offset, info } = fields.take()?;
    let whole = usize::from(bytes) == PAGE_BYTES;
    let sound = match (info & IMAGE_HAS_HOLE != 0, info & IMAGE_COMPRESSED != 0) {
        (true, true) => fields.take::<u16>()? != 0 && hole_offset != 0 && !whole,
        (true, false) => hole_offset != 0 && !whole,
        (false, compressed) => hole_offset == 0 && whole != compressed,
    };
    if sound { Ok(bytes) } else { Err(Malformed("a page image's header contradicts itself")) }
}

/// Payload slices. Each takes the record that was walked, whose lengths the walk has checked.
impl Layout {
    #[inline(always)]
    pub fn main<'a>(&self, record: &'a [u8]) -> &'a [u8] {
        &record[record.len() - self.main_bytes as usize..]
    }

    #[inline(always)]
    pub fn image<'a>(&self, record: &'a [u8], block: &Block) -> &'a [u8] {
        &record[(self.payloads + block.payload_offset) as usize..][..block.image_bytes.into()]
    }

    #[inline(always)]
    pub fn data<'a>(&self, record: &'a [u8], block: &Block) -> &'a [u8] {
        let start = self.payloads + block.payload_offset + u32::from(block.image_bytes);
        &record[start as usize..][..block.data_bytes.into()]
    }
}

/// A record with every payload resolved, for tools that want all of it.
#[derive(Debug)]
pub struct Parsed<'a> {
    pub header: RecordHeader,
    pub layout: Layout,
    /// Each reference with its image and its data.
    pub blocks: Vec<(Block, &'a [u8], &'a [u8])>,
    pub main: &'a [u8],
}

pub fn parse(record: &[u8]) -> Result<Parsed<'_>, Malformed> {
    let mut blocks = Vec::new();
    let layout = walk(record, |block| blocks.push(block))?;
    let resolve = |block| (block, layout.image(record, &block), layout.data(record, &block));
    Ok(Parsed {
        header: RecordHeader::read(record)?,
        layout,
        blocks: blocks.into_iter().map(resolve).collect(),
        main: layout.main(record),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_shape_is_read_as_any_other_whichever_byte_is_changed() {
        let mut taken = 0;
        for (flags, data_bytes, main_bytes) in [(HAS_DATA, 16, 2), (1, 0, 8), (HAS_DATA, 3, 0)] {
            let mut record: Vec<u8> = (0..46 + data_bytes + main_bytes).collect();
            record[24..28].copy_from_slice(&[0, flags, data_bytes, 0]);
            record[44..46].copy_from_slice(&[MAIN_SHORT, main_bytes]);
            for (at, byte) in (24..46).flat_map(|at| (0..=255).map(move |byte| (at, byte))) {
                let (mut changed, mut blocks) = (record.clone(), Vec::new());
                changed[at] = byte;
                let Some((layout, block)) = usual_shape(&changed) else { continue };
                assert_eq!(walk_any(&changed, |block| blocks.push(block)), Ok(layout));
                assert_eq!(blocks, [block]);
                taken += 1;
            }
        }
        assert!(taken > 3 * 16 * 256);
    }
}
