//! Reads a directory's WAL as one run of bytes.

use std::io::{self, Read};

use super::WalDir;
use super::file::{Contents, WalFile, read_error};
use crate::error::{Error, Result};
use crate::wal::Lsn;

pub struct WalReader<'a> {
    dir: &'a WalDir,
    position: Lsn,
    open: Option<OpenSegment<'a>>,
}

struct OpenSegment<'a> {
    file: &'a WalFile,
    contents: Contents,
    end: Lsn,
}

impl WalDir {
    pub fn reader(&self, from: Lsn) -> WalReader<'_> {
        WalReader { dir: self, position: from, open: None }
    }

    /// All of [`Self::expected_bytes`] in memory, or as much as comes before a gap.
    pub fn read_all(&self) -> Result<Vec<u8>> {
        self.read(self.start(), self.expected_bytes() as usize)
    }

    /// Fewer than `count` bytes only where the files end.
    pub fn read(&self, from: Lsn, count: usize) -> Result<Vec<u8>> {
        self.reader(from).take(count)
    }
}

impl<'a> WalReader<'a> {
    /// The position of the next byte.
    pub fn position(&self) -> Lsn {
        self.position
    }

    /// Reads the next bytes, never past a segment's end. Returns 0 where no file holds the next.
    pub fn fill(&mut self, buffer: &mut [u8]) -> Result<usize> {
        if let Some(finished) = self.open.take_if(|segment| segment.end == self.position) {
            self.check_end(finished)?;
        }
        if self.open.is_none() {
            self.open = self.dir.file_at(self.position).map(|file| self.enter(file)).transpose()?;
        }
        let Some(segment) = &mut self.open else { return Ok(0) };
        let (file, room) = (segment.file, buffer.len().min(segment.end - self.position));
        let read = match segment.contents.read(&mut buffer[..room]) {
            Ok(0) if room > 0 => file.check_early_end(&segment.contents).map(|()| 0),
            read => read,
        };
        let read = read.map_err(|error| self.unreadable(file, &error))?;
        self.position += read;
        Ok(read)
    }

    /// The next `count` bytes, or fewer where the files end.
    pub(super) fn take(&mut self, count: usize) -> Result<Vec<u8>> {
        let (mut bytes, mut filled) = (vec![0; count], 0);
        while filled < count
            && let read @ 1.. = self.fill(&mut bytes[filled..])?
        {
            filled += read;
        }
        bytes.truncate(filled);
        Ok(bytes)
    }

    fn enter(&self, file: &'a WalFile) -> Result<OpenSegment<'a>> {
        let size = self.dir.cluster.segment_size;
        let contents = file.open_at(size.offset(self.position));
        let contents = contents.map_err(|error| self.unreadable(file, &error))?;
        let end = size.floor(self.position) + size.bytes();
        if contents.plain_bytes.is_some_and(|length| length > size.bytes() as u64) {
            return Err(self.too_long(file, end));
        }
        Ok(OpenSegment { file, contents, end })
    }

    /// Reading on to the end of a compressed stream also checks its checksum.
    fn check_end(&self, mut segment: OpenSegment<'_>) -> Result<()> {
        match segment.contents.read(&mut [0]) {
            Ok(0) => Ok(()),
            Ok(_) => Err(self.too_long(segment.file, segment.end)),
            Err(error) => Err(self.unreadable(segment.file, &error)),
        }
    }

    fn unreadable(&self, file: &WalFile, error: &io::Error) -> Error {
        read_error(&file.path, &format!(" at {}", self.position), error)
    }

    fn too_long(&self, file: &WalFile, end: Lsn) -> Error {
        Error::permanent(format!(
            "{} is longer than a segment of {} MiB: it should end at {end}. \
             Replace it with a good copy",
            file.path.display(),
            self.dir.cluster.segment_size.bytes() >> 20
        ))
    }
}
