//! Moves the WAL positions inside a shadow relation's GiST pages to the shadow's WAL.
//!
//! A page keeps the position of its last split, its NSN. A scan compares that with the position of
//! the parent page, and on a wrong answer returns rows twice or misses them.

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use crate::wal::page::PAGE_BYTES;
use crate::wal::record::{self, Fields, Malformed};
use crate::wal::{Kind, Lsn, image};

/// A split that is further back than this many records is taken to be older than any scan.
const REMEMBERED_RECORDS: usize = 1 << 16;

const SPECIAL_BYTES: usize = 16;
const SPECIAL_START_OFFSET: usize = 16;
const GIST_PAGE_ID: u16 = 0xFF81;
const SPLIT_NSN_OFFSET: usize = 8;

/// Where recent GiST records end, on the source and on the shadow. Each NSN is such an end.
#[derive(Default)]
pub(super) struct GistPositions(VecDeque<(Lsn, Lsn)>);

impl GistPositions {
    pub fn note(&mut self, source_end: Lsn, own_end: Lsn) {
        if self.0.len() == REMEMBERED_RECORDS {
            self.0.pop_front();
        }
        self.0.push_back((source_end, own_end));
    }

    fn own(&self, nsn: Lsn) -> Lsn {
        self.0.binary_search_by_key(&nsn, |it| it.0).map_or(Lsn::NONE, |index| self.0[index].1)
    }

    /// The record with its NSNs moved, if it has any.
    pub fn translate(&self, kind: Kind, bytes: &[u8]) -> Result<Option<Vec<u8>>, Malformed> {
        let mut translated = image::edit_images(bytes, |_, page| self.translate_page(page))?;
        if kind == Kind::GIST_SPLIT {
            let split = translated.get_or_insert_with(|| bytes.to_vec());
            let at = split.len() - record::parse(split)?.main.len() + SPLIT_NSN_OFFSET;
            let nsn = self.own(Fields(split.get(at..).unwrap_or_default()).take()?);
            split[at..][..size_of::<Lsn>()].copy_from_slice(nsn.as_bytes());
        }
        Ok(translated)
    }

    fn translate_page(&self, page: &[u8]) -> Option<Vec<u8>> {
        let special_start: u16 = Fields(page.get(SPECIAL_START_OFFSET..)?).take().ok()?;
        let (rest, special) = page.split_last_chunk::<SPECIAL_BYTES>()?;
        // A page stores the high half of a position first.
        let nsn = u64::from_le_bytes(*special.first_chunk()?).rotate_left(32);
        let is_gist = usize::from(special_start) == PAGE_BYTES - SPECIAL_BYTES
            && special.ends_with(GIST_PAGE_ID.as_bytes());
        (is_gist && nsn != 0).then(|| {
            [rest, self.own(Lsn(nsn)).0.rotate_left(32).as_bytes(), &special[size_of::<Lsn>()..]]
                .concat()
        })
    }
}
