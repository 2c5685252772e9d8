//! Writes what a backup brings into the shadow's data directory, and passes over what is unwanted.

use std::collections::HashSet;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::wanted::{is_wanted_dir, is_wanted_file};
use crate::error::{Context, Error, Result};
use crate::shadow::Owner;
use crate::source::backup::Archive;
use crate::source::backup::files::EntryKind;
use crate::wal::Locator;

pub struct Landing<'a> {
    pub dir: &'a Path,
    pub owner: &'a Owner,
    /// Files that are wanted although their numbers are in the user range.
    pub kept: HashSet<Locator>,
}

impl Landing<'_> {
    pub fn unpack(&self, archive: Archive, tar: impl Read) -> Result<()> {
        let prefix = match archive {
            Archive::DataDirectory => String::new(),
            Archive::Tablespace(oid) => format!("pg_tblspc/{oid}/"),
        };
        // PostgreSQL writes no long names or other extensions, which would be read into memory whole.
        for entry in tar::Archive::new(tar).entries()?.raw(true) {
            let entry = entry?;
            let name = format!("{prefix}{}", String::from_utf8_lossy(&entry.path_bytes()));
            let kind = entry.header().entry_type();
            if kind.is_dir() {
                self.create_dir(&name)?;
            } else if kind.is_file() {
                self.write(&name, 0, entry.size(), entry)?;
            }
        }
        Ok(())
    }

    /// Where a path in the source's data directory lands, if it is wanted.
    pub(super) fn place(&self, name: &str, kind: EntryKind) -> Option<PathBuf> {
        let parts: Vec<_> = name.split('/').filter(|part| !["", "."].contains(part)).collect();
        let is_wanted = match kind {
            EntryKind::Directory => is_wanted_dir(&parts),
            EntryKind::File => is_wanted_file(&parts, &self.kept),
        };
        is_wanted.then(|| self.dir.join(parts.join("/")))
    }

    pub(super) fn create_dir(&self, name: &str) -> Result<()> {
        self.place(name, EntryKind::Directory).map_or(Ok(()), |path| self.owner.create_dir(&path))
    }

    /// Replaces the file from `offset` on. A gap before that, where the source's file had shrunk,
    /// is filled with zeros, as in a base backup.
    pub(super) fn write(
        &self,
        name: &str,
        offset: u64,
        length: u64,
        mut content: impl Read,
    ) -> Result<()> {
        let Some(path) = self.place(name, EntryKind::File) else { return Ok(()) };
        let mut file = self.owner.append_to(&path)?;
        let copied = file.set_len(offset).and_then(|()| io::copy(&mut content, &mut file));
        if copied.context(|| path.display())? != length {
            return Err(Error::retry(format!("the backup ends inside {name}")));
        }
        Ok(())
    }
}
