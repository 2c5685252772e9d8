//! What the pump counts, and its sampled time per record, by resource manager.
//!
//! A clock read costs as much as a record, so only some records are timed. The gap to the next
//! timed record is drawn at random, which no period in the workload can follow. Its mean grows
//! with the count, so that rare resource managers get samples too; each sample is weighted by the
//! gap that it stands for, so that early records do not count for more.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use crate::wal::{Rmgr, Xid};

/// Gaps are uniform from 1 to this, once a resource manager is common.
const LONGEST_GAP: u64 = 1024;
const RECORDS_PER_GAP_STEP: u64 = 64;
const LONGEST_NS: u64 = 60_000_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub records: u64,
    pub bytes: u64,
    pub header_only: u64,
    pub to_shadow: u64,
}

#[derive(Clone, Default)]
struct Slot {
    counters: Counters,
    /// The record with this ordinal is timed.
    next_sample: u64,
    times: Option<Box<Histogram<u64>>>,
}

#[derive(Clone)]
pub struct PumpStats {
    slots: Box<[Slot; 256]>,
    /// The pump thread's CPU time inside the pump.
    pub cpu: Duration,
    /// The records that the shadow did not get, by the number of the pump's reason.
    pub skipped: [u64; 3],
    /// The highest xid that the pump has seen.
    pub xid_ceiling: Xid,
    clock_read: Duration,
    random: u64,
}

impl Default for PumpStats {
    fn default() -> Self {
        let mut reads: [Duration; 101] = std::array::from_fn(|_| Instant::now().elapsed());
        Self {
            slots: Box::new(std::array::from_fn(|_| Slot::default())),
            cpu: Duration::ZERO,
            skipped: Default::default(),
            xid_ceiling: Xid::NONE,
            clock_read: *reads.select_nth_unstable(50).1,
            random: 0x9E37_79B9_7F4A_7C15,
        }
    }
}

impl PumpStats {
    #[inline(always)]
    pub fn counters(&mut self, rmgr: Rmgr) -> &mut Counters {
        &mut self.slots[usize::from(rmgr.0)].counters
    }

    /// Starts a timer if the next record of this resource manager is one to time.
    #[inline(always)]
    pub fn start_sample(&self, rmgr: Rmgr) -> Option<Instant> {
        let slot = &self.slots[usize::from(rmgr.0)];
        (slot.counters.records == slot.next_sample).then(Instant::now)
    }

    #[cold]
    pub fn end_sample(&mut self, rmgr: Rmgr, started: Instant) {
        let nanoseconds = started.elapsed().saturating_sub(self.clock_read).as_nanos() as u64;
        self.random ^= self.random << 13;
        self.random ^= self.random >> 7;
        self.random ^= self.random << 17;
        let slot = &mut self.slots[usize::from(rmgr.0)];
        let gap = 1 + self.random % (slot.next_sample / RECORDS_PER_GAP_STEP).clamp(1, LONGEST_GAP);
        slot.next_sample += gap;
        let histogram = || Histogram::new_with_bounds(1, LONGEST_NS, 2).expect("valid bounds");
        let times = slot.times.get_or_insert_with(|| Box::new(histogram()));
        times.saturating_record_n(nanoseconds.max(1), gap);
    }

    /// The resource managers that had records, with their times in nanoseconds.
    pub fn by_rmgr(&self) -> impl Iterator<Item = (Rmgr, Counters, &Histogram<u64>)> {
        Rmgr::all().filter_map(|rmgr| {
            let slot = &self.slots[usize::from(rmgr.0)];
            Some((rmgr, slot.counters, slot.times.as_deref()?))
        })
    }

    pub fn total(&self) -> Counters {
        self.by_rmgr().fold(Counters::default(), |sum, (_, one, _)| Counters {
            records: sum.records + one.records,
            bytes: sum.bytes + one.bytes,
            header_only: sum.header_only + one.header_only,
            to_shadow: sum.to_shadow + one.to_shadow,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_are_few_and_weigh_every_record_alike() {
        let mut stats = PumpStats::default();
        let (total, mut samples, mut even) = (2_000_000, 0u64, 0u64);
        for ordinal in 0..total {
            let timer = stats.start_sample(Rmgr::BTREE);
            stats.counters(Rmgr::BTREE).records += 1;
            if let Some(started) = timer {
                stats.end_sample(Rmgr::BTREE, started);
                samples += 1;
                even += u64::from(ordinal % 2 == 0);
            }
        }
        let (_, _, times) = stats.by_rmgr().next().unwrap();
        assert!((total..total + LONGEST_GAP).contains(&times.len()));
        assert!(samples < total / 400, "{samples} samples");
        assert!((45..55).contains(&(100 * even / samples)), "{even} of {samples} are even");
    }
}
