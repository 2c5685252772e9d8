//! The pump's thread.

use crate::monitor::Observed;
use crate::pump::{Chunk, Mark, Pump, RecordSink};
use crate::wal::frame::Invalid;
use crate::wal::page::Cluster;
use crate::wal::{Fingerprint, Lsn};

/// Pumps until the chunks or a later stage end, or WAL is not valid. Each stage reports its own error.
///
/// `before_flush` comes after each chunk, before any sink hands it on.
pub fn pump_chunks<S: RecordSink>(
    cluster: Cluster,
    start: Mark,
    sink: S,
    mut take: impl FnMut() -> Option<Chunk>,
    pass: impl Fn(Chunk),
    observed: &Observed,
    mut before_flush: impl FnMut(&[Mark], Lsn, Fingerprint),
) -> Result<(), Invalid> {
    let mut pump = Pump::new(cluster, start, (sink, observed.skips().take()));
    let mut result = Ok(());
    while result.is_ok()
        && let Some(mut chunk) = take()
    {
        result = pump.process(&mut chunk, &mut observed.pump());
        pass(chunk);
        before_flush(pump.marks(), pump.walked(), pump.fingerprint());
        if pump.flush().is_err() {
            break;
        }
    }
    *observed.skips() = pump.sink().1.take();
    result
}
