//! A stream and a pump of its own for a subscription that has fallen behind, until it can rejoin.
//!
//! A pump gives the same batches from any mark, apart from where they are cut. So this one is cut off
//! at the very byte at which the shared pump's next batch begins.

use std::sync::Arc;

use crossbeam::channel::{Receiver, bounded, select};

use super::pumping::pump_chunks;
use super::slots::join;
use super::wiring::Wiring;
use crate::error::{Error, Result};
use crate::monitor::Observed;
use crate::pump::{Batches, Broadcast, Chunk, Mark};
use crate::runtime::{Consumer, Cores, Stop};
use crate::source::stream::Stream;
use crate::wal::Lsn;

/// It joins when it is this near to the shared pump, which keeps moving.
const NEAR_BYTES: usize = 1 << 20;
const CHUNKS: usize = 8;

/// Dropping it ends its threads.
pub struct CatchUp {
    stop: Stop,
    /// The shared batches that follow its own.
    ended: Receiver<Result<Batches>>,
}

impl CatchUp {
    pub fn start(wiring: &Arc<Wiring>, from: Mark) -> (Self, Batches) {
        let (own, stop, (end, ended)) = (Arc::<Broadcast>::default(), Stop::default(), bounded(1));
        let (batches, wiring, stopped) = (own.join().0, Arc::clone(wiring), stop.clone());
        Cores::allowed().spawn_unpinned("catch-up", move || {
            _ = end.send(read(&wiring, from, &own, &stopped));
        });
        (Self { stop, ended }, batches)
    }

    /// Call it once its own batches have ended.
    pub fn end(self) -> Result<Batches> {
        self.ended.recv().expect("it says how it ends")
    }
}

impl Drop for CatchUp {
    fn drop(&mut self) {
        self.stop.request();
    }
}

fn read(wiring: &Wiring, from: Mark, own: &Arc<Broadcast>, stop: &Stop) -> Result<Batches> {
    let (cluster, live) =
        (wiring.log.header.cluster, wiring.live.as_ref().expect("a drain has one sink"));
    // Only the shared stream makes sure that a source which comes back still has the same history.
    if let Some(lost) = &wiring.observed.progress().source_lost {
        return Err(Error::retry(lost));
    }
    // What is read a second time counts in no statistics.
    let (unobserved, intake_stop) = (&Observed::default(), &Stop::default());
    let stream = Stream::open(&live.source, cluster, None, &unobserved.stream, from.read_from())?
        .with_archive(wiring.archive());
    let ((intake, chunks), queue) = (Chunk::ring(CHUNKS), wiring.queue(&from, own, stop));
    let (history, received) = (stream.history.clone(), from.read_from());
    let mut approach = Approach { shared: &wiring.broadcast, received, joined: None, stop };
    std::thread::scope(|scope| {
        let streamed = scope.spawn(|| stream.run(intake, intake_stop));
        let (take, pass) = (|| approach.next_chunk(&chunks), |chunk| chunks.pass(chunk));
        let pumped = pump_chunks(cluster, from, queue, take, pass, unobserved, |_, _, _| {});
        intake_stop.request();
        // This wakes an intake that waits for room, while the shared pump may be waiting for us.
        drop(chunks);
        let streamed = join(streamed);
        pumped
            .map_err(|invalid| Stream::damaged(cluster, &history, &unobserved.stream, &invalid))?;
        match approach.joined.take() {
            Some((batches, at)) if at == approach.received => Ok(batches),
            _ => streamed.and(Err(Error::retry("the shared stream has moved on"))),
        }
    })
}

struct Approach<'a> {
    shared: &'a Broadcast,
    /// The end of the WAL that the own pump has had.
    received: Lsn,
    /// The shared batches, and the end of the WAL before the next of them.
    joined: Option<(Batches, Lsn)>,
    stop: &'a Stop,
}

impl Approach<'_> {
    fn next_chunk(&mut self, chunks: &Consumer<Chunk>) -> Option<Chunk> {
        if self.joined.is_none() && self.received + NEAR_BYTES >= self.shared.received() {
            self.joined = Some(self.shared.join());
        }
        if let Some((batches, at)) = &mut self.joined {
            // After a reconnection the shared pump is further back. What it repeats is passed over.
            while *at < self.received {
                *at = select! {
                    recv(batches) -> batch => batch.ok()?.received,
                    recv(self.stop.signal()) -> _ => return None,
                };
            }
        }
        let room = self.joined.as_ref().map_or(usize::MAX, |&(_, at)| at - self.received);
        let mut chunk = (room > 0).then(|| chunks.take_unless(self.stop))??;
        chunk.truncate(room);
        self.received += chunk.input().len();
        Some(chunk)
    }
}
