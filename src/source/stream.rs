//! The live intake: streams WAL from the source into chunks, and moves the slot.
//!
//! Streaming pauses while the ring stays full, since a source cannot shut down while it has
//! bytes to send. It also pauses for a moment to move the slot: see [`StandbyStatus::received`].

use std::time::{Duration, Instant};

use crossbeam::channel::RecvTimeoutError;
use zerocopy::IntoBytes;

use super::session::{self, GIVE_UP_AFTER, POLL};
use super::{checks, slot, wal_level};
use crate::error::{Context, Error, Result};
use crate::pgwire::replication::{FromSender, StandbyStatus};
use crate::pgwire::{ConnInfo, Connection, PgError, Reply, quote_ident};
use crate::pump::Chunk;
use crate::runtime::{Position, Producer, Stop};
use crate::telemetry::{Wait, Waits};
use crate::wal::frame::Invalid;
use crate::wal::page::{self, Cluster};
use crate::wal::record::{HEADER_BYTES, RecordHeader};
use crate::wal::{History, Lsn, SegmentName, Timeline};

const STATUS_EVERY: Duration = Duration::from_secs(1);
const MOVE_SLOT_EVERY: Duration = Duration::from_secs(1);
const PAUSE_AFTER: Duration = Duration::from_millis(500);
const END_PATIENCE: Duration = Duration::from_secs(10);
const UNDEFINED_FILE: &str = "58P01";
const SLOT_INVALIDATED: &str = "55000";

/// What the intake shares with the other stages.
#[derive(Default)]
pub struct StreamPositions {
    /// The end of the source's WAL, as it last said.
    pub source: Position,
    pub received: Position,
    /// The source may drop WAL before this.
    pub released: Position,
    /// Where the slot is.
    pub slot: Position,
    /// Since the source last spoke, unless the stream is paused.
    pub silence: Waits,
    /// Open, with the cause, while the slot cannot be moved.
    pub slot_waits: Waits,
}

pub struct Stream<'a> {
    source: &'a ConnInfo,
    /// `None` for a stream of WAL that another's slot keeps.
    slot: Option<&'a str>,
    connection: Connection,
    pub history: History,
    pub flush: Lsn,
    positions: &'a StreamPositions,
    next: Lsn,
    /// Taken from the ring, and not sent yet.
    chunk: Option<Chunk>,
    slot_moved: Option<Instant>,
    /// Why the slot did not move the last time.
    slot_failure: Option<(Error, Wait)>,
}

impl<'a> Stream<'a> {
    /// Connects, and makes sure that this is still our cluster, a primary, and logging rows.
    pub fn open(
        source: &'a ConnInfo,
        cluster: Cluster,
        slot: Option<&'a str>,
        positions: &'a StreamPositions,
        from: Lsn,
    ) -> Result<Self> {
        // A paused stream is an idle session.
        let patient = source.clone().with_setting("idle_session_timeout", "0");
        let mut connection =
            Connection::open_replication(&patient).context(|| "cannot connect to the source")?;
        connection.give_up_after(GIVE_UP_AFTER);
        let (system, timeline, flush) = checks::identify(&mut connection)?;
        checks::same_cluster(cluster.system, system)?;
        if connection.parameter("in_hot_standby") == Some("on") {
            return Err(Error::retry("the source is a standby, and has yet to be promoted"));
        }
        wal_level::check(&mut connection)?;
        let history = history(&mut connection, timeline)?;
        positions.source.advance(flush);
        Ok(Self {
            source,
            slot,
            connection,
            history,
            flush,
            positions,
            next: from,
            chunk: None,
            slot_moved: None,
            slot_failure: None,
        })
    }

    /// Makes the slot anew where it is gone, as after a promotion, if WAL is still there `from` on.
    pub fn keep_wal(&mut self, from: Lsn) -> Result<()> {
        let name = self.slot.expect("only a stream with a slot keeps WAL");
        let slot = slot::read(&mut self.connection, name)?;
        if matches!(slot, slot::Slot::Keeps { restart_lsn } if restart_lsn <= from) {
            return Ok(());
        }
        if from < self.flush {
            self.peek(from, 1)?.map_err(|gone| self.explain(gone, from))?;
        }
        slot::create(&mut self.connection, name)
    }

    /// The error for streamed WAL that is not valid.
    pub fn damaged(cluster: Cluster, history: &History, invalid: &Invalid) -> Error {
        let Invalid { record, at, reason, .. } = invalid;
        let segment = SegmentName::holding(*at, history.timeline_at(*at), cluster.segment_size);
        Error::permanent(format!(
            "damaged WAL at {record} in the source's segment {segment}: {reason}. Restore that \
             segment from an archive or a replica, or run `walpump remove` and start afresh"
        ))
    }

    /// The header of the flushed record at `at`, if the source still keeps that WAL.
    pub fn header_at(&mut self, cluster: Cluster, at: Lsn) -> Result<Option<RecordHeader>> {
        let room = (page::PAGE_BYTES - page::offset(at)).min(HEADER_BYTES);
        let gap = if room < HEADER_BYTES { cluster.header_bytes(at + room) } else { 0 };
        let Ok(mut bytes) = self.peek(at, HEADER_BYTES + gap)? else { return Ok(None) };
        bytes.drain(room..room + gap);
        Ok(RecordHeader::read(&bytes).ok())
    }

    /// At least `count` bytes, without the slot. The inner error says that they are gone.
    fn peek(&mut self, from: Lsn, count: usize) -> Result<Result<Vec<u8>, PgError>> {
        self.start(from, "")?;
        let mut bytes = Vec::new();
        while bytes.len() < count {
            let message = match self.connection.next_reply() {
                Ok(Reply::CopyData(message)) => FromSender::parse(message),
                Ok(_) => return Err(Error::retry("the source is shutting down")),
                Err(error) if error.sqlstate() == Some(UNDEFINED_FILE) => return Ok(Err(error)),
                Err(error) => return Err(error.into()),
            };
            let wal = message.ok_or_else(session::unexpected_answer)?.wal;
            bytes.extend_from_slice(wal.map_or(&[], |(_, wal)| wal));
        }
        self.end_stream().map(|()| Ok(bytes))
    }

    fn start(&mut self, from: Lsn, slot_clause: &str) -> Result<Timeline> {
        let timeline = self.history.timeline_at(from);
        let start = format!("START_REPLICATION {slot_clause} PHYSICAL {from} TIMELINE {timeline}");
        self.connection.send(&start)?;
        let error = match self.connection.next_reply() {
            Ok(Reply::CopyStarted) => return Ok(timeline),
            Ok(_) => return Err(session::unexpected_answer()),
            Err(error) => error,
        };
        // A slot that version 18 gave up as idle still reads as sound. The next session makes it anew.
        if let Some(name) = self.slot.filter(|_| error.sqlstate() == Some(SLOT_INVALIDATED)) {
            slot::drop(&mut self.connection, name)?;
        }
        Err(error).context(|| "cannot stream WAL")
    }

    /// Streams until asked to stop, or the ring's other end is gone.
    pub fn run(mut self, chunks: Producer<Chunk>, stop: &Stop) -> Result<()> {
        let mut asked = Instant::now();
        while !stop.requested() {
            if let Some(name) = self.slot.filter(|_| self.slot_is_due()) {
                self.move_slot(name);
            }
            match self.take_chunk(&chunks, POLL) {
                Ok(()) => self.stream(&chunks, stop)?,
                Err(RecvTimeoutError::Timeout) if asked.elapsed() < STATUS_EVERY => {}
                // Lag is measured against the source's position, which a paused stream does not tell.
                Err(RecvTimeoutError::Timeout) => {
                    let _silence = self.positions.silence.begin();
                    self.positions.source.advance(checks::identify(&mut self.connection)?.2);
                    asked = Instant::now();
                }
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        Ok(())
    }

    fn slot_is_due(&self) -> bool {
        self.positions.released.get() > self.positions.slot.get()
            && self.slot_moved.is_none_or(|moved| moved.elapsed() > MOVE_SLOT_EVERY)
    }

    fn move_slot(&mut self, name: &str) {
        let (to, _silence) = (self.positions.released.get(), self.positions.silence.begin());
        match slot::advance(self.source, name, to) {
            Ok(()) => {
                self.positions.slot.advance(to);
                self.slot_failure = None;
            }
            Err(error) if self.slot_failure.as_ref().is_some_and(|(last, _)| *last == error) => {}
            Err(error) => {
                tracing::warn!("{error}. Trying again until it works");
                let wait = self.positions.slot_waits.begin();
                wait.fail(&error);
                self.slot_failure = Some((error, wait));
            }
        }
        self.slot_moved = Some(Instant::now());
    }

    fn take_chunk(
        &mut self,
        chunks: &Producer<Chunk>,
        timeout: Duration,
    ) -> Result<(), RecvTimeoutError> {
        if self.chunk.is_none() {
            self.chunk.insert(chunks.take_within(timeout)?).clear();
        }
        Ok(())
    }

    /// One `START_REPLICATION`, up to the next pause.
    fn stream(&mut self, chunks: &Producer<Chunk>, stop: &Stop) -> Result<()> {
        let silence = self.positions.silence.begin();
        let slot_clause = self.slot.map(|name| format!("SLOT {}", quote_ident(name)));
        let timeline = self.start(self.next, &slot_clause.unwrap_or_default())?;
        let (mut reported, mut ended) = (Instant::now(), false);
        while !(ended || stop.requested() || self.slot_is_due()) {
            let mut wants_reply = false;
            if self.connection.wait_readable(POLL)? {
                (ended, wants_reply) = self.fill_chunk()?;
                silence.restart();
            } else if self.positions.silence.longest() > GIVE_UP_AFTER {
                return Err(Error::retry("the source has stopped answering"));
            }
            if let Some(chunk) = self.chunk.take_if(|chunk| !chunk.input().is_empty()) {
                self.positions.received.advance(self.next);
                chunks.send(chunk);
            }
            if !ended && (wants_reply || reported.elapsed() > STATUS_EVERY) {
                // The answer tells an idle source from one that is stuck.
                let status = StandbyStatus::received(self.next, !wants_reply);
                self.connection.send_copy_data(status.as_bytes())?;
                reported = Instant::now();
            }
            if self.take_chunk(chunks, PAUSE_AFTER).is_err() {
                break;
            }
        }
        self.end_stream()?;
        if ended && self.history.timeline_at(self.next) == timeline {
            return Err(Error::retry(format!("the source has left timeline {timeline}")));
        }
        Ok(())
    }

    /// Takes the messages that are there already. Returns whether the timeline has ended, and
    /// whether the source wants a status.
    fn fill_chunk(&mut self) -> Result<(bool, bool)> {
        let chunk = self.chunk.as_mut().expect("streaming starts with a chunk");
        let mut wants_reply = false;
        while chunk.spare().len() >= Chunk::MESSAGE_BYTES
            && self.connection.wait_readable(Duration::ZERO)?
        {
            let message = match self.connection.next_reply() {
                Ok(Reply::CopyData(message)) => FromSender::parse(message),
                Ok(Reply::CopyDone) => return Ok((true, false)),
                Ok(_) => return Err(Error::retry("the source is shutting down")),
                Err(error) => return Err(self.explain(error, self.next)),
            };
            let message = message.ok_or_else(session::unexpected_answer)?;
            self.positions.source.advance(message.server_end);
            wants_reply |= message.wants_reply;
            if let Some((start, bytes)) = message.wal {
                if start != self.next || !chunk.push(bytes).is_empty() {
                    return Err(session::unexpected_answer());
                }
                self.next += bytes.len();
            }
        }
        Ok((false, wants_reply))
    }

    /// What is still on its way is dropped, and asked for again.
    fn end_stream(&mut self) -> Result<()> {
        self.connection.send_copy_done()?;
        while self.connection.wait_readable(END_PATIENCE)? {
            if matches!(self.connection.next_reply()?, Reply::Ready) {
                return Ok(());
            }
        }
        Err(Error::retry("the source has stopped answering"))
    }

    fn explain(&self, error: PgError, from: Lsn) -> Error {
        if error.sqlstate() != Some(UNDEFINED_FILE) {
            return error.into();
        }
        Error::permanent(format!(
            "the source no longer has the WAL from {from} on, which walpump needs to reach {}: {error}. \
             {} was dropped or invalidated. Stop the source, copy the missing segments back \
             into its pg_wal and start it: while it runs, it refuses segments that it has removed. \
             Or run `walpump remove` and start afresh, which loads every table again",
            self.flush,
            self.slot.map_or("The slot".into(), |name| format!("Slot {name}"))
        ))
    }
}

fn history(connection: &mut Connection, timeline: Timeline) -> Result<History> {
    if timeline == Timeline(1) {
        return Ok(History { newest: timeline, parents: Vec::new() });
    }
    let rows = connection.simple(&format!("TIMELINE_HISTORY {timeline}"));
    let rows = rows.context(|| format!("cannot read the history of timeline {timeline}"))?;
    let text = session::first(&rows)?.bytes(1).unwrap_or_default();
    History::parse(timeline, text).map_err(|_| session::unexpected_answer())
}
