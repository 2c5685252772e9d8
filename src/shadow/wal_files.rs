//! Writes filtered WAL straight into the shadow's segment files, which spares it four copies on the
//! way through the walreceiver.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::DATA_DIR;
use crate::wal::{Lsn, SegmentName, SegmentSize, Timeline};

/// Less than this is sooner sent than written.
const LEAST_BYTES: usize = 16 << 10;

pub(super) struct WalFiles {
    dir: PathBuf,
    segment_size: SegmentSize,
}

impl WalFiles {
    pub fn new(state_dir: &Path, segment_size: SegmentSize) -> Self {
        Self { dir: state_dir.join(DATA_DIR).join("pg_wal"), segment_size }
    }

    /// Writes `wal`, which lies in one segment, and returns whether it did.
    ///
    /// Only the shadow makes segment files, as it may rename an old one over a new name at any time.
    /// If the file is not there yet, or the write fails, all is left to the walreceiver.
    pub fn place(&self, timeline: Timeline, at: Lsn, wal: &[u8]) -> bool {
        if wal.len() < LEAST_BYTES {
            return false;
        }
        let name = SegmentName::holding(at, timeline, self.segment_size).to_string();
        let file =
            File::options().write(true).custom_flags(libc::O_NOFOLLOW).open(self.dir.join(name));
        file.and_then(|file| file.write_all_at(wal, self.segment_size.offset(at) as u64)).is_ok()
    }
}
