//! A base backup as a series of tar streams. What to keep of them is the caller's choice.
//! [`files`] is the cheaper way, for a role that has the [`grants`].

pub mod files;
pub mod grants;

use std::io::{self, Cursor, Read};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use super::session;
use crate::error::Result;
use crate::pgwire::{ConnInfo, Connection, Reply};
use crate::wal::{Lsn, Oid, Timeline};

/// Checksums go unverified so that damage in a user table, which we discard, does not stop us.
const COMMAND: &str = "BASE_BACKUP (LABEL 'walpump', PROGRESS, CHECKPOINT 'fast', WAIT false, \
                       MANIFEST 'no', VERIFY_CHECKSUMS false)";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Archive {
    DataDirectory,
    Tablespace(Oid),
}

/// Reading yields the tar stream of the archive that [`Self::next_archive`] last named.
pub struct BaseBackup<'a> {
    pub start: Lsn,
    pub timeline: Timeline,
    pub estimated_bytes: u64,
    connection: Connection,
    keep_going: &'a dyn Fn() -> bool,
    unread: Cursor<Vec<u8>>,
    position: Position,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Position {
    Inside,
    Before(Archive),
    End,
}

impl<'a> BaseBackup<'a> {
    /// Returns once the source has done the backup's checkpoint.
    pub fn start(source: &ConnInfo, keep_going: &'a dyn Fn() -> bool) -> Result<Self> {
        // The caller may leave the stream unread for a while.
        let patient = (source.clone().with_setting("wal_sender_timeout", "0"))
            .with_setting("tcp_user_timeout", "0");
        let mut connection = Connection::open_replication(&patient)?;
        connection.send(COMMAND)?;
        let rows = session::rows(&mut connection, keep_going)?;
        let (position, tablespaces) = rows.split_first().ok_or_else(session::unexpected_answer)?;
        let kib = tablespaces.iter().filter_map(|row| row.get(2).ok()).fold(0, u64::saturating_add);
        Ok(Self {
            start: position.get(0)?,
            timeline: position.get(1)?,
            estimated_bytes: kib.saturating_mul(1024),
            connection,
            keep_going,
            unread: Cursor::default(),
            position: Position::Inside,
        })
    }

    /// Leaves the stream unread during `work`, and abandons the backup if that outlasts `patience`.
    ///
    /// DROP DATABASE waits for a walsender that cannot send, and `work` may wait for that DROP.
    pub fn pause_for<T>(self, patience: Duration, work: impl FnOnce() -> T) -> (Option<Self>, T) {
        let (connection, (working, done)) = (self.connection, mpsc::channel::<()>());
        let keeper = thread::spawn(move || {
            (done.recv_timeout(patience) != Err(RecvTimeoutError::Timeout)).then_some(connection)
        });
        let outcome = work();
        drop(working);
        let kept = keeper.join().expect("the thread only waits");
        (kept.map(|connection| Self { connection, ..self }), outcome)
    }

    /// Skips what is left of the current archive.
    pub fn next_archive(&mut self) -> Result<Option<Archive>> {
        io::copy(self, &mut io::sink())?;
        let Position::Before(archive) = self.position else { return Ok(None) };
        self.position = Position::Inside;
        Ok(Some(archive))
    }

    /// The end of the WAL that makes the backup consistent. Call it after the last archive.
    pub fn finish(mut self) -> Result<Lsn> {
        let rows = session::rows(&mut self.connection, self.keep_going)?;
        Ok(session::first(&rows)?.get(0)?)
    }

    fn receive(&mut self) -> Result<()> {
        match session::next_reply(&mut self.connection, self.keep_going)? {
            Reply::CopyData([b'd', data @ ..]) => {
                data.clone_into(self.unread.get_mut());
                self.unread.set_position(0);
            }
            Reply::CopyData([b'n', names @ ..]) => {
                let archive = Archive::named(names).ok_or_else(session::unexpected_answer)?;
                self.position = Position::Before(archive);
            }
            // Progress, which the reader can count for itself.
            Reply::CopyData([b'p', ..]) => {}
            Reply::CopyDone => self.position = Position::End,
            _ => return Err(session::unexpected_answer()),
        }
        Ok(())
    }
}

impl Read for BaseBackup<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let bytes = self.unread.read(buffer)?;
            if bytes > 0 || buffer.is_empty() || self.position != Position::Inside {
                return Ok(bytes);
            }
            self.receive().map_err(io::Error::other)?;
        }
    }
}

impl Archive {
    /// `names` holds the archive's name, a zero byte, and its path on the source.
    fn named(names: &[u8]) -> Option<Self> {
        let name = names.split(|&byte| byte == 0).next()?;
        match str::from_utf8(name).ok()?.strip_suffix(".tar")? {
            "base" => Some(Self::DataDirectory),
            oid => oid.parse().ok().map(Self::Tablespace),
        }
    }
}
