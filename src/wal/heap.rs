//! Heap records: which of them carry rows, and where the rows are.
//!
//! A tuple here is `t_infomask2`, `t_infomask` and `t_hoff`, then its bytes from offset 23 on.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::record::{Fields, Malformed};
use super::{Ctid, Kind, Oid};

const TUPLE_HEADER_BYTES: usize = 5;

const INSERT_LAST_IN_MULTI: u8 = 0x02;
const INSERT_SPECULATIVE: u8 = 0x04;
const INSERT_HAS_TUPLE: u8 = 0x08;
const INSERT_TOAST: u8 = 0x10;

const UPDATE_BYTES: usize = 14;
const UPDATE_OLD_TUPLE: u8 = 0x04;
const UPDATE_OLD_KEY: u8 = 0x08;
const UPDATE_HAS_TUPLE: u8 = 0x10;
const UPDATE_PARTIAL: u8 = 0x20 | 0x40;

const DELETE_BYTES: usize = 8;
const DELETE_OLD_TUPLE: u8 = 0x02;
const DELETE_OLD_KEY: u8 = 0x04;
const DELETE_SUPER: u8 = 0x08;

/// The kinds of record that [`parse`] reads.
#[inline(always)]
pub fn changes_rows(kind: Kind) -> bool {
    use Kind as K;
    matches!(
        kind,
        K::INSERT
            | K::MULTI_INSERT
            | K::UPDATE
            | K::HOT_UPDATE
            | K::DELETE
            | K::CONFIRM
            | K::TRUNCATE
    )
}

/// Whether the record carries a logical tuple, which records on catalogs never do.
#[inline]
pub fn has_tuple(kind: Kind, main: &[u8]) -> bool {
    let (offset, mask) = match kind {
        Kind::INSERT => (2, INSERT_HAS_TUPLE),
        Kind::MULTI_INSERT => (0, INSERT_HAS_TUPLE),
        Kind::UPDATE | Kind::HOT_UPDATE => (7, UPDATE_HAS_TUPLE),
        Kind::DELETE => (7, DELETE_OLD_TUPLE | DELETE_OLD_KEY),
        _ => return false,
    };
    main.get(offset).is_some_and(|flags| flags & mask != 0)
}

/// Whether a record that changes rows matters to a reader. What VACUUM FULL copies does not.
#[inline]
pub fn is_logical(kind: Kind, main: &[u8]) -> bool {
    matches!(kind, Kind::DELETE | Kind::CONFIRM | Kind::TRUNCATE) || has_tuple(kind, main)
}

#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub enum OldRow<'a> {
    None,
    /// A tuple in which every column outside the key is null.
    Key(&'a [u8]),
    Full(&'a [u8]),
}

#[derive(Clone, Debug)]
pub enum RowChange<'a> {
    Insert(&'a [u8]),
    /// Out-of-line values last until a record that `ends_batch`.
    MultiInsert {
        tuples: Tuples<'a>,
        offsets: Offsets<'a>,
        ends_batch: bool,
    },
    Update {
        new: &'a [u8],
        old: OldRow<'a>,
    },
    Delete(OldRow<'a>),
    ToastChunk(&'a [u8]),
    /// An `ON CONFLICT` insert, which counts only if `Confirm` follows rather than `Retract`.
    Speculative(&'a [u8]),
    Confirm,
    Retract,
    /// The relations' OIDs, to be read with `record::items`.
    Truncate(&'a [u8]),
}

/// Reads a logical record from its block 0 data and its main data.
#[inline]
pub fn parse<'a>(kind: Kind, block: &'a [u8], main: &'a [u8]) -> Result<RowChange<'a>, Malformed> {
    let mut fields = Fields(main);
    let old = |flags: u8, full: u8, key: u8, tuple| match flags {
        _ if flags & full != 0 => OldRow::Full(tuple),
        _ if flags & key != 0 => OldRow::Key(tuple),
        _ => OldRow::None,
    };
    Ok(match kind {
        Kind::INSERT => match fields.bytes(3)?[2] {
            flags if flags & INSERT_TOAST != 0 => RowChange::ToastChunk(block),
            flags if flags & INSERT_SPECULATIVE != 0 => RowChange::Speculative(block),
            _ => RowChange::Insert(block),
        },
        Kind::MULTI_INSERT => {
            let ([flags, _], left): ([u8; 2], u16) = (fields.take()?, fields.take()?);
            let tuples = Tuples { rest: block, left };
            // A record that initialises its page lists none.
            let listed =
                if fields.0.is_empty() { &[] } else { fields.bytes(2 * usize::from(left))? };
            let (offsets, ends_batch) = (Offsets(listed), flags & INSERT_LAST_IN_MULTI != 0);
            RowChange::MultiInsert { tuples, offsets, ends_batch }
        }
        Kind::UPDATE | Kind::HOT_UPDATE => match fields.bytes(UPDATE_BYTES)?[7] {
            flags if flags & UPDATE_PARTIAL != 0 => {
                return Err(Malformed("it holds part of a row"));
            }
            flags => {
                let old = old(flags, UPDATE_OLD_TUPLE, UPDATE_OLD_KEY, fields.0);
                RowChange::Update { new: block, old }
            }
        },
        Kind::DELETE => match fields.bytes(DELETE_BYTES)?[7] {
            flags if flags & DELETE_SUPER != 0 => RowChange::Retract,
            flags => RowChange::Delete(old(flags, DELETE_OLD_TUPLE, DELETE_OLD_KEY, fields.0)),
        },
        Kind::CONFIRM => RowChange::Confirm,
        Kind::TRUNCATE => {
            let [_database, count, _flags]: [u32; 3] = fields.take()?;
            RowChange::Truncate(fields.bytes(count as usize * size_of::<Oid>())?)
        }
        _ => return Err(Malformed("it changes no rows")),
    })
}

/// The block numbers of a record's first two references.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Pages {
    pub first: u32,
    /// That of reference 1, or else `first`. In an update it has the old row. In other heap records
    /// it may be a page of the visibility map.
    pub second: u32,
}

/// Where a record puts its new tuple, and where the tuple is that it replaces or deletes. The offsets
/// of a multi-insert come from [`parse`] instead.
#[inline(always)]
pub fn ctids(kind: Kind, pages: Pages, main: &[u8]) -> (Ctid, Ctid) {
    let at = |block, start: usize| {
        let offset = main.get(start..).and_then(|rest| rest.first_chunk());
        Ctid { block, offset: offset.map_or(0, |bytes| u16::from_le_bytes(*bytes)) }
    };
    match kind {
        Kind::INSERT | Kind::CONFIRM => (at(pages.first, 0), Ctid::NONE),
        Kind::UPDATE | Kind::HOT_UPDATE => (at(pages.first, 12), at(pages.second, 4)),
        Kind::DELETE => (Ctid::NONE, at(pages.first, 4)),
        _ => (Ctid { block: pages.first, offset: 0 }, Ctid::NONE),
    }
}

/// Where the tuples of a multi-insert are in their page.
#[derive(Clone, Copy, Debug)]
pub struct Offsets<'a>(&'a [u8]);

impl Offsets<'_> {
    /// A new page is filled in order.
    #[inline]
    pub fn of(self, index: usize) -> u16 {
        self.0.as_chunks().0.get(index).map_or(index as u16 + 1, |it| u16::from_le_bytes(*it))
    }
}

#[derive(Clone, Debug)]
pub struct Tuples<'a> {
    rest: &'a [u8],
    left: u16,
}

impl<'a> Iterator for Tuples<'a> {
    type Item = Result<&'a [u8], Malformed>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.left = self.left.checked_sub(1)?;
        let mut fields = Fields(self.rest);
        let tuple = (fields.take::<u16>())
            .and_then(|data_bytes| fields.bytes(TUPLE_HEADER_BYTES + usize::from(data_bytes)));
        // Each entry starts at an even offset.
        self.rest = fields.0.get((self.rest.len() - fields.0.len()) % 2..).unwrap_or_default();
        Some(tuple)
    }
}
