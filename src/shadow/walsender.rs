//! Our walsender: the server from which the shadow's walreceiver gets the shadow's WAL.
//!
//! One thread answers commands and reads the shadow's status. Another sends what has been released.

use std::io::{self, BufReader, ErrorKind, Write};
use std::net::Shutdown;
use std::ops::Range;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::thread::Builder;

use zerocopy::IntoBytes;

use super::replay::Sending;
use super::wal::ShadowWal;
use super::{Owner, Replay, WALSENDER_PORT, socket_path};
use crate::error::{Context, Error, Result};
use crate::pgwire::replication::{StandbyStatus, WalData};
use crate::pgwire::{backend, frame};
use crate::runtime::Stop;
use crate::wal::{Lsn, page};

const MESSAGE_LIMIT_BYTES: usize = 10_000;
/// The walreceiver buffers a frame whole.
const FRAME_BYTES: usize = 512 << 10;

struct Server {
    wal: Arc<ShadowWal>,
    replay: Arc<Replay>,
    closed: Stop,
    /// A position that the shadow asked for, and whose segment is gone.
    missing: OnceLock<Lsn>,
}

pub struct Walsender {
    server: Arc<Server>,
    path: PathBuf,
}

impl Walsender {
    pub fn listen(
        state_dir: &Path,
        owner: &Owner,
        wal: Arc<ShadowWal>,
        replay: Arc<Replay>,
    ) -> Result<Self> {
        let path = socket_path(state_dir, WALSENDER_PORT);
        // The state directory's lock shows that nobody listens on a socket left here.
        _ = std::fs::remove_file(&path);
        let listener = UnixListener::bind(&path);
        let listener = listener.context(|| format!("cannot listen on {}", path.display()))?;
        owner.chown(&path)?;
        let server =
            Arc::new(Server { wal, replay, closed: Stop::default(), missing: OnceLock::new() });
        let shared = Arc::clone(&server);
        Builder::new().name("walsender".into()).spawn(move || {
            for socket in listener.incoming().take_while(|_| !shared.closed.requested()).flatten() {
                // The walreceiver logs its own side of a failure, and connects again.
                _ = shared.serve(&socket);
            }
        })?;
        Ok(Self { server, path })
    }

    /// Fails if the shadow and its WAL do not belong together.
    pub fn check(&self) -> Result<()> {
        let Server { wal, replay, missing, .. } = &*self.server;
        let (applied, segments) = (replay.applied(), &wal.segments);
        let is_ahead = applied > wal.closed_up_from && applied > segments.written.get();
        missing.get().copied().or(is_ahead.then_some(applied)).map_or(Ok(()), |position| {
            Err(Error::permanent(format!(
                "the shadow is at {position} in its own WAL, which {} lacks: one of them has lost \
                 files. Restore the whole state directory, or run `walpump resync`",
                segments.dir.display()
            )))
        })
    }
}

impl Drop for Walsender {
    fn drop(&mut self) {
        self.server.closed.request();
        // Wakes the thread, which then sees that it is closed.
        _ = UnixStream::connect(&self.path);
        _ = std::fs::remove_file(&self.path);
    }
}

impl Server {
    fn serve(self: &Arc<Self>, mut socket: &UnixStream) -> io::Result<()> {
        let connection = self.replay.disconnect();
        let (mut input, mut body, mut out) = (BufReader::new(socket), Vec::new(), Vec::new());
        frame::read_untagged(&mut input, MESSAGE_LIMIT_BYTES, &mut body)?;
        backend::welcome(&mut out, &format!("{}.0", self.wal.segments.cluster.major));
        let mut start = None;
        while start.is_none() {
            socket.write_all(&std::mem::take(&mut out))?;
            if frame::read(&mut input, MESSAGE_LIMIT_BYTES, &mut body)? != b'Q' {
                return Ok(());
            }
            start = self.answer(&String::from_utf8_lossy(&body), &mut out)?;
        }
        socket.write_all(&out)?;
        let (server, output) = (Arc::clone(self), socket.try_clone()?);
        let send: Sending = Arc::new(move |wal| {
            if server.send(&output, wal).is_err() {
                _ = output.shutdown(Shutdown::Both);
            }
        });
        std::thread::scope(|scope| {
            Builder::new().name("walsender".into()).spawn_scoped(scope, || {
                self.replay.stream(connection, start.unwrap_or_default(), &send);
                _ = socket.shutdown(Shutdown::Both);
            })?;
            while let Ok(b'd') = frame::read(&mut input, MESSAGE_LIMIT_BYTES, &mut body) {
                StandbyStatus::applied(&body).inspect(|&it| self.replay.report(connection, it));
            }
            self.replay.disconnect();
            socket.shutdown(Shutdown::Both)
        })
    }

    /// Returns the position, if the command asks for WAL.
    fn answer(&self, command: &str, out: &mut Vec<u8>) -> io::Result<Option<Lsn>> {
        let segments = &self.wal.segments;
        let words: Vec<_> = command.trim_end_matches('\0').split_whitespace().collect();
        match words[..] {
            // A walreceiver waits while the position here is behind what it is about to ask for.
            ["IDENTIFY_SYSTEM"] => {
                backend::row(out, &[&segments.cluster.system, &segments.timeline, &Lsn::MAX, &""]);
            }
            // The shadow's one timeline has no past.
            ["TIMELINE_HISTORY", _] => {
                backend::row(out, &[&format!("{:08X}.history", segments.timeline.0), &""]);
            }
            ["START_REPLICATION", lsn, "TIMELINE", _] => {
                backend::start_copy_both(out);
                return lsn.parse().map(Some).map_err(|_| ErrorKind::InvalidData.into());
            }
            _ => return Err(ErrorKind::InvalidData.into()),
        }
        backend::finish(out, words[0]);
        Ok(None)
    }

    fn send(&self, mut socket: &UnixStream, wal: Range<Lsn>) -> io::Result<()> {
        let (segments, mut message, mut sent) = (&self.wal.segments, Vec::new(), wal.start);
        while sent < wal.end {
            // A frame that ends inside a record must end with a page, or replay sees a bad CRC.
            let until = wal.end.min(page::floor(sent + FRAME_BYTES));
            let until = until.min(segments.cluster.segment_size.ceil(sent + 1));
            let header = WalData::new(sent, until);
            message.clear();
            message.extend(frame::header(b'd', size_of_val(&header) + (until - sent)));
            message.extend(header.as_bytes());
            let wal_start = message.len();
            message.resize(wal_start + (until - sent), 0);
            segments.read(sent, &mut message[wal_start..]).inspect_err(|error| {
                if error.kind() == ErrorKind::NotFound {
                    self.missing.get_or_init(|| sent);
                }
            })?;
            socket.write_all(&message)?;
            sent = until;
        }
        Ok(())
    }
}
