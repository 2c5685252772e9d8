//! Where lines of JSON are written: a stream, a file or nowhere.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::file::{OutputFile, Position};
use crate::error::{Context, Error, Result};
use crate::failpoint;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Stdout,
    /// A FIFO or a device is written like stdout.
    File(PathBuf),
    /// Lines are encoded, then discarded.
    Null,
}

pub(super) struct Output {
    /// For errors.
    name: String,
    kind: Kind,
}

enum Kind {
    /// Nothing can be taken back.
    Stream(Arc<File>),
    File(OutputFile),
    Null,
}

impl Output {
    /// Also says whether a reader has seen the lines from before `saved`.
    pub fn open(target: &Target, saved: Option<Position>) -> Result<(Self, bool)> {
        let name = match target {
            Target::File(path) => path.display().to_string(),
            Target::Stdout | Target::Null => "stdout".into(),
        };
        let (kind, is_resumed) =
            Kind::open(target, saved).context(|| format!("cannot open {name}"))?;
        Ok((Self { name, kind }, is_resumed))
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let written = match &mut self.kind {
            Kind::Stream(stream) => stream.write_all(bytes),
            Kind::File(file) => file.write(bytes),
            Kind::Null => Ok(()),
        };
        if !bytes.is_empty() {
            failpoint::reach("sink written");
        }
        match written {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                Err(Error::closed_pipe(&self.name))
            }
            written => written.context(|| format!("cannot write {}", self.name)),
        }
    }

    /// Removes the last `bytes` that were written, where that can be done.
    pub fn take_back(&mut self, bytes: u64) -> Result<()> {
        let Kind::File(file) = &mut self.kind else { return Ok(()) };
        file.take_back(bytes).context(|| format!("cannot cut {}", self.name))
    }

    /// Where a file stands, and whether rotation has taken its earlier lines away.
    pub fn barrier(&mut self) -> Result<(Option<Position>, bool)> {
        let Kind::File(file) = &mut self.kind else { return Ok((None, false)) };
        (file.follow_rotation().and_then(|is_rotated| Ok((Some(file.position()?), is_rotated))))
            .context(|| format!("cannot go on writing {}", self.name))
    }

    /// Makes what has been written durable, on any thread.
    pub fn syncer(&self) -> Box<dyn FnMut() -> Result<bool> + Send> {
        let name = self.name.clone();
        let file = match &self.kind {
            // The shell may have put a file behind stdout.
            Kind::Stream(stream) => {
                stream.metadata().is_ok_and(|metadata| metadata.is_file()).then(|| stream.clone())
            }
            Kind::File(file) => Some(file.file().clone()),
            Kind::Null => None,
        };
        Box::new(move || {
            let synced = file.as_deref().map_or(Ok(()), File::sync_data);
            failpoint::reach("sink synced");
            synced.map(|()| true).context(|| format!("cannot sync {name}"))
        })
    }
}

impl Kind {
    fn open(target: &Target, saved: Option<Position>) -> Result<(Self, bool)> {
        let stream = match target {
            Target::Null => return Ok((Self::Null, false)),
            Target::File(path) if !is_stream(path) => {
                let (file, is_resumed) = OutputFile::open(path, saved)?;
                return Ok((Self::File(file), is_resumed));
            }
            // Stdout may be a socket, which cannot be opened by name.
            Target::File(path) if path != "/dev/stdout" => {
                File::options().append(true).open(path)?
            }
            Target::File(_) | Target::Stdout => io::stdout().as_fd().try_clone_to_owned()?.into(),
        };
        Ok((Self::Stream(Arc::new(stream)), false))
    }
}

/// A name for a descriptor is a stream even if a file is behind it, as the file is not ours to cut.
fn is_stream(path: &Path) -> bool {
    ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"].iter().any(|name| path.starts_with(name))
        || fs::metadata(path).is_ok_and(|metadata| !metadata.is_file())
}
