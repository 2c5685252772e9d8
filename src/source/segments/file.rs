//! One file in a WAL directory: what its name says, and its bytes once decompressed.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::wal::{SegmentName, Timeline};

const INPUT_BUFFER_BYTES: usize = 64 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Compression {
    Gzip,
    Lz4,
    Zstd,
}

impl Compression {
    fn from_suffix(suffix: &str) -> Option<Self> {
        match suffix {
            "gz" => Some(Self::Gzip),
            "lz4" => Some(Self::Lz4),
            "zst" | "zstd" => Some(Self::Zstd),
            _ => None,
        }
    }

    /// An `archive_command` may compress without adding a suffix. No WAL starts with these bytes.
    fn from_magic(magic: [u8; 4]) -> Option<Self> {
        match magic {
            [0x1F, 0x8B, ..] => Some(Self::Gzip),
            [0x04, 0x22, 0x4D, 0x18] => Some(Self::Lz4),
            [0x28, 0xB5, 0x2F, 0xFD] => Some(Self::Zstd),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Segment(SegmentName),
    History(Timeline),
}

#[derive(Debug)]
pub struct WalFile {
    pub path: PathBuf,
    pub kind: Kind,
    pub partial: bool,
    compression: Option<Compression>,
}

impl WalFile {
    /// `None` unless the name is that of a segment or a timeline history.
    pub fn named(path: PathBuf) -> Option<Self> {
        let mut parts = path.file_name()?.to_str()?.split('.').peekable();
        let stem = parts.next()?;
        let kind = match parts.next_if_eq(&"history") {
            Some(_) => Kind::History(Timeline(u32::from_str_radix(stem, 16).ok()?)),
            None => Kind::Segment(SegmentName::parse(stem)?),
        };
        // pg_receivewal writes .gz.partial, and an archive holds .partial.gz after a promotion.
        let (mut partial, mut compression) = (false, None);
        for suffix in parts {
            match suffix {
                "partial" => partial = true,
                _ => compression = Some(Compression::from_suffix(suffix)?),
            }
        }
        Some(Self { path, kind, partial, compression })
    }

    /// The decompressed bytes from `offset` on.
    pub fn open_at(&self, offset: usize) -> io::Result<Contents> {
        let mut file = File::open(&self.path)?;
        let mut magic = [0; 4];
        file.read_at(&mut magic, 0)?;
        let Some(compression) = self.compression.or(Compression::from_magic(magic)) else {
            file.seek(SeekFrom::Start(offset as u64))?;
            let plain_bytes = Some(file.metadata()?.len());
            return Ok(Contents { bytes: Box::new(file), plain_bytes });
        };
        let input = BufReader::with_capacity(INPUT_BUFFER_BYTES, file);
        let bytes: Box<dyn Read + Send> = match compression {
            Compression::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
            Compression::Lz4 => Box::new(Lz4Frames(lz4_flex::frame::FrameDecoder::new(input))),
            Compression::Zstd => Box::new(zstd::Decoder::with_buffer(input)?),
        };
        let mut contents = Contents { bytes, plain_bytes: None };
        io::copy(&mut contents.by_ref().take(offset as u64), &mut io::sink())?;
        Ok(contents)
    }

    /// Call this when `contents` ends before its segment does. Only whole segments are compressed
    /// under their final names, so such a file has lost WAL.
    pub fn check_early_end(&self, contents: &Contents) -> io::Result<()> {
        match self.partial || contents.plain_bytes.is_some() {
            true => Ok(()),
            false => Err(io::Error::other("it ends before its segment does")),
        }
    }

    /// At most `limit` bytes from the start.
    pub fn prefix(&self, limit: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open_at(0)
            .and_then(|contents| contents.take(limit as u64).read_to_end(&mut bytes))
            .map_err(|error| read_error(&self.path, "", &error))?;
        Ok(bytes)
    }

    /// The length without trailing zeros.
    pub fn written_bytes(&self) -> io::Result<usize> {
        let mut contents = BufReader::with_capacity(INPUT_BUFFER_BYTES, self.open_at(0)?);
        let (mut offset, mut written) = (0, 0);
        while let chunk @ [_, ..] = contents.fill_buf()? {
            let length = chunk.len();
            if let Some(last) = chunk.iter().rposition(|&byte| byte != 0) {
                written = offset + last + 1;
            }
            offset += length;
            contents.consume(length);
        }
        if offset == 0 {
            self.check_early_end(contents.get_ref())?;
        }
        Ok(written)
    }
}

/// A file's bytes. A compressed stream that was cut short simply ends, as a plain file would.
pub struct Contents {
    bytes: Box<dyn Read + Send>,
    /// The file's length, if it is not compressed.
    pub plain_bytes: Option<u64>,
}

impl Read for Contents {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.bytes.read(buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                    self.bytes = Box::new(io::empty());
                }
                result => return result,
            }
        }
    }
}

/// Reads on past the end of a frame, where the library's decoder reports an end of file.
struct Lz4Frames(lz4_flex::frame::FrameDecoder<BufReader<File>>);

impl Read for Lz4Frames {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let read = self.0.read(buffer)?;
            if read > 0 || buffer.is_empty() || self.0.get_mut().fill_buf()?.is_empty() {
                return Ok(read);
            }
        }
    }
}

/// Explains a failure to read `path`. `place` is empty, or says where, as in " at 0/16B3748".
pub fn read_error(path: &Path, place: &str, error: &io::Error) -> Error {
    let failure = format!("cannot read {}{place}: {error}", path.display());
    if error.raw_os_error().is_none() {
        return Error::permanent(format!(
            "{failure}. The compressed file is damaged: replace it with a good copy"
        ));
    }
    match error.kind() {
        ErrorKind::PermissionDenied => {
            Error::usage(format!("{failure}. Run walpump as a user who can read it"))
        }
        ErrorKind::NotFound => Error::retry(format!(
            "{failure}. It was renamed or removed meanwhile: run again, or work on a copy"
        )),
        _ => Error::retry(format!("{failure}. Check the storage and run again")),
    }
}
