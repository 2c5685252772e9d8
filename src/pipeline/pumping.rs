//! The pump's thread.

use super::Observed;
use crate::pump::{Chunk, Mark, Pump, RecordSink};
use crate::wal::frame::Invalid;
use crate::wal::page::Cluster;

/// Pumps until the chunks or the decoder end, or WAL is not valid. Each stage reports its own error.
pub fn pump_chunks(
    cluster: Cluster,
    start: Mark,
    sink: impl RecordSink,
    mut take: impl FnMut() -> Option<Chunk>,
    pass: impl Fn(Chunk),
    observed: &Observed,
    mut keep_mark: impl FnMut(Mark),
) -> Result<(), Invalid> {
    let mut pump = Pump::new(cluster, start, (sink, observed.skips().take()));
    let mut result = Ok(());
    while result.is_ok()
        && let Some(mut chunk) = take()
    {
        result = pump.process(&mut chunk, &mut observed.pump());
        pump.marks().for_each(&mut keep_mark);
        // The publisher comes first: the decoder may be waiting for a boundary in this chunk.
        pass(chunk);
        if pump.flush().is_err() {
            break;
        }
    }
    *observed.skips() = pump.sink().1.take();
    result
}
