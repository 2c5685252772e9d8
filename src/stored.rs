//! How values are kept in files: a magic line with a format version, then checksummed frames.
//!
//! Every released version can be read. A field that came later is marked with [`since`].

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};

use crate::error::{Context, Error, Result};
use crate::failpoint;

/// A frame's length, a CRC of the length, and a CRC of the body.
const FRAME_HEADER_BYTES: usize = 12;
/// No magic line is longer.
const MOST_HEADER_BYTES: u64 = 64;

thread_local! {
    /// The version of the frame that is being read. serde has no other way to tell a field.
    static READING: Cell<u32> = const { Cell::new(u32::MAX) };
}

/// What a file holds, and the version of its layout that this build writes.
#[derive(Clone, Copy)]
pub struct Format {
    pub name: &'static str,
    pub version: u32,
}

pub enum BadFrame {
    /// The bytes end, or turn to zeros, inside it: a write that a crash cut short.
    Torn,
    Damaged,
}

/// What follows a magic line.
pub struct Frames<'a> {
    pub version: u32,
    pub rest: &'a [u8],
}

impl Frames<'_> {
    /// Reads the next frame in the layout of its version.
    pub fn take<T: DeserializeOwned>(&mut self) -> Result<T, BadFrame> {
        READING.set(self.version);
        let value = take_frame(&mut self.rest);
        READING.set(u32::MAX);
        value
    }
}

/// For `#[serde(deserialize_with = "since::<2, _, _>")]`: older versions lack the field, and read
/// as its default.
pub fn since<'de, const VERSION: u32, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    if READING.get() < VERSION { Ok(T::default()) } else { T::deserialize(deserializer) }
}

impl Format {
    pub fn header(self) -> Vec<u8> {
        format!("walpump {} {}\n", self.name, self.version).into_bytes()
    }

    /// Whether the bytes are of this format, in any version.
    pub fn is_kind_of(self, bytes: &[u8]) -> bool {
        bytes.starts_with(format!("walpump {} ", self.name).as_bytes())
    }

    /// Reads no further than a wrong header, as a file that was named by mistake may be huge.
    pub fn read(self, path: &Path) -> io::Result<Vec<u8>> {
        let (mut file, mut bytes) = (File::open(path)?, Vec::new());
        (&file).take(MOST_HEADER_BYTES).read_to_end(&mut bytes)?;
        if self.is_kind_of(&bytes) {
            file.read_to_end(&mut bytes)?;
        }
        Ok(bytes)
    }

    /// The frames that follow the header, in this version or an older one.
    pub fn open<'a>(self, path: &Path, bytes: &'a [u8]) -> Result<Frames<'a>> {
        let (name, path) = (self.name, path.display());
        let frames = |version| {
            let rest = bytes.strip_prefix(Self { version, ..self }.header().as_slice())?;
            Some(Frames { version, rest })
        };
        (1..=self.version).find_map(frames).ok_or_else(|| {
            Error::permanent(match self.is_kind_of(bytes) {
                true => format!("{path} was written by a newer walpump. Upgrade this one"),
                false => format!(
                    "{path} is damaged, or is not walpump's `{name}` file. Check the path, or restore \
                     the state directory, or run `walpump remove` and start afresh"),
            })
        })
    }

    /// Replaces a file of one value, atomically and durably.
    pub fn save(self, path: &Path, value: &impl Serialize) -> Result<()> {
        let mut bytes = self.header();
        append_frame(&mut bytes, value);
        replace(path, &bytes).context(|| format!("cannot write {}", path.display()))
    }

    /// Reads a file of one value, if it exists.
    pub fn load<T: DeserializeOwned>(self, path: &Path) -> Result<Option<T>> {
        self.load_with(path, |frames| frames.take())
    }

    /// The same, where versions differ by more than added fields.
    pub fn load_with<T>(
        self,
        path: &Path,
        take: impl FnOnce(&mut Frames<'_>) -> Result<T, BadFrame>,
    ) -> Result<Option<T>> {
        let bytes = match self.read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => read.context(|| format!("cannot read {}", path.display()))?,
        };
        take(&mut self.open(path, &bytes)?).map(Some).map_err(|_| {
            Error::permanent(format!(
                "{} is damaged. Restore the state directory, or run `walpump remove` and start afresh",
                path.display()
            ))
        })
    }
}

pub fn append_frame(out: &mut Vec<u8>, value: &impl Serialize) {
    let body = postcard::to_stdvec(value).expect("stored values are plain data");
    let length = u32::try_from(body.len()).expect("a stored value is under 4 GiB").to_le_bytes();
    out.extend(length);
    out.extend(crc_fast::crc32_iscsi(&length).to_le_bytes());
    out.extend(crc_fast::crc32_iscsi(&body).to_le_bytes());
    out.extend(body);
}

/// Takes the first frame off `bytes`. After an error they are as they were.
pub fn take_frame<T: DeserializeOwned>(bytes: &mut &[u8]) -> Result<T, BadFrame> {
    let (header, rest) = bytes.split_first_chunk::<FRAME_HEADER_BYTES>().ok_or(BadFrame::Torn)?;
    let word = |index: usize| u32::from_le_bytes(header.as_chunks().0[index]);
    let fault = |from: usize| match bytes[from..].iter().all(|&byte| byte == 0) {
        true => BadFrame::Torn,
        false => BadFrame::Damaged,
    };
    if crc_fast::crc32_iscsi(&header[..4]) != word(1) {
        return Err(fault(7));
    }
    let (body, rest) = rest.split_at_checked(word(0) as usize).ok_or(BadFrame::Torn)?;
    if crc_fast::crc32_iscsi(body) != word(2) {
        return Err(fault(FRAME_HEADER_BYTES + body.len() - 1));
    }
    let value = postcard::from_bytes(body).map_err(|_| BadFrame::Damaged)?;
    *bytes = rest;
    Ok(value)
}

/// After a crash the file has either its old content or the new.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = path.with_added_extension("new");
    let mut file = File::create(&draft)?;
    file.write_all(bytes)?;
    file.sync_data()?;
    let name = path.file_name().unwrap_or_default().display();
    failpoint::reach(format_args!("{name} drafted"));
    fs::rename(&draft, path)?;
    failpoint::reach(format_args!("{name} renamed"));
    sync_parent(path)
}

/// Makes the file's name durable.
pub fn sync_parent(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    File::open(path.parent().unwrap_or(&path))?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Grown(u8, #[serde(deserialize_with = "since::<2, _, _>")] Vec<u8>, u8);

    #[test]
    fn older_versions_are_read_and_newer_ones_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let [first, second] = [1, 2].map(|version| Format { name: "test", version });
        first.save(file.path(), &(7u8, 9u8)).unwrap();
        assert_eq!(second.load(file.path()).unwrap(), Some(Grown(7, vec![], 9)));
        second.save(file.path(), &Grown(7, vec![8], 9)).unwrap();
        assert_eq!(second.load(file.path()).unwrap(), Some(Grown(7, vec![8], 9)));
        assert!(first.load::<Grown>(file.path()).unwrap_err().to_string().contains("newer"));
    }
}
