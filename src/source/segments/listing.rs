//! Finds the segments and timeline histories in a directory.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use super::file::{Kind, WalFile, read_error};
use crate::error::{Error, Result};
use crate::wal::{SegmentName, Timeline};

#[derive(Default)]
pub struct Listing {
    /// A segment may be there in several forms, such as plain and compressed.
    pub segments: BTreeMap<SegmentName, Vec<WalFile>>,
    pub histories: BTreeMap<Timeline, WalFile>,
}

impl Listing {
    pub fn of(dir: &Path) -> Result<Self> {
        let entries =
            fs::read_dir(dir).and_then(|entries| entries.map(|e| Ok(e?.path())).collect());
        let mut paths: Vec<_> = entries.map_err(|error| unlistable(dir, &error))?;
        paths.sort();

        let mut listing = Self::default();
        for file in paths.into_iter().filter_map(WalFile::named).filter(|file| file.path.is_file())
        {
            match file.kind {
                Kind::Segment(name) => listing.segments.entry(name).or_default().push(file),
                Kind::History(timeline) => _ = listing.histories.entry(timeline).or_insert(file),
            }
        }
        if listing.segments.is_empty() { Err(no_segments(dir)) } else { Ok(listing) }
    }
}

fn unlistable(dir: &Path, error: &io::Error) -> Error {
    let problem = match error.kind() {
        ErrorKind::NotFound => "does not exist",
        ErrorKind::NotADirectory => "is not a directory",
        _ => return read_error(dir, "", error),
    };
    Error::usage(format!("{} {problem}. Give a directory of WAL segments", dir.display()))
}

fn no_segments(dir: &Path) -> Error {
    let (shown, pg_wal) = (dir.display(), dir.join("pg_wal"));
    Error::usage(if pg_wal.is_dir() {
        format!("{shown} is a data directory. Its WAL is in {}: give that", pg_wal.display())
    } else {
        format!(
            "{shown} holds no WAL segments. Give a directory of files named like \
             000000010000000000000001, plain or ending in .partial, .gz, .lz4 or .zst"
        )
    })
}
