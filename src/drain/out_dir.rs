//! Writes filtered WAL to segment files.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use crate::error::{Context, Error, Result};
use crate::pump::Chunk;
use crate::source::segments::WalDir;

pub struct OutDir<'a> {
    dir: &'a Path,
    input: &'a WalDir,
    open: Option<(File, PathBuf)>,
}

impl<'a> OutDir<'a> {
    pub fn create(dir: &'a Path, input_dir: &Path, input: &'a WalDir) -> Result<Self> {
        fs::create_dir_all(dir).context(|| format!("cannot create {}", dir.display()))?;
        if dir.canonicalize()? == input_dir.canonicalize()? {
            return Err(Error::usage("--out is the input directory. Name another one"));
        }
        Ok(Self { dir, input, open: None })
    }

    pub fn write(&mut self, chunk: &Chunk) -> Result<()> {
        let size = self.input.cluster().segment_size;
        for (mut lsn, mut bytes) in chunk.filtered() {
            while !bytes.is_empty() {
                if size.offset(lsn) == 0 {
                    let path = self.dir.join(self.input.name_at(lsn));
                    let file = replace(&path, size.bytes());
                    self.open = Some((file.context(|| cannot_write(&path))?, path));
                }
                let (file, path) = self.open.as_mut().expect("WAL starts at a segment");
                let piece;
                (piece, bytes) = bytes.split_at(bytes.len().min(size.bytes() - size.offset(lsn)));
                file.write_all(piece).context(|| cannot_write(path))?;
                lsn += piece.len();
            }
        }
        Ok(())
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// A new file of zeros, which is how WAL ends. The old one may be a link to the input.
fn replace(path: &Path, bytes: usize) -> std::io::Result<File> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    let file = File::create_new(path)?;
    file.set_len(bytes as u64)?;
    Ok(file)
}
