//! The few fields of `pg_control` that matter in a copy from a standby. They lie alike in every major.

use super::record::Malformed;
use super::{Major, Timeline, level};

pub const PATH: &str = "global/pg_control";
/// The fields and their CRC take less than this.
pub const BYTES: usize = 512;

/// A copy of the last checkpoint's record.
const CHECKPOINT: usize = 40;
const CHECKPOINT_TIMELINE: usize = CHECKPOINT + 8;
const MIN_RECOVERY_POINT_TIMELINE: usize = 144;
const WAL_LEVEL: usize = 172;

pub struct ControlFile {
    bytes: Vec<u8>,
    crc_at: usize,
}

impl ControlFile {
    /// `None` if no CRC fits, as after a torn read. It follows the fields, whose length differs by major.
    pub fn parse(bytes: Vec<u8>) -> Option<Self> {
        let fits = |&at: &usize| bytes.get(at..at + 4).is_some_and(|it| *it == crc(&bytes[..at]));
        let crc_at = (256..BYTES).step_by(4).find(fits)?;
        Some(Self { bytes, crc_at })
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }

    /// The level of the server that wrote the WAL, unless it is `logical`.
    pub fn level_below_logical(&self) -> Result<Option<&'static str>, Malformed> {
        level::name_below_logical(&self.bytes[WAL_LEVEL..])
    }

    /// The same as of the last checkpoint, where that states it.
    pub fn checkpoint_level_below_logical(
        &self,
        major: Major,
    ) -> Result<Option<&'static str>, Malformed> {
        match major.checkpoint_has_wal_level() {
            true => level::below_logical(&self.bytes[CHECKPOINT..]),
            false => Ok(None),
        }
    }

    /// Returns whether it named a later timeline, which recovery would then insist on reaching.
    pub fn limit_timeline(&mut self, newest: Timeline) -> bool {
        let mut has_changed = false;
        for at in [CHECKPOINT_TIMELINE, MIN_RECOVERY_POINT_TIMELINE] {
            let field = self.bytes[at..].first_chunk_mut().expect("the CRC lies after it");
            if u32::from_le_bytes(*field) > newest.0 {
                (*field, has_changed) = (newest.0.to_le_bytes(), true);
            }
        }
        let (fields, rest) = self.bytes.split_at_mut(self.crc_at);
        rest[..4].copy_from_slice(&crc(fields));
        has_changed
    }
}

fn crc(fields: &[u8]) -> [u8; 4] {
    crc_fast::crc32_iscsi(fields).to_le_bytes()
}
