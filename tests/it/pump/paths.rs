//! The header-only path: it changes nothing, and each gate closes it when it should.

use std::collections::BTreeMap;
use std::iter::repeat;
use std::sync::Arc;

use walpump::pump::{
    Broadcast, CatalogWatch, Feed, Head, Keep, Mark, Queue, Queued, RecordSink, SkipLedger,
    Tracker, Verdict, Verdict::Shadow,
};
use walpump::runtime::Stop;
use walpump::wal::{Kind, Lsn, Major, Rmgr, record};

use super::rig::{Pumped, Spy, Wal};

fn header_only(pumped: &Pumped) -> u64 {
    pumped.counters.iter().map(|(_, counters)| counters.header_only).sum()
}

fn is_eligible(head: &Head) -> bool {
    let rmgrs = ["Btree", "Hash", "Gin", "Gist", "SPGist", "BRIN", "Sequence", "Generic"];
    let is_image = matches!(head.kind, Kind::IMAGE | Kind::HINT_IMAGE);
    head.verdict != Shadow && (is_image || rmgrs.contains(&&*head.kind.rmgr().to_string()))
}

#[test]
fn both_paths_give_the_same_bytes_statistics_state_and_verdicts() {
    for wal in Major::ALL.map(Wal::fixture) {
        let (mut lean, mut lean_pump) = wal.pump(Spy::lean());
        let (full, mut full_pump) = wal.pump(Spy::full());
        assert_eq!(full.result, Ok(()));
        let eligible = full_pump.sink().records.iter().map(|record| record.0).filter(is_eligible);
        assert!(eligible.eq(lean_pump.sink().headers.iter().copied()));
        assert_eq!(header_only(&lean), lean_pump.sink().headers.len() as u64);
        assert!(header_only(&lean) > 5000);
        lean.counters.iter_mut().for_each(|(_, counters)| counters.header_only = 0);
        assert!(lean == full);
        assert_eq!(lean_pump.sink().boundaries, full_pump.sink().boundaries);
    }
}

#[test]
fn a_sink_closes_the_path_for_what_it_wants_also_behind_a_queue() {
    let wal = Wal::fixture(Major::V18);
    let (_, mut open) = wal.pump(Spy::lean());
    let (direct, mut pump) = wal.pump(Spy::wanting([Rmgr::GIN, Rmgr::HEAP]));
    let (gin, rest): (Vec<Head>, _) =
        open.sink().headers.iter().partition(|head| head.kind.rmgr() == Rmgr::GIN);
    assert!(!gin.is_empty() && rest == pump.sink().headers);

    let mut inner = Spy::wanting([Rmgr::GIN, Rmgr::HEAP]);
    let broadcast = Arc::<Broadcast>::default();
    let ((batches, _), queue) =
        (broadcast.join(), Queue::new(&inner, Lsn::NONE, broadcast, Stop::default()));
    let (queued, mut queue_pump) = wal.pump(queue);
    queue_pump.flush().unwrap();
    for queued in batches.recv().unwrap().iter_from(0) {
        match queued {
            Queued::Record(record) => inner.record(&record),
            Queued::Boundary(boundary) => inner.boundary(boundary),
        }
    }
    assert!(queued == direct && inner.records == pump.sink().records);
    assert_eq!(inner.boundaries, pump.sink().boundaries);
}

#[test]
fn a_sink_that_refuses_headers_closes_the_path_also_behind_a_queue() {
    let wal = Wal::fixture(Major::V18);
    let refusing = || Spy { accepts_headers: false, ..Spy::lean() };
    assert_eq!(header_only(&wal.pump(refusing()).0), 0);
    let queue = Queue::new(&refusing(), Lsn::NONE, Arc::default(), Stop::default());
    assert_eq!(header_only(&wal.pump(queue).0), 0);
    assert_eq!(header_only(&wal.pump((Spy::lean(), Some(refusing()))).0), 0);
}

#[test]
fn the_path_is_closed_only_while_a_database_is_pending() {
    const CHUNK_BYTES: usize = 1 << 16;
    let (wal, watch, pending) = (Wal::fixture(Major::V18), Arc::<CatalogWatch>::default(), 10..20);
    let (feed, kept) = Feed::new(Arc::clone(&watch), Lsn::NONE, None);
    std::thread::spawn(move || std::iter::from_fn(|| kept.take()).for_each(|it| kept.pass(it)));
    let sizes = (0..).map(|chunk| {
        watch.set_database_pending(pending.contains(&chunk));
        CHUNK_BYTES
    });
    let (gated, mut pump) = wal.pump_from(wal.first_mark(), (feed, Spy::lean()), sizes);
    let (open, mut open_pump) = wal.pump(Spy::lean());
    let chunk_of = |head: &Head| (head.span.end - wal.start - 1) / CHUNK_BYTES;
    let (closed, rest): (Vec<Head>, _) =
        open_pump.sink().headers.iter().partition(|head| pending.contains(&chunk_of(head)));
    assert!(!closed.is_empty() && rest == pump.sink().1.headers && gated.bytes == open.bytes);
}

#[test]
fn a_shadow_relation_leaves_the_path_and_is_kept() {
    let wal = Wal::fixture(Major::V18);
    let (_, mut open) = wal.pump(Spy::lean());
    let headers = &open.sink().headers;
    let file = headers.iter().find(|head| head.kind.rmgr() == Rmgr::GIST).unwrap().locator;
    let mark = Mark { tracker: Tracker::new([(file, Keep::ShadowRelation)]), ..wal.first_mark() };
    let (pumped, mut pump) = wal.pump_from(mark, Spy::lean(), repeat(usize::MAX));
    assert!(headers.iter().filter(|head| head.locator != file).eq(&pump.sink().headers));

    let on_file = |wal: Wal| {
        let mut records = wal.records();
        records.retain(|(_, bytes)| {
            record::parse(bytes).unwrap().blocks.iter().any(|(block, ..)| block.locator == file)
        });
        records
    };
    let kept = on_file(Wal { bytes: pumped.bytes, ..wal });
    assert!(kept.len() > 1000 && kept == on_file(wal));
}

#[test]
fn the_ledger_closes_the_path_and_counts_exactly_what_was_dropped() {
    for wal in Major::ALL.map(Wal::fixture) {
        let (pumped, mut pump) = wal.pump((SkipLedger::default(), Spy::full()));
        assert_eq!(header_only(&wal.pump(SkipLedger::default()).0), 0);
        let (ledger, spy) = pump.sink();
        let mut dropped = BTreeMap::new();
        for ((_, after), (head, ..)) in
            (Wal { bytes: pumped.bytes, ..wal }).records().iter().zip(&spy.records)
        {
            let is_noop = record::parse(after).unwrap().header.kind() == Kind::NOOP;
            assert_eq!(is_noop, head.verdict != Shadow);
            if let Verdict::Decoder(reason) = head.verdict {
                let sum = dropped.entry((head.locator, head.kind.rmgr(), reason)).or_insert((0, 0));
                *sum = (sum.0 + 1, sum.1 + after.len() as u64);
            }
        }
        let counted = ledger.skips().into_iter().map(|skip| {
            let key = (skip.relation.unwrap_or_default(), skip.rmgr, skip.reason);
            (key, (skip.records, skip.bytes))
        });
        assert_eq!(counted.collect::<BTreeMap<_, _>>(), dropped);
    }
}
