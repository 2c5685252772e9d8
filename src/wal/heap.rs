//! Heap records: which of them carry rows, and where the rows are.

use super::Kind;

const INSERT_HAS_TUPLE: u8 = 0x08;
const UPDATE_HAS_NEW_TUPLE: u8 = 0x10;
const DELETE_HAS_OLD: u8 = 0x02 | 0x04;

/// Whether the record carries a logical tuple, which records on catalogs never do.
#[inline]
pub fn has_tuple(kind: Kind, main: &[u8]) -> bool {
    let (offset, mask) = match kind {
        Kind::INSERT => (2, INSERT_HAS_TUPLE),
        Kind::MULTI_INSERT => (0, INSERT_HAS_TUPLE),
        Kind::UPDATE | Kind::HOT_UPDATE => (7, UPDATE_HAS_NEW_TUPLE),
        Kind::DELETE => (7, DELETE_HAS_OLD),
        _ => return false,
    };
    main.get(offset).is_some_and(|flags| flags & mask != 0)
}
