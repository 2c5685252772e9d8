//! WAL as a pump would have parsed it, and a pump that makes batches of it.

use std::sync::Arc;

use walpump::catalog::{Entry, Event};
use walpump::pump::{
    Batch, Boundary, Broadcast, Head, Mark, Queue, Reason, Record, RecordSink, Tracker, Verdict,
    Walked,
};
use walpump::reorder::Reorder;
use walpump::runtime::Stop;
use walpump::wal::frame::{Cursor, Span};
use walpump::wal::{Kind, Locator, Lsn, Major, Oid, Xid};

use crate::database::{DATABASE, TABLESPACE, locator};

pub const START: Lsn = Lsn(1 << 20);
const RECORD_BYTES: usize = 0x100;
const RECORDS_PER_MARK: usize = 4;

/// A record's payload.
pub struct Body {
    kind: Kind,
    locator: Locator,
    block: Vec<u8>,
    main: Vec<u8>,
}

struct Logged {
    top: Xid,
    xid: Xid,
    body: Body,
    boundary: Option<Arc<Boundary>>,
    /// What capture will log when it comes to this record.
    entry: Option<Entry>,
}

/// All records have one length, so a position tells which record is there.
#[derive(Default)]
pub struct Wal(Vec<Logged>);

/// A row has the value that it replaces too, so that a sink can tell when it has missed one.
fn tuple(words: [u32; 3]) -> Vec<u8> {
    [&[3, 0, 0, 0, 24, 0], words.map(u32::to_le_bytes).as_flattened()].concat()
}

/// The key, the value and the value before. Zero stands for none.
pub fn read_tuple(tuple: &[u8]) -> [u32; 3] {
    std::array::from_fn(|index| u32::from_le_bytes(tuple[6..].as_chunks().0[index]))
}

impl Body {
    pub fn row(file: Oid, key: u32, old: Option<u32>, new: Option<u32>) -> Self {
        let row = tuple([key, new.unwrap_or(0), old.unwrap_or(0)]);
        let (kind, block, main) = match (old, new) {
            (None, _) => (Kind::INSERT, row, vec![0, 0, 0x08]),
            (_, Some(_)) => (Kind::UPDATE, row, [&[0; 7][..], &[0x10], &[0; 6]].concat()),
            (_, None) => (Kind::DELETE, Vec::new(), [&[0; 7][..], &[0x04], &row].concat()),
        };
        Self { kind, locator: locator(file), block, main }
    }

    pub fn truncate(table: Oid) -> Self {
        Self::of_words(Kind::TRUNCATE, &[DATABASE.0, 1, 0, table.0])
    }

    pub fn message(is_transactional: bool) -> Self {
        Self::of_words(Kind::MESSAGE, &[DATABASE.0, is_transactional.into(), 1, 0, 0, 0, 0])
    }

    /// A commit or an abort.
    pub fn outcome(kind: Kind) -> Self {
        Self::of_words(kind, &[1, 0, 1, DATABASE.0, TABLESPACE.0])
    }

    fn of_words(kind: Kind, words: &[u32]) -> Self {
        let main = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        Self { kind, locator: Locator::default(), block: Vec::new(), main }
    }
}

pub fn after(lsn: Lsn, records: u64) -> Lsn {
    lsn + records as usize * RECORD_BYTES
}

fn index(lsn: Lsn) -> usize {
    (lsn - START) / RECORD_BYTES
}

pub fn mark_at(lsn: Lsn) -> Mark {
    let cursor = Some(Cursor { next: lsn, previous: Lsn::NONE });
    Mark { cursor, first_page: lsn, tracker: Tracker::new([]) }
}

/// Those that a pump makes on its way from one position to the other.
pub fn marks_between(from: Lsn, to: Lsn) -> impl Iterator<Item = Mark> {
    let places = (index(from) + 1..=index(to)).filter(|it| it.is_multiple_of(RECORDS_PER_MARK));
    places.map(|place| mark_at(after(START, place as u64)))
}

impl Wal {
    pub fn end(&self) -> Lsn {
        after(START, self.0.len() as u64)
    }

    pub fn push(&mut self, top: Xid, xid: Xid, body: Body, boundary: Option<(Boundary, Event)>) {
        let with_entry = |(boundary, event): (Boundary, _)| {
            let entry = Entry { at: boundary.order(), database: DATABASE, event };
            (Arc::new(boundary), entry)
        };
        let (boundary, entry) = boundary.map(with_entry).unzip();
        self.0.push(Logged { top, xid, body, boundary, entry });
    }

    /// An entry that no boundary calls for, at a record that means nothing.
    pub fn push_entry(&mut self, event: Event) {
        let entry = Some(Entry { at: after(self.end(), 1), database: DATABASE, event });
        let (xid, body) = (Xid(3), Body::outcome(Kind::ABORT));
        self.0.push(Logged { top: xid, xid, body, boundary: None, entry });
    }

    pub fn entries_between(&self, from: Lsn, to: Lsn) -> impl Iterator<Item = &Entry> {
        self.0[index(from)..index(to)].iter().filter_map(|it| it.entry.as_ref())
    }
}

pub struct Pump {
    pub walked: Lsn,
    queue: Queue,
    batches: walpump::pump::Batches,
    tracker: Tracker,
}

impl Pump {
    pub fn new(from: &Mark) -> Self {
        let (walked, broadcast) = (from.position(), Arc::<Broadcast>::default());
        let (batches, wanted) = (broadcast.join().0, Reorder::new(Major::V18, "".into(), walked));
        let queue = Queue::new(&wanted, walked, broadcast, Stop::default());
        Self { walked, queue, batches, tracker: from.tracker.clone() }
    }

    pub fn batch_to(&mut self, wal: &Wal, end: Lsn) -> Arc<Batch> {
        let marks = &Vec::from_iter(marks_between(self.walked, end));
        for Logged { top, xid, body, boundary, .. } in &wal.0[index(self.walked)..index(end)] {
            boundary.iter().for_each(|boundary| self.queue.boundary(boundary));
            let head = Head {
                span: Span { start: self.walked, end: after(self.walked, 1) },
                length: RECORD_BYTES as u32,
                xid: *xid,
                kind: body.kind,
                info: 0x80,
                verdict: Verdict::Decoder(Reason::UserRelation),
                locator: body.locator,
            };
            let (top, origin, pages) = (*top, Default::default(), Default::default());
            self.queue.record(&Record {
                head,
                top,
                origin,
                pages,
                block: &body.block,
                main: &body.main,
            });
            self.walked = head.span.end;
        }
        let (fingerprint, tracker) = (Default::default(), &self.tracker);
        self.queue.flush(&Walked { end, received: end, fingerprint, tracker, marks }).unwrap();
        self.batches.try_recv().unwrap()
    }
}
