//! A file that holds each line once, through crashes and rotation.

use std::ffi::OsString;
use std::fs::{self, File, Metadata, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::stored::{self, Format};

const TAIL_BYTES: u64 = 4096;
const SWITCHES: Format = Format { name: "rotation note", version: 1 };
/// Far more than can happen between two saved barriers.
const KEPT_SWITCHES: usize = 64;

/// Where a barrier left the output.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Position {
    path: OsString,
    /// When this run of files began, which tells it from any other at the same path.
    series: SystemTime,
    /// How many times the series has switched files.
    generation: u64,
    end: FileEnd,
}

/// A file, and a length that it had.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct FileEnd {
    identity: FileIdentity,
    length: u64,
    /// Of the bytes just before `length`.
    tail_crc: u32,
}

/// An inode number is reused as soon as its file is deleted. Device numbers change with a reboot.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct FileIdentity {
    inode: u64,
    created: Option<SystemTime>,
}

impl FileIdentity {
    fn of(metadata: &Metadata) -> Self {
        Self { inode: metadata.ino(), created: metadata.created().ok() }
    }
}

impl FileEnd {
    fn at_end(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let (identity, length) = (FileIdentity::of(&metadata), metadata.len());
        Ok(Self { identity, length, tail_crc: tail_crc(file, length)? })
    }

    /// Whether the file is the marked one or a copy of it, and still has what it had then.
    fn is_in(&self, file: &File) -> io::Result<bool> {
        let metadata = file.metadata()?;
        Ok(match self.length {
            0 => FileIdentity::of(&metadata) == self.identity,
            length => metadata.len() >= length && tail_crc(file, length)? == self.tail_crc,
        })
    }

    /// Cuts the marked file back, if it is still in this directory under any name.
    fn cut_back_in(&self, directory: &Path) -> io::Result<()> {
        if self.length == 0 && self.identity.created.is_none() {
            // Nothing would tell it from a stranger's file that has its inode now.
            return Ok(());
        }
        for entry in fs::read_dir(directory)? {
            let path = entry?.path();
            let Ok(metadata) = fs::metadata(&path) else { continue };
            if FileIdentity::of(&metadata) == self.identity && metadata.len() > self.length {
                let file = File::options().read(true).write(true).open(path)?;
                if self.is_in(&file)? {
                    cut(&file, self.length)?;
                }
            }
        }
        Ok(())
    }
}

fn tail_crc(file: &File, length: u64) -> io::Result<u32> {
    let mut tail = vec![0; length.min(TAIL_BYTES) as usize];
    file.read_exact_at(&mut tail, length.saturating_sub(TAIL_BYTES))?;
    Ok(crc_fast::crc32_iscsi(&tail))
}

fn cut(file: &File, length: u64) -> io::Result<()> {
    file.set_len(length)?;
    file.sync_data()
}

pub(super) struct OutputFile {
    path: PathBuf,
    file: Arc<File>,
    /// What the file's length must be, unless someone else has changed it.
    length: u64,
    series: SystemTime,
    /// Where this process began each file that it switched to.
    switches: Vec<Position>,
    generation: u64,
}

impl OutputFile {
    /// Also says whether the file goes on from `saved`, and so has the lines from before it.
    pub fn open(path: &Path, saved: Option<Position>) -> Result<(Self, bool)> {
        let path = std::path::absolute(path)?;
        let path = fs::canonicalize(directory(&path))?.join(path.file_name().unwrap_or_default());
        let file = open_locked(&path)?;
        let mut resumed = None;
        if let Some(saved) = saved.filter(|saved| saved.path == path) {
            // All that was written after the barrier is about to come again, wherever it went.
            let switches: Vec<Position> = SWITCHES.load(&note_path(&path))?.unwrap_or_default();
            let is_later = |switch: &&Position| {
                switch.series == saved.series && switch.generation > saved.generation
            };
            for position in switches.iter().filter(is_later).rev() {
                position.cut_back(&path, &file)?;
            }
            resumed = saved.cut_back(&path, &file)?.then_some((saved.series, saved.generation));
            if !switches.is_empty() {
                fs::remove_file(note_path(&path))?;
            }
        }
        let length = whole_lines_length(&file)?;
        let (series, generation) = resumed.unwrap_or((SystemTime::now(), 0));
        let (file, switches) = (Arc::new(file), Vec::new());
        Ok((Self { path, file, length, series, switches, generation }, resumed.is_some()))
    }

    pub fn file(&self) -> &Arc<File> {
        &self.file
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let before = self.length;
        self.length += bytes.len() as u64;
        self.file.write_all(bytes).inspect_err(|_| {
            // A full disk must not leave half a line. If this fails too, the next start cuts it.
            if self.file.metadata().is_ok_and(|metadata| metadata.len() > before) {
                self.file.set_len(before).ok();
            }
        })
    }

    /// Removes the last `bytes` that were written.
    pub fn take_back(&mut self, bytes: u64) -> io::Result<()> {
        self.length -= bytes;
        self.file.set_len(self.file.metadata()?.len().saturating_sub(bytes))
    }

    /// Switches files if this one was rotated, and says whether the lines so far are out of sight.
    pub fn follow_rotation(&mut self) -> Result<bool> {
        let open = self.file.metadata()?;
        let is_moved = match fs::metadata(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => true,
            at_path => at_path.map(|at| (at.dev(), at.ino()) != (open.dev(), open.ino()))?,
        };
        if !is_moved {
            let was_emptied = open.len() < self.length;
            self.length = open.len();
            return Ok(was_emptied);
        }
        self.file.sync_data()?;
        let file = open_locked(&self.path)?;
        self.length = whole_lines_length(&file)?;
        self.file.unlock()?;
        self.file = Arc::new(file);
        self.generation += 1;
        // Until this barrier is saved, only the note tells a restart that the new file is ours.
        self.switches.drain(..self.switches.len().saturating_sub(KEPT_SWITCHES));
        self.switches.push(self.position()?);
        SWITCHES.save(&note_path(&self.path), &self.switches)?;
        Ok(true)
    }

    pub fn position(&self) -> io::Result<Position> {
        let (series, generation) = (self.series, self.generation);
        let end = FileEnd::at_end(&self.file)?;
        Ok(Position { path: self.path.clone().into(), series, generation, end })
    }
}

impl Drop for OutputFile {
    fn drop(&mut self) {
        // A barrier may keep the file open for longer. Closing it unlocks it in any case.
        self.file.unlock().ok();
    }
}

impl Position {
    /// The length that the file had here, unless it is another or has been edited.
    pub fn length_of(&self, file: &File) -> io::Result<Option<u64>> {
        Ok(self.end.is_in(file)?.then_some(self.end.length))
    }

    /// Removes what was written after this. True if the file at the path was the one to cut.
    fn cut_back(&self, path: &Path, at_path: &File) -> io::Result<bool> {
        let is_at_path = self.end.is_in(at_path)?;
        match is_at_path {
            true => cut(at_path, self.end.length)?,
            false => self.end.cut_back_in(directory(path))?,
        }
        Ok(is_at_path)
    }
}

fn directory(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn note_path(path: &Path) -> PathBuf {
    let mut name = OsString::from(".");
    name.extend([path.file_name().unwrap_or_default(), ".rotated".as_ref()]);
    path.with_file_name(name)
}

fn open_locked(path: &Path) -> Result<File> {
    let file = File::options().read(true).append(true).create(true).open(path)?;
    file.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => {
            Error::retry("another process is writing it. Stop that one, or choose another --sink")
        }
        TryLockError::Error(error) => error.into(),
    })?;
    stored::sync_parent(path)?;
    Ok(file)
}

/// Fails where opening the file would, but leaves it as it is.
pub(super) fn check_is_free(path: &Path) -> Result<()> {
    match path.is_file() {
        true => whole_lines_length(&open_locked(path)?).map(drop),
        false => Ok(()),
    }
}

fn whole_lines_length(file: &File) -> Result<u64> {
    let length = file.metadata()?.len();
    let mut last = *b"\n";
    if length > 0 {
        file.read_exact_at(&mut last, length - 1)?;
    }
    match &last {
        b"\n" => Ok(length),
        _ => Err(Error::usage(
            "its last line is unfinished, and appending would join two lines. Remove that line, \
             move the file away or choose another --sink",
        )),
    }
}
