//! The descriptor log: the durable history of descriptors, and its way to the decoder.
//!
//! The shadow cannot rewind, so WAL that is read again is answered from here.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use crossbeam::channel::{Receiver, Sender, bounded, unbounded};
use serde::{Deserialize, Serialize};

use super::{Catalogs, Database, Entry, Event, OriginHistory, OriginReading};
use crate::error::{Context, Error, Result};
use crate::failpoint;
use crate::stored::{self, BadFrame, Format};
use crate::wal::page::Cluster;
use crate::wal::{Lsn, Oid, Xid};

pub const LOG_FILE: &str = "descriptors.log";
const FORMAT: Format = Format { name: "descriptors", version: 2 };
const REMEDY: &str = "Restore the state directory, or run `walpump resync`";
/// History is kept at least until it has this size, so that `timeline` has something to show.
const COMPACT_FROM_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LogHeader {
    pub cluster: Cluster,
    /// The log answers for WAL from here on.
    pub from: Lsn,
}

/// A log as it is on disk.
pub struct LogContents {
    pub header: LogHeader,
    pub entries: Vec<Entry>,
    /// The length of the file without a torn tail.
    bytes: usize,
    /// How much of that is first captures.
    attached_bytes: usize,
    version: u32,
}

impl LogContents {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = FORMAT.read(path).map_err(|error| {
            Error::usage(format!("cannot read the descriptor log {}: {error}", path.display()))
        })?;
        let mut frames = FORMAT.open_or(path, &bytes, REMEDY)?;
        let damaged = |rest: &[u8]| {
            Error::permanent(format!(
                "the descriptor log {} is damaged at byte {}. {REMEDY}",
                path.display(),
                bytes.len() - rest.len()
            ))
        };
        let header = frames.take().map_err(|_| damaged(frames.rest))?;
        let (mut entries, mut attached_bytes, version) = (Vec::new(), 0, frames.version);
        loop {
            let frame = frames.rest;
            // Version 1 has one entry in each frame.
            let read = if version == 1 { frames.take().map(|it| vec![it]) } else { frames.take() };
            match read {
                Ok(read) if read.iter().all(names_one_database) => {
                    attached_bytes +=
                        if has_attach(&read) { frame.len() - frames.rest.len() } else { 0 };
                    entries.extend(read);
                }
                Err(BadFrame::Torn) => break,
                Ok(_) | Err(BadFrame::Damaged) => return Err(damaged(frame)),
            }
        }
        Ok(Self {
            header,
            entries,
            bytes: bytes.len() - frames.rest.len(),
            attached_bytes,
            version,
        })
    }

    /// Every boundary up to here is in the log, or needs no entry.
    pub fn covered(&self) -> Lsn {
        self.entries.iter().map(|entry| entry.at).fold(self.header.from, Lsn::max)
    }

    /// The transactions that commit into the stream, and have rows before the segment that begins
    /// at `segment`. `None` if the log does not say.
    pub fn open_at(&self, segment: Lsn) -> Option<Vec<Xid>> {
        let mut precedes_streams = true;
        for Entry { at, event, .. } in &self.entries {
            match event {
                Event::OpenAtSegment { start, xids } if *start == segment => {
                    return Some(xids.clone());
                }
                // What was open at a first capture is never emitted. Compaction restates the
                // capture at the log's start, which says nothing of what was open there.
                Event::Attach { .. } => {
                    precedes_streams &= *at >= segment && *at > self.header.from
                }
                _ => {}
            }
        }
        precedes_streams.then(Vec::new)
    }
}

/// A catalog is found by the entry's database, and its tables by the catalog's.
fn names_one_database(entry: &Entry) -> bool {
    match &entry.event {
        Event::Attach { database, .. } | Event::Moved(database) => database.oid == entry.database,
        _ => true,
    }
}

fn has_attach(entries: &[Entry]) -> bool {
    entries.iter().any(|entry| matches!(entry.event, Event::Attach { .. }))
}

/// Writes a whole log, atomically, and returns its size.
fn write(path: &Path, header: LogHeader, entries: &[Entry]) -> Result<usize> {
    let mut bytes = FORMAT.header();
    stored::append_frame(&mut bytes, &header);
    entries.iter().for_each(|entry| stored::append_frame(&mut bytes, &vec![entry]));
    stored::replace(path, &bytes).context(|| cannot_write(path))?;
    Ok(bytes.len())
}

/// What the entries add up to, and those of them whose database a reader has a catalog of.
fn for_readers(mut entries: Vec<Entry>) -> (Catalogs, Vec<Entry>) {
    let mut catalogs = Catalogs::default();
    entries.retain(|entry| {
        let applies = match entry.event {
            Event::Covered => false,
            Event::Attach { .. } => true,
            _ => catalogs.databases.contains_key(&entry.database),
        };
        catalogs.apply(entry.clone());
        applies
    });
    (catalogs, entries)
}

/// An entry with no position, as one would claim that the boundaries up to there are decided.
fn unplaced(event: Event) -> Entry {
    Entry { at: Lsn::NONE, database: Oid::NONE, event }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// The log while its lock is held.
pub struct Head {
    /// What all entries so far add up to.
    pub catalogs: Catalogs,
    pub origins: OriginHistory,
    covered: Lsn,
    synced: Lsn,
    /// What a new reader starts with: the entries since the last compaction.
    entries: Vec<Entry>,
    /// For each reader, where its entries go, and what wakes it.
    readers: Vec<(Sender<Entry>, Sender<()>)>,
    /// The last segment whose open transactions this process has noted.
    noted_segment: Lsn,
    path: PathBuf,
    /// `None` for a log that is only read.
    file: Option<Arc<File>>,
    bytes: usize,
    /// What the last compaction left, and first captures, which none would shrink.
    compacted_bytes: usize,
}

impl Head {
    pub fn covered(&self) -> Lsn {
        self.covered
    }

    /// Not durable before [`Head::sync`].
    pub fn append(&mut self, entry: Entry) -> Result<()> {
        self.append_together(vec![entry])
    }

    /// A crash leaves all of the entries or none, as they share a frame.
    pub fn append_together(&mut self, entries: Vec<Entry>) -> Result<()> {
        let mut frame = Vec::new();
        stored::append_frame(&mut frame, &entries);
        let mut file = self.file.as_deref().expect("the log is open for writing");
        // Half a frame would read as damage once another entry followed it.
        let written = file.write_all(&frame).inspect_err(|_| _ = file.set_len(self.bytes as u64));
        written.context(|| cannot_write(&self.path))?;
        self.bytes += frame.len();
        self.compacted_bytes += if has_attach(&entries) { frame.len() } else { 0 };
        for entry in entries {
            self.covered = self.covered.max(entry.at);
            if entry.database.is_some() {
                self.catalogs.apply(entry.clone());
                self.readers.retain(|(reader, _)| reader.send(entry.clone()).is_ok());
                self.entries.push(entry);
                failpoint::reach("descriptor appended");
            }
        }
        Ok(())
    }

    pub fn sync(&mut self) -> Result<()> {
        let file = self.file.as_deref().expect("the log is open for writing");
        file.sync_data().context(|| cannot_write(&self.path))
    }

    fn open_for_append(&mut self) -> Result<()> {
        let file = File::options().append(true).open(&self.path);
        let file = file.and_then(|file| file.set_len(self.bytes as u64).map(|()| file));
        self.file = Some(Arc::new(file.context(|| cannot_write(&self.path))?));
        Ok(())
    }
}

pub struct DescriptorLog {
    pub header: LogHeader,
    head: Mutex<Head>,
}

impl DescriptorLog {
    pub fn create(path: &Path, header: LogHeader) -> Result<()> {
        write(path, header, &[]).map(|_| ())
    }

    /// Opens the log for appending. One of an older version is first written again.
    pub fn open(path: &Path) -> Result<Self> {
        let mut contents = LogContents::read(path)?;
        if contents.version < FORMAT.version {
            contents.bytes = write(path, contents.header, &contents.entries)?;
        }
        let log = Self::of(path, contents);
        log.head().open_for_append()?;
        Ok(log)
    }

    /// Corrects what the whole history says of databases. Nothing may have been taken from the log.
    pub fn amend_databases(&mut self, amend: impl Fn(&mut Database)) -> Result<()> {
        let path = self.head().path.clone();
        let mut entries = LogContents::read(&path)?.entries;
        for entry in &mut entries {
            if let Event::Attach { database, .. } | Event::Moved(database) = &mut entry.event {
                amend(database);
            }
        }
        write(&path, self.header, &entries)?;
        Self::open(&path).map(|amended| *self = amended)
    }

    pub fn read_only(path: &Path) -> Result<Self> {
        Ok(Self::of(path, LogContents::read(path)?))
    }

    /// A log that is only read.
    pub fn of(path: &Path, contents: LogContents) -> Self {
        let (covered, LogContents { header, entries, bytes, attached_bytes, .. }) =
            (contents.covered(), contents);
        let mut origins = OriginHistory::default();
        for entry in &entries {
            if let Event::Origins(reading) = &entry.event {
                origins.push(reading.clone());
            }
        }
        let (catalogs, entries) = for_readers(entries);
        let head = Head {
            catalogs,
            origins,
            covered,
            synced: covered,
            entries,
            readers: Vec::new(),
            noted_segment: Lsn::NONE,
            path: path.into(),
            file: None,
            bytes,
            compacted_bytes: attached_bytes,
        };
        Self { header, head: Mutex::new(head) }
    }

    pub fn head(&self) -> MutexGuard<'_, Head> {
        self.head.lock().expect("no holder panics")
    }

    /// Says that every boundary up to `lsn` has been decided.
    pub fn advance(&self, lsn: Lsn) {
        self.advance_quietly(lsn);
        self.wake_readers();
    }

    pub fn wake_readers(&self) {
        self.head().readers.iter().for_each(|(_, waker)| _ = waker.try_send(()));
    }

    /// Those who wait learn of it once they are woken.
    pub fn advance_quietly(&self, lsn: Lsn) {
        let mut head = self.head();
        head.covered = head.covered.max(lsn);
    }

    /// Logs a reading durably, as the shadow cannot come back to its position.
    pub fn note_origins(&self, reading: OriginReading) -> Result<()> {
        let mut head = self.head();
        head.append(unplaced(Event::Origins(reading.clone())))?;
        head.sync()?;
        failpoint::reach("origins logged");
        head.origins.push(reading);
        drop(head);
        self.wake_readers();
        Ok(())
    }

    /// It is given every entry, from the first on.
    pub fn reader(self: &Arc<Self>) -> LogReader {
        let ((feed, entries), (waker, advances), mut head) = (unbounded(), bounded(1), self.head());
        head.entries.iter().for_each(|entry| _ = feed.send(entry.clone()));
        head.readers.push((feed, waker));
        LogReader { log: Arc::clone(self), entries, advances }
    }

    /// Makes all that has been decided durable, and returns how far that is.
    pub fn sync(&self) -> Result<Lsn> {
        let mut head = self.head();
        let at = head.covered;
        if at > head.synced {
            head.append(Entry { at, database: Oid::NONE, event: Event::Covered })?;
            head.synced = at;
        }
        let (file, path) = (head.file.clone(), head.path.clone());
        // Capture goes on while the disk works.
        drop(head);
        file.map_or(Ok(()), |file| file.sync_data()).context(|| cannot_write(&path))?;
        Ok(at)
    }

    /// Once the log has doubled, replaces its history up to `resume` by what is in force there.
    pub fn compact(&self, resume: Lsn) -> Result<()> {
        let mut head = self.head();
        if head.bytes < COMPACT_FROM_BYTES + 2 * head.compacted_bytes {
            return Ok(());
        }
        let (mut past, mut later, mut segments) = (Catalogs::default(), Vec::new(), Vec::new());
        let first_segment = self.header.cluster.segment_size.floor(resume);
        for entry in LogContents::read(&head.path)?.entries {
            match entry.event {
                Event::Covered | Event::Origins(_) => {}
                Event::OpenAtSegment { start, .. } if start < first_segment => {}
                Event::OpenAtSegment { .. } => segments.push(entry),
                _ if entry.at <= resume && later.is_empty() => past.apply(entry),
                _ => later.push(entry),
            }
        }
        let covered = Entry { at: head.covered, database: Oid::NONE, event: Event::Covered };
        head.origins.forget_before(resume);
        let origins = head.origins.readings().iter().cloned().map(Event::Origins).map(unplaced);
        let entries =
            [past.restate(resume), later, segments, origins.collect(), vec![covered]].concat();
        head.bytes = write(&head.path, LogHeader { from: resume, ..self.header }, &entries)?;
        (head.compacted_bytes, head.entries) = (head.bytes, for_readers(entries).1);
        head.open_for_append()
    }
}

/// One resolver's view of the log. It never waits.
pub struct LogReader {
    log: Arc<DescriptorLog>,
    entries: Receiver<Entry>,
    advances: Receiver<()>,
}

impl LogReader {
    pub fn cluster(&self) -> Cluster {
        self.log.header.cluster
    }

    pub fn is_read_only(&self) -> bool {
        self.log.head().file.is_none()
    }

    /// The entries since the last call. None is being appended meanwhile.
    pub fn take(&self) -> Vec<Entry> {
        let _head = self.log.head();
        self.entries.try_iter().collect()
    }

    /// Whether the boundaries up to `lsn` are decided. If not, [`LogReader::advances`] will have news
    /// when it is worth asking again.
    pub fn covers(&self, lsn: Lsn) -> Result<bool> {
        _ = self.advances.try_recv();
        let head = self.log.head();
        if head.covered < lsn && head.file.is_none() {
            return Err(Error::permanent(format!(
                "the catalog may have changed at {lsn}, but {} ends at {}. Take the descriptor log of a \
                 run that has passed that position",
                head.path.display(),
                head.covered
            )));
        }
        Ok(head.covered >= lsn)
    }

    /// Like [`Self::covers`], for the names of origins at `lsn`. They last changed at `changed_at`.
    pub fn covers_origins(&self, changed_at: Lsn, lsn: Lsn) -> Result<bool> {
        let (is_covered, head) = (self.covers(changed_at)?, self.log.head());
        // A reading that failed may yet be made good before `lsn`.
        let is_final = !head.origins.is_outdated() || head.covered >= lsn;
        // Version 0.1.0 covered boundaries without reading origins. A drain has nothing to wait for.
        let is_read = head.origins.last_read_at() >= Some(changed_at);
        Ok(is_read && is_final || is_covered && head.file.is_none())
    }

    pub fn origins<T>(&self, ask: impl FnOnce(&OriginHistory) -> T) -> T {
        ask(&self.log.head().origins)
    }

    pub fn advances(&self) -> &Receiver<()> {
        &self.advances
    }

    /// Notes the transactions that were open when a segment began, unless another reader has.
    pub fn note_open(&self, start: Lsn, xids: Vec<Xid>) -> Result<()> {
        let mut head = self.log.head();
        if start <= head.noted_segment {
            return Ok(());
        }
        head.noted_segment = start;
        head.append(unplaced(Event::OpenAtSegment { start, xids }))
    }
}
