//! What the pump tells its sinks, and how they opt in.

use std::sync::Arc;

use super::{Boundary, Head, Mark, Record, Tracker};
use crate::error::Result;
use crate::wal::{Fingerprint, Kind, Lsn};

/// Where the pump stands after a chunk.
pub struct Walked<'a> {
    /// Every record before this has been dispatched.
    pub end: Lsn,
    /// No other record ends by this, which may lie inside the next.
    pub received: Lsn,
    pub fingerprint: Fingerprint,
    pub tracker: &'a Tracker,
    /// Those made since the last flush.
    pub marks: &'a [Mark],
}

pub trait RecordSink {
    /// Whether the sink reads records of this kind. The answer must not change.
    fn wants(&self, kind: Kind) -> bool;

    /// Whether the sink accepts header-only records. The pump asks before each chunk.
    fn header_only(&self) -> bool {
        true
    }

    /// A record that took the header-only path.
    #[inline(always)]
    fn header(&mut self, _head: &Head) {}

    /// A record that the sink wants, before it is rewritten.
    fn record(&mut self, record: &Record<'_>);

    /// A record that the shadow gets, with its bytes as it is to replay them.
    #[inline(always)]
    fn kept(&mut self, _record: &Record<'_>, _bytes: &[u8], _tracker: &Tracker) {}

    /// A candidate boundary, before the record that raised it.
    fn boundary(&mut self, _boundary: &Arc<Boundary>) {}

    /// Ends a chunk. Only this call may wait or fail.
    fn flush(&mut self, _walked: &Walked<'_>) -> Result<()> {
        Ok(())
    }
}

impl<A: RecordSink, B: RecordSink> RecordSink for (A, B) {
    #[inline(always)]
    fn wants(&self, kind: Kind) -> bool {
        self.0.wants(kind) || self.1.wants(kind)
    }

    fn header_only(&self) -> bool {
        self.0.header_only() && self.1.header_only()
    }

    #[inline(always)]
    fn header(&mut self, head: &Head) {
        self.0.header(head);
        self.1.header(head);
    }

    #[inline(always)]
    fn record(&mut self, record: &Record<'_>) {
        if self.0.wants(record.head.kind) {
            self.0.record(record);
        }
        if self.1.wants(record.head.kind) {
            self.1.record(record);
        }
    }

    #[inline(always)]
    fn kept(&mut self, record: &Record<'_>, bytes: &[u8], tracker: &Tracker) {
        self.0.kept(record, bytes, tracker);
        self.1.kept(record, bytes, tracker);
    }

    fn boundary(&mut self, boundary: &Arc<Boundary>) {
        self.0.boundary(boundary);
        self.1.boundary(boundary);
    }

    fn flush(&mut self, walked: &Walked<'_>) -> Result<()> {
        self.0.flush(walked)?;
        self.1.flush(walked)
    }
}

impl<S: RecordSink> RecordSink for Option<S> {
    #[inline(always)]
    fn wants(&self, kind: Kind) -> bool {
        self.as_ref().is_some_and(|sink| sink.wants(kind))
    }

    fn header_only(&self) -> bool {
        self.as_ref().is_none_or(S::header_only)
    }

    #[inline(always)]
    fn header(&mut self, head: &Head) {
        if let Some(sink) = self {
            sink.header(head);
        }
    }

    #[inline(always)]
    fn record(&mut self, record: &Record<'_>) {
        if let Some(sink) = self {
            sink.record(record);
        }
    }

    #[inline(always)]
    fn kept(&mut self, record: &Record<'_>, bytes: &[u8], tracker: &Tracker) {
        self.iter_mut().for_each(|sink| sink.kept(record, bytes, tracker));
    }

    fn boundary(&mut self, boundary: &Arc<Boundary>) {
        self.iter_mut().for_each(|sink| sink.boundary(boundary));
    }

    fn flush(&mut self, walked: &Walked<'_>) -> Result<()> {
        self.iter_mut().try_for_each(|sink| sink.flush(walked))
    }
}
