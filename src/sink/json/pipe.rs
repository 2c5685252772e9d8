//! A pipe, socket or device: nothing can be taken back, and lines wait in it for their reader.

use std::fs::{File, FileType};
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileTypeExt;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

pub(super) struct Pipe {
    file: File,
    file_type: FileType,
    written_bytes: AtomicU64,
}

impl Pipe {
    pub fn new(file: File) -> io::Result<Self> {
        Ok(Self { file_type: file.metadata()?.file_type(), file, written_bytes: 0.into() })
    }

    pub fn write(&self, bytes: &[u8]) -> io::Result<()> {
        (&self.file).write_all(bytes)?;
        self.written_bytes.fetch_add(bytes.len() as u64, SeqCst);
        Ok(())
    }

    pub fn written_bytes(&self) -> u64 {
        self.written_bytes.load(SeqCst)
    }

    /// Whether the first `bytes` are out of our hands: read by the other end or, where the shell
    /// has put a file behind stdout, on disk. Fails with a broken pipe if they never will be.
    pub fn has_delivered(&self, bytes: u64) -> io::Result<bool> {
        if self.file_type.is_file() {
            return self.file.sync_data().map(|()| true);
        }
        // In this order, a write or a close in between can only make the reader seem slower.
        let written = self.written_bytes();
        let is_taken = written.saturating_sub(self.unread_bytes()?) >= bytes;
        match self.has_lost_reader()? {
            // A socket discards what its reader had not taken.
            true if !is_taken || self.file_type.is_socket() => Err(ErrorKind::BrokenPipe.into()),
            _ => Ok(is_taken),
        }
    }

    /// For a socket this includes the kernel's overhead, so it is too high until it is zero.
    fn unread_bytes(&self) -> io::Result<u64> {
        let request = match self.file_type {
            it if it.is_fifo() => libc::FIONREAD,
            it if it.is_socket() => libc::TIOCOUTQ,
            _ => return Ok(0),
        };
        let mut count: libc::c_int = 0;
        // SAFETY: the descriptor is open, and both requests write one `int` through the pointer.
        nix::Error::result(unsafe { libc::ioctl(self.file.as_raw_fd(), request, &mut count) })?;
        Ok(count.unsigned_abs().into())
    }

    fn has_lost_reader(&self) -> io::Result<bool> {
        // Errors and hang-ups are reported without being asked for.
        Ok(poll(&mut [PollFd::new(self.file.as_fd(), PollFlags::empty())], PollTimeout::ZERO)? > 0)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn only_what_was_read_counts_as_delivered() {
        let (fifo, socket) = (io::pipe().unwrap(), UnixStream::pair().unwrap());
        let ends: [(OwnedFd, OwnedFd); 2] =
            [(fifo.0.into(), fifo.1.into()), (socket.0.into(), socket.1.into())];
        for (reader, writer) in ends {
            let (mut reader, pipe) = (File::from(reader), Pipe::new(writer.into()).unwrap());
            pipe.write(b"one\n").unwrap();
            assert!(!pipe.has_delivered(4).unwrap());
            reader.read_exact(&mut [0; 4]).unwrap();
            assert!(pipe.has_delivered(4).unwrap());
            pipe.write(b"two\n").unwrap();
            assert!(!pipe.has_delivered(8).unwrap());
            drop(reader);
            assert!(!pipe.has_delivered(8).unwrap_or(false));
        }
    }
}
