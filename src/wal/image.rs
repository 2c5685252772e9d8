//! Page images inside records: edits them, and makes the one of an empty B-tree.

use std::borrow::Cow;

use zerocopy::IntoBytes;

use super::page::PAGE_BYTES;
use super::record::{
    self, Block, Fields, HAS_IMAGE, HEADER_BYTES, IMAGE_COMPRESSED, IMAGE_HAS_HOLE, IMAGE_LZ4,
    IMAGE_PGLZ, ImageHeader, Malformed, RecordHeader, SAME_RELATION,
};
use super::{Kind, Locator, Xid};

/// Replay restores the image, rather than only checking the page against it.
const IMAGE_APPLY: u8 = 0x02;

/// The record with its images replaced, if `edit` gives a new one for any.
///
/// `edit` gets each page uncompressed and without its hole, and must keep its length.
pub fn edit_images(
    bytes: &[u8],
    mut edit: impl FnMut(&Block, &[u8]) -> Option<Vec<u8>>,
) -> Result<Option<Vec<u8>>, Malformed> {
    let parsed = record::parse(bytes)?;
    let mut fields = Fields(bytes);
    let (mut headers, mut payloads) = (fields.bytes(HEADER_BYTES)?.to_vec(), Vec::new());
    let (mut is_edited, mut payload_bytes) = (false, parsed.main.len());
    for &(block, stored, data) in &parsed.blocks {
        headers.extend(fields.bytes(4)?);
        let mut image = Cow::Borrowed(stored);
        if block.flags & HAS_IMAGE != 0 {
            let mut header: ImageHeader = fields.take()?;
            let has_hole_length =
                header.info & IMAGE_HAS_HOLE != 0 && header.info & IMAGE_COMPRESSED != 0;
            let mut hole_length = has_hole_length.then(|| fields.take::<u16>()).transpose()?;
            let length = PAGE_BYTES.saturating_sub(hole_length.unwrap_or(0).into());
            if let Some(edited) = edit(&block, &decompress(stored, header.info, length)?) {
                (header.bytes, header.info) =
                    (edited.len() as u16, header.info & !IMAGE_COMPRESSED);
                (image, hole_length, is_edited) = (edited.into(), None, true);
            }
            headers.extend(header.as_bytes());
            headers.extend(hole_length.as_slice().as_bytes());
        }
        let locator_bytes = if block.flags & SAME_RELATION == 0 { size_of::<Locator>() } else { 0 };
        headers.extend(fields.bytes(locator_bytes + 4)?);
        payloads.extend([image, data.into()]);
        payload_bytes += stored.len() + data.len();
    }
    Ok(is_edited.then(|| {
        let last_headers = &fields.0[..fields.0.len() - payload_bytes];
        let mut edited = [&headers, last_headers, &payloads.concat(), parsed.main].concat();
        RecordHeader::set_length(&mut edited);
        edited
    }))
}

fn decompress(stored: &[u8], info: u8, length: usize) -> Result<Cow<'_, [u8]>, Malformed> {
    if info & IMAGE_COMPRESSED == 0 {
        return Ok(stored.into());
    }
    let mut page = vec![0; length];
    let written = match info & IMAGE_COMPRESSED {
        IMAGE_PGLZ => pglz::decompress_into(stored, &mut page, true),
        IMAGE_LZ4 => lz4_flex::block::decompress_into(stored, &mut page).ok(),
        _ => zstd::bulk::decompress_to_buffer(stored, page.as_mut_slice()).ok(),
    };
    (written == Some(length)).then_some(page.into()).ok_or(Malformed("a page image is damaged"))
}

/// A record that writes the metapage of a B-tree with no root, as `_bt_initmetapage` makes it.
pub fn empty_btree(index: Locator) -> Vec<u8> {
    const METADATA_END: u16 = 72;
    const SPECIAL_START: u16 = PAGE_BYTES as u16 - 16;
    const LAYOUT_VERSION: u16 = 4;
    const BTREE_MAGIC: u32 = 0x0005_3162;
    const BTREE_VERSION: u32 = 4;
    const BTP_META: u16 = 1 << 3;
    let bounds = [METADATA_END, SPECIAL_START, SPECIAL_START, PAGE_BYTES as u16 | LAYOUT_VERSION];
    let metadata = [BTREE_MAGIC, BTREE_VERSION, 0, 0, 0, 0, 0, 0];
    let page = [
        &[0; 12],
        bounds.as_bytes(),
        &[0; 4],
        metadata.as_bytes(),
        (-1f64).as_bytes(),
        &[0; 8 + 12],
        [BTP_META, 0].as_bytes(),
    ]
    .concat();
    let info = IMAGE_HAS_HOLE | IMAGE_APPLY;
    let image = ImageHeader { bytes: page.len() as u16, hole_offset: METADATA_END, info };
    let mut record = record::build(Kind::IMAGE, Xid::NONE, &[]);
    record.extend(
        [&[0, HAS_IMAGE, 0, 0], image.as_bytes(), index.as_bytes(), &[0; 4], &page].concat(),
    );
    RecordHeader::set_length(&mut record);
    record
}
