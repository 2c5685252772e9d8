//! The captured WAL in `fixtures/`.

use std::fs;
use std::path::{Path, PathBuf};

use walpump::wal::Major;

use super::Scratch;

/// The compressed segments, as committed. Never write here.
pub fn fixture_dir(major: Major) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("fixtures/pg{major}"))
}

/// A directory of the fixture's plain segments, for `pg_waldump` or to be damaged.
pub fn unpack_fixture(major: Major) -> Scratch {
    let dir = Scratch::new();
    for packed in files_in(&fixture_dir(major)) {
        let segment = zstd::decode_all(fs::File::open(&packed).unwrap()).unwrap();
        fs::write(dir.join(packed.file_stem().unwrap()), segment).unwrap();
    }
    dir
}

/// The files in `dir`, sorted by name.
pub fn files_in(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> = paths.filter(|path| path.is_file()).collect();
    files.sort();
    files
}
