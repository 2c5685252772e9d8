//! Our walsender: the server that the shadow's walreceiver connects to.
//!
//! Its own thread answers commands and reads the shadow's status. WAL is written by the publisher.

use std::io::{self, BufReader, ErrorKind, IoSlice, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use super::wal_files::WalFiles;
use super::{Owner, WALSENDER_PORT, socket_path};
use crate::error::{Context, Result};
use crate::pgwire::replication::{StandbyStatus, WalData};
use crate::pgwire::{backend, frame};
use crate::runtime::Stop;
use crate::wal::page::{self, Cluster};
use crate::wal::{History, Lsn, Timeline};

const MESSAGE_LIMIT_BYTES: usize = 10_000;
/// The walreceiver buffers a frame whole.
const FRAME_BYTES: usize = 512 << 10;
/// Each frame wakes the walreceiver, replay and us, and costs a sync.
const MOST_UNANNOUNCED_BYTES: usize = 2 << 20;
/// How soon a wait notices a stop. Progress wakes it at once.
const POLL: Duration = Duration::from_millis(50);

/// Why WAL was not sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unsent {
    Stopped,
    /// The shadow asks for WAL from this earlier position.
    Behind(Lsn),
}

/// A `START_REPLICATION` in progress.
#[derive(Clone)]
struct Request {
    socket: Arc<UnixStream>,
    timeline: Timeline,
    next: Lsn,
    /// WAL from here to `next` is in the shadow's file, which its walreceiver does not know yet.
    announced: Lsn,
    last_byte: u8,
}

impl Request {
    /// Sends the bytes that end at `next`.
    fn send(self, wal: &[u8], stop: &Stop) -> io::Result<Self> {
        let header = WalData::new(Lsn(self.next.0 - wal.len() as u64), self.next);
        write_frame(&self.socket, b'd', [header.as_bytes(), wal], stop)?;
        Ok(Self { announced: self.next, ..self })
    }

    /// A walreceiver writes a frame where the frame says, syncs that file, and lets replay go as
    /// far. So a frame with only the last byte publishes all before it.
    fn announce(self, stop: &Stop) -> io::Result<Self> {
        let last = [self.last_byte];
        if self.announced < self.next { self.send(&last, stop) } else { Ok(self) }
    }
}

#[derive(Default)]
struct Link {
    history: Option<History>,
    request: Option<Request>,
    applied: Lsn,
    /// The timeline that the shadow was being sent when it last reported.
    timeline: Timeline,
    furthest: Lsn,
    waiting_since: Option<Instant>,
    closed: bool,
}

struct Shared {
    cluster: Cluster,
    link: Mutex<Link>,
    changed: Condvar,
}

pub struct Walsender {
    shared: Arc<Shared>,
    files: WalFiles,
    path: PathBuf,
}

impl Walsender {
    pub fn listen(state_dir: &Path, owner: &Owner, cluster: Cluster) -> Result<Self> {
        let path = socket_path(state_dir, WALSENDER_PORT);
        // The state directory's lock shows that nobody listens on a socket left here.
        _ = std::fs::remove_file(&path);
        let listener = UnixListener::bind(&path);
        let listener = listener.context(|| format!("cannot listen on {}", path.display()))?;
        owner.chown(&path)?;
        let shared = Arc::new(Shared { cluster, link: Mutex::default(), changed: Condvar::new() });
        let server = Arc::clone(&shared);
        std::thread::Builder::new().name("walsender".into()).spawn(move || {
            for socket in listener.incoming().take_while(|_| !server.link().closed).flatten() {
                // The walreceiver logs its own side of a failure, and connects again.
                _ = server.serve(&Arc::new(socket));
                server.update(|link| (link.request, link.applied) = (None, Lsn::NONE));
            }
        })?;
        Ok(Self { shared, files: WalFiles::new(state_dir, cluster.segment_size), path })
    }

    /// The shadow is not answered before the first call.
    pub fn follow(&self, history: History) {
        self.shared.update(|link| link.history = Some(history));
    }

    /// How far the shadow has replayed. Zero while it is not connected.
    pub fn applied(&self) -> Lsn {
        self.shared.link().applied
    }

    /// Where replay stands, while the shadow is connected.
    pub fn replayed(&self) -> Option<(Timeline, Lsn)> {
        let link = self.shared.link();
        (link.applied != Lsn::NONE).then_some((link.timeline, link.applied))
    }

    /// Since when publication has been waiting for the shadow, if it is.
    pub fn waiting_since(&self) -> Option<Instant> {
        self.shared.link().waiting_since
    }

    fn waiting<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.shared.link().waiting_since = Some(Instant::now());
        let outcome = wait();
        self.shared.link().waiting_since = None;
        outcome
    }

    /// The most that the shadow has ever reported as replayed, even if it has died since.
    pub fn furthest(&self) -> Lsn {
        self.shared.link().furthest
    }

    /// Waits until the shadow has replayed up to `lsn`, which must have been sent.
    pub fn wait_applied(&self, lsn: Lsn, stop: &Stop) -> Result<(), Unsent> {
        self.announce(stop);
        let outcome = |link: &Link| match &link.request {
            _ if link.applied >= lsn => Some(Ok(())),
            Some(request) if request.next < lsn => Some(Err(Unsent::Behind(request.next))),
            _ => None,
        };
        self.waiting(|| self.shared.wait(stop, outcome))?
    }

    /// Fails if the shadow has connected again, and lacks WAL from before `lsn`.
    pub fn check_sent(&self, lsn: Lsn) -> Result<(), Unsent> {
        let next = self.shared.link().request.as_ref().map(|request| request.next);
        next.filter(|&next| next < lsn).map_or(Ok(()), |next| Err(Unsent::Behind(next)))
    }

    /// Sends whatever the shadow lacks of `bytes`, which start at `lsn` and end between records.
    /// Replay may not see them before [`Self::announce`].
    pub fn send(&self, lsn: Lsn, bytes: &[u8], stop: &Stop) -> Result<(), Unsent> {
        self.waiting(|| self.write(lsn, bytes, stop))
    }

    pub fn has_unannounced(&self) -> bool {
        self.shared.link().request.as_ref().is_some_and(|request| request.announced < request.next)
    }

    /// Lets replay go as far as has been sent.
    pub fn announce(&self, stop: &Stop) {
        let request = self.shared.link().request.clone();
        if let Some(request) = request {
            self.step(request, |request| request.announce(stop).map(Some));
        }
    }

    fn write(&self, lsn: Lsn, bytes: &[u8], stop: &Stop) -> Result<(), Unsent> {
        let end = lsn + bytes.len();
        loop {
            let (request, timeline_end) = self.shared.wait(stop, |link| {
                let request = link.request.clone()?;
                let timeline_end = link.history.as_ref()?.end_of(request.timeline);
                Some((request, timeline_end.unwrap_or(Lsn::NONE)))
            })?;
            if request.next >= end {
                return Ok(());
            } else if request.next < lsn {
                return Err(Unsent::Behind(request.next));
            }
            // A frame that ends inside a record must end with a page, or replay sees a bad CRC.
            let until = end.min(timeline_end).min(page::floor(request.next + FRAME_BYTES));
            let segment_end = self.shared.cluster.segment_size.ceil(request.next + 1);
            let until = until.min(segment_end);
            self.step(request, |request| {
                if until <= request.next {
                    let Request { socket, .. } = request.announce(stop)?;
                    return write_frame(&socket, b'c', [&[], &[]], stop).map(|()| None);
                }
                let wal = &bytes[request.next - lsn..until - lsn];
                let is_placed = self.files.place(request.timeline, request.next, wal);
                let request = Request { next: until, last_byte: wal[wal.len() - 1], ..request };
                // The walreceiver syncs only the files that a frame has named.
                let is_due =
                    until == segment_end || until - request.announced >= MOST_UNANNOUNCED_BYTES;
                Ok(Some(match (is_placed, is_due) {
                    (false, _) => request.send(wal, stop)?,
                    (true, true) => request.announce(stop)?,
                    (true, false) => request,
                }))
            });
        }
    }

    /// Writes without the lock, so the shadow may make another request meanwhile. `None` ends it.
    fn step(&self, request: Request, write: impl FnOnce(Request) -> io::Result<Option<Request>>) {
        let (socket, timeline) = (Arc::clone(&request.socket), request.timeline);
        let after = write(request).inspect_err(|_| _ = socket.shutdown(Shutdown::Both));
        let mut link = self.shared.link();
        let is_same = |it: &Request| Arc::ptr_eq(&it.socket, &socket) && it.timeline == timeline;
        if link.request.as_ref().is_some_and(is_same) {
            link.request = after.ok().flatten();
        }
    }
}

impl Drop for Walsender {
    fn drop(&mut self) {
        self.shared.update(|link| link.closed = true);
        // Wakes the thread, which then sees that it is closed.
        _ = UnixStream::connect(&self.path);
        _ = std::fs::remove_file(&self.path);
    }
}

fn write_frame(mut socket: &UnixStream, tag: u8, body: [&[u8]; 2], stop: &Stop) -> io::Result<()> {
    let header = frame::header(tag, body[0].len() + body[1].len());
    let mut slices = [&header, body[0], body[1]].map(IoSlice::new);
    let mut slices = slices.as_mut_slice();
    while !slices.is_empty() {
        match socket.write_vectored(slices) {
            Ok(written) => IoSlice::advance_slices(&mut slices, written),
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
                    && !stop.requested() => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

impl Shared {
    fn link(&self) -> MutexGuard<'_, Link> {
        self.link.lock().expect("no holder panics")
    }

    fn update(&self, change: impl FnOnce(&mut Link)) {
        change(&mut self.link());
        self.changed.notify_all();
    }

    fn wait<T>(&self, stop: &Stop, ready: impl Fn(&Link) -> Option<T>) -> Result<T, Unsent> {
        let mut link = self.link();
        while !(stop.requested() || link.closed) {
            if let Some(value) = ready(&link) {
                return Ok(value);
            }
            link = self.changed.wait_timeout(link, POLL).expect("no holder panics").0;
        }
        Err(Unsent::Stopped)
    }

    fn history(&self) -> io::Result<History> {
        let history = self.wait(&Stop::default(), |link| link.history.clone());
        history.map_err(|_| ErrorKind::ConnectionAborted.into())
    }

    fn serve(&self, socket: &Arc<UnixStream>) -> io::Result<()> {
        socket.set_write_timeout(Some(POLL))?;
        let (mut input, mut body, mut out) = (BufReader::new(&**socket), Vec::new(), Vec::new());
        frame::read_untagged(&mut input, MESSAGE_LIMIT_BYTES, &mut body)?;
        backend::welcome(&mut out, &format!("{}.0", self.cluster.major));
        let mut streamed = Timeline::default();
        loop {
            (&**socket).write_all(&std::mem::take(&mut out))?;
            match frame::read(&mut input, MESSAGE_LIMIT_BYTES, &mut body)? {
                b'Q' => {
                    let command = String::from_utf8_lossy(&body);
                    if let Some((timeline, next)) = self.answer(&command, &mut out)? {
                        (&**socket).write_all(&std::mem::take(&mut out))?;
                        streamed = timeline;
                        let socket = Arc::clone(socket);
                        let request =
                            Request { socket, timeline, next, announced: next, last_byte: 0 };
                        self.update(|link| link.request = Some(request));
                    }
                }
                b'd' => {
                    if let Some(applied) = StandbyStatus::applied(&body) {
                        self.update(|link| {
                            (link.applied, link.furthest) = (applied, link.furthest.max(applied));
                            link.timeline = streamed;
                        });
                    }
                }
                // The answer to our own CopyDone, at the end of a timeline.
                b'c' => {
                    let history = self.history()?;
                    let end = history.end_of(streamed).ok_or(ErrorKind::InvalidData)?;
                    backend::row(&mut out, &[&history.timeline_at(end), &end]);
                    backend::complete(&mut out, "START_STREAMING");
                    backend::finish(&mut out, "START_REPLICATION");
                }
                _ => return Ok(()),
            }
        }
    }

    /// Returns the timeline and the position, if the command asks for WAL.
    fn answer(&self, command: &str, out: &mut Vec<u8>) -> io::Result<Option<(Timeline, Lsn)>> {
        fn number<T: std::str::FromStr>(word: &str) -> io::Result<T> {
            word.parse().map_err(|_| ErrorKind::InvalidData.into())
        }
        let history = self.history()?;
        let words: Vec<_> = command.trim_end_matches('\0').split_whitespace().collect();
        match words[..] {
            // A walreceiver waits while the position here is behind what it is about to ask for.
            ["IDENTIFY_SYSTEM"] => {
                backend::row(out, &[&self.cluster.system, &history.newest, &Lsn::MAX, &""]);
            }
            ["TIMELINE_HISTORY", timeline] => {
                let timeline: Timeline = number(timeline)?;
                let name = format!("{:08X}.history", timeline.0);
                backend::row(out, &[&name, &history.file_of(timeline)]);
            }
            ["START_REPLICATION", lsn, "TIMELINE", timeline] => {
                backend::start_copy_both(out);
                return Ok(Some((number(timeline)?, number(lsn)?)));
            }
            _ => return Err(ErrorKind::InvalidData.into()),
        }
        backend::finish(out, words[0]);
        Ok(None)
    }
}
