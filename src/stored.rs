//! How values are kept in files: a magic line with a format version, then checksummed frames.
//!
//! Every released version can be read. A field that came later is marked with [`since`].

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};

use crate::delta::Delta;
use crate::error::{Context, Error, Result};
use crate::failpoint;

/// A frame's length, a CRC of the length, and a CRC of the body.
const FRAME_HEADER_BYTES: usize = 12;
/// No magic line is longer.
const MOST_HEADER_BYTES: u64 = 64;
/// A journal's deltas may take this much room, however small its value is.
const LEAST_ROOM_FOR_DELTAS: u64 = 64 << 10;

/// For a damaged file that has the sinks, their rules or the slot.
pub const RESTORE_OR_REMOVE: &str = "Restore the state directory. `walpump resync` needs this too, \
    so without a backup run `walpump remove` and start afresh";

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
        in_version(self.version, || take_frame(&mut self.rest))
    }

    /// Reads what a [`Journal`] has written. A torn delta is one whose save has not returned.
    pub fn take_journal<T: DeserializeOwned + Delta>(&mut self) -> Result<T, BadFrame> {
        let mut value: T = self.take()?;
        loop {
            let delta: Vec<u8> = match self.take() {
                Err(BadFrame::Torn) => return Ok(value),
                delta => delta?,
            };
            in_version(self.version, || value.apply(&mut &delta[..])).ok_or(BadFrame::Damaged)?;
        }
    }
}

fn in_version<T>(version: u32, read: impl FnOnce() -> T) -> T {
    READING.set(version);
    let value = read();
    READING.set(u32::MAX);
    value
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

/// Like [`since`], for a field that is no longer written: versions `FROM..UNTIL` have it.
pub fn between<'de, const FROM: u32, const UNTIL: u32, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    if (FROM..UNTIL).contains(&READING.get()) {
        T::deserialize(deserializer)
    } else {
        Ok(T::default())
    }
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
        self.open_or(path, bytes, RESTORE_OR_REMOVE)
    }

    /// The same, with another `remedy` for damage.
    pub fn open_or<'a>(self, path: &Path, bytes: &'a [u8], remedy: &str) -> Result<Frames<'a>> {
        let (name, path) = (self.name, path.display());
        let frames = |version| {
            let rest = bytes.strip_prefix(Self { version, ..self }.header().as_slice())?;
            Some(Frames { version, rest })
        };
        (1..=self.version).find_map(frames).ok_or_else(|| {
            Error::permanent(match self.is_kind_of(bytes) {
                true => format!("{path} was written by a newer walpump. Upgrade this one"),
                false => format!(
                    "{path} is damaged, or is not walpump's `{name}` file. Check the path. {remedy}"
                ),
            })
        })
    }

    /// Replaces a file of one value, atomically and durably.
    pub fn save(self, path: &Path, value: &impl Serialize) -> Result<()> {
        replace(path, &self.encode(value)).context(|| format!("cannot write {}", path.display()))
    }

    /// The bytes of a file of one value.
    pub fn encode(self, value: &impl Serialize) -> Vec<u8> {
        let mut bytes = self.header();
        append_frame(&mut bytes, value);
        bytes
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
            Error::permanent(format!("{} is damaged. {RESTORE_OR_REMOVE}", path.display()))
        })
    }
}

/// Writes a file of one value that changes often, and little each time: the value, then its deltas.
///
/// Once they outweigh the value, the file is replaced. So a change costs at most about twice its size.
pub struct Journal {
    format: Format,
    path: PathBuf,
    /// The file's length as this has left it, and the length that it may grow to.
    bytes: u64,
    most_bytes: u64,
}

impl Journal {
    /// Its first save replaces the file, which may be of an older version or have a torn end.
    pub fn new(format: Format, path: PathBuf) -> Self {
        Self { format, path, bytes: 0, most_bytes: 0 }
    }

    /// Makes the next save replace the file.
    pub fn start_over(&mut self) {
        self.most_bytes = 0;
    }

    /// `old` is the last value that was saved. After a crash the file has either that or `new`.
    pub fn save<T: Serialize + Delta>(&mut self, old: &T, new: &T) -> Result<()> {
        let (mut delta, mut frame) = (Vec::new(), Vec::new());
        new.write(old, &mut delta);
        append_frame(&mut frame, &delta);
        // A write that fails leaves the file unknown, so nothing is appended after one.
        let most_bytes = std::mem::take(&mut self.most_bytes);
        let file = File::options().append(true).open(&self.path).ok().filter(|file| {
            self.bytes + frame.len() as u64 <= most_bytes
                && file.metadata().is_ok_and(|it| it.len() == self.bytes)
        });
        let written = match file {
            Some(file) => self.append(file, &frame).map(|()| self.most_bytes = most_bytes),
            None => self.replace(new),
        };
        written.context(|| format!("cannot write {}", self.path.display()))
    }

    fn append(&mut self, mut file: File, frame: &[u8]) -> io::Result<()> {
        file.write_all(frame)?;
        failpoint::reach(format_args!("{} appended", self.format.name));
        self.bytes += frame.len() as u64;
        file.sync_data()
    }

    fn replace(&mut self, value: &impl Serialize) -> io::Result<()> {
        let bytes = self.format.encode(value);
        replace(&self.path, &bytes)?;
        self.bytes = bytes.len() as u64;
        self.most_bytes = self.bytes + self.bytes.max(LEAST_ROOM_FOR_DELTAS);
        Ok(())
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
    use imbl::OrdMap;

    use super::*;

    #[test]
    fn a_journal_has_its_last_whole_value_wherever_it_is_cut_and_stays_small() {
        let (dir, format) = (tempfile::tempdir().unwrap(), Format { name: "test", version: 1 });
        let path = dir.path().join("journal");
        let read = |bytes: &[u8]| format.open(&path, bytes).unwrap().take_journal::<OrdMap<_, _>>();
        let (mut journal, mut old) = (Journal::new(format, path.clone()), OrdMap::new());
        let (mut length, mut replacements) = (usize::MAX, 0);
        for round in 0..200u8 {
            let new = old.update(round % 7, vec![round; 1000]);
            journal.save(&old, &new).unwrap();
            let mut bytes = fs::read(&path).unwrap();
            assert!(read(&bytes).is_ok_and(|it| it == new));
            assert!(bytes.len() < 80_000);
            replacements += usize::from(bytes.len() < length);
            for cut in (length..bytes.len()).step_by(301) {
                assert!(read(&bytes[..cut]).is_ok_and(|it| it == old));
            }
            (old, length) = (new, bytes.len());
            bytes[length - 500] ^= 1;
            assert!(round == 0 || matches!(read(&bytes), Err(BadFrame::Damaged)));
        }
        assert_eq!(replacements, 4);
    }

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
