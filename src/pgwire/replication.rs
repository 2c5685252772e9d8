//! The messages inside a physical replication stream, in both directions.

use std::time::{Duration, SystemTime};

use zerocopy::big_endian::{I64, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::wal::Lsn;

/// From 1970 to PostgreSQL's epoch, 2000.
const EPOCH: Duration = Duration::from_secs(946_684_800);

/// Microseconds since PostgreSQL's epoch.
pub fn now() -> i64 {
    (SystemTime::UNIX_EPOCH + EPOCH).elapsed().map_or(0, |since| since.as_micros() as i64)
}

/// Precedes WAL bytes.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct WalData {
    tag: u8,
    start: U64,
    server_end: U64,
    time: I64,
}

#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Keepalive {
    _tag: u8,
    server_end: U64,
    _time: I64,
    reply: u8,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct StandbyStatus {
    tag: u8,
    written: U64,
    flushed: U64,
    applied: U64,
    time: I64,
    reply: u8,
}

/// Either message of a sender. A keepalive has no WAL.
pub struct FromSender<'a> {
    pub wal: Option<(Lsn, &'a [u8])>,
    pub server_end: Lsn,
    pub wants_reply: bool,
}

impl<'a> FromSender<'a> {
    pub fn parse(message: &'a [u8]) -> Option<Self> {
        let (wal, server_end, wants_reply) = match message.first()? {
            b'w' => {
                let (header, bytes) = WalData::read_from_prefix(message).ok()?;
                (Some((Lsn(header.start.get()), bytes)), header.server_end, false)
            }
            b'k' => {
                let keepalive = Keepalive::read_from_bytes(message).ok()?;
                (None, keepalive.server_end, keepalive.reply != 0)
            }
            _ => return None,
        };
        Some(Self { wal, server_end: Lsn(server_end.get()), wants_reply })
    }
}

impl WalData {
    pub fn new(start: Lsn, end: Lsn) -> Self {
        Self { tag: b'w', start: start.0.into(), server_end: end.0.into(), time: now().into() }
    }
}

impl StandbyStatus {
    /// Reports no flush position. A source then never counts us as a synchronous standby, and at
    /// shutdown waits only for `written`.
    pub fn received(written: Lsn, wants_reply: bool) -> Self {
        let (written, none, time) = (written.0.into(), U64::ZERO, now().into());
        Self { tag: b'r', written, flushed: none, applied: none, time, reply: wants_reply.into() }
    }

    /// The replay position in a standby's message, if it is a status.
    pub fn applied(message: &[u8]) -> Option<Lsn> {
        let status = Self::read_from_bytes(message).ok().filter(|status| status.tag == b'r')?;
        Some(Lsn(status.applied.get()))
    }
}
