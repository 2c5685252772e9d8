//! The queueing sink: copies what an inner sink wants into batches, for other threads.

use std::sync::Arc;

use super::{Batch, Boundary, Broadcast, Record, RecordSink, Walked};
use crate::error::{Error, Result};
use crate::runtime::Stop;
use crate::wal::{Kind, Lsn};

pub struct Queue {
    broadcast: Arc<Broadcast>,
    pump_number: u64,
    stop: Stop,
    /// It grows to hold a whole chunk's records, so that the pump waits only between chunks.
    batch: Batch,
    /// Each is used again once no decoder has it. The decoders' queues bound their number.
    sent: Vec<Arc<Batch>>,
    wanted: Box<[bool; Kind::COUNT]>,
    header_only: bool,
}

impl Queue {
    /// For a pump whose records begin at `start`. `stop` ends a wait for a decoder.
    pub fn new(inner: &impl RecordSink, start: Lsn, broadcast: Arc<Broadcast>, stop: Stop) -> Self {
        let (mut wanted, mut batch) = (Box::new([false; Kind::COUNT]), Batch::default());
        Kind::all().for_each(|kind| wanted[kind.index()] = inner.wants(kind));
        batch.pump_start = Some(start);
        let (pump_number, header_only) = (broadcast.begin_pump(), inner.header_only());
        Self { broadcast, pump_number, stop, batch, sent: Vec::new(), wanted, header_only }
    }
}

impl RecordSink for Queue {
    #[inline(always)]
    fn wants(&self, kind: Kind) -> bool {
        self.wanted[kind.index()]
    }

    fn header_only(&self) -> bool {
        self.header_only
    }

    #[inline(always)]
    fn record(&mut self, record: &Record<'_>) {
        self.batch.push_record(record);
    }

    fn boundary(&mut self, boundary: &Arc<Boundary>) {
        self.batch.push_boundary(boundary);
    }

    fn flush(&mut self, walked: &Walked<'_>) -> Result<()> {
        (self.batch.walked, self.batch.received) = (walked.end, walked.received);
        self.batch.pump_number = self.pump_number;
        self.batch.marks.extend_from_slice(walked.marks);
        let free = self.sent.iter().position(|batch| Arc::strong_count(batch) == 1);
        let mut full = free.map(|place| self.sent.remove(place)).unwrap_or_default();
        std::mem::swap(Arc::get_mut(&mut full).expect("no decoder has it"), &mut self.batch);
        self.batch.clear();
        let is_sent = !self.stop.requested() && self.broadcast.send(&full, &self.stop);
        self.sent.push(full);
        is_sent.then_some(()).ok_or_else(Error::stopped)
    }
}
