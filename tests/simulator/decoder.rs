//! A subscription's thread, as `stages/decoder.rs` has it. It moves only when it would be woken.

use std::sync::Arc;
use std::time::Instant;

use crossbeam::channel::{Receiver, Select, unbounded};
use walpump::catalog::DescriptorLog;
use walpump::pump::Mark;
use walpump::reorder::Reorder;
use walpump::runtime::Stop;
use walpump::selection::Selection;
use walpump::subscribe::{Options, Position, Surroundings, TableState, Worker};
use walpump::telemetry::SinkProgress;
use walpump::wal::{Lsn, Major};

use crate::copier::{Requests, TableCopy};
use crate::database::{CALM, DATABASE, id};
use crate::note;
use crate::sink::FakeSink;
use crate::source::Source;
use crate::wal::{Pump, after};

pub struct Decoder {
    pub worker: Worker,
    pub copy: Option<TableCopy>,
    /// It has been given a command, or has more to do.
    pub is_awake: bool,
    progress: Arc<SinkProgress>,
    sink: FakeSink,
    requests: Receiver<TableCopy>,
    pump: Pump,
    /// From here on the sink must have the calm table as it is at the worker's position.
    calm_from: Option<Lsn>,
}

impl Decoder {
    pub fn open(
        (sink, loses): (&FakeSink, bool),
        position: &Position,
        log: &Arc<DescriptorLog>,
        source: &Source,
        now: Instant,
    ) -> Self {
        let ((tell, notices), (ask, requests)) = (unbounded(), unbounded());
        sink.store().open(position.sink.as_ref().map(|it| &it.bytes[..]), loses, tell);
        let progress = Arc::default();
        let with = Surroundings {
            log: log.reader(),
            reorder: Reorder::new(Major::V18, std::env::temp_dir(), position.mark.position()),
            sink: Box::new(sink.clone()),
            notices,
            copier: Some(Box::new(Requests(ask))),
            databases: vec![DATABASE],
            loads_at_first: vec![DATABASE],
            progress: Arc::clone(&progress),
            stop: Stop::default(),
        };
        let options = Options {
            selection: Selection {
                include: Vec::new(),
                exclude: vec!["public.x*".parse().unwrap()],
            },
            emits_commits: true,
            emits_messages: true,
            ..Options::default()
        };
        let mut worker = Worker::new(with, &options, position.clone(), now).unwrap();
        worker.barrier(now).unwrap();
        sink.store().answer_barrier();
        let has_calm = position.resume.roster.state(id(CALM)) == Some(&TableState::Streaming);
        Self {
            worker,
            copy: None,
            is_awake: true,
            progress,
            sink: sink.clone(),
            requests,
            pump: Pump::new(&position.mark),
            calm_from: has_calm.then_some(source.wal.end()),
        }
    }

    /// Takes a new pump, or one of its own if that starts too late. Returns where it reads from.
    pub fn read_from(&mut self, mark: &Mark, source: &Source) -> Lsn {
        self.worker.drop_batch();
        self.calm_from = self.calm_from.map(|from| from.max(self.pump.walked));
        (self.pump, self.is_awake) = (Pump::new(mark), true);
        match self.worker.accept(self.pump.batch_to(&source.wal, mark.position())) {
            true => mark.position(),
            false => self.read_from(&self.worker.mark().clone(), source),
        }
    }

    pub fn has_loaded_all(&self) -> bool {
        self.worker.is_settled() && self.progress.positions().suspended.is_empty()
    }

    fn is_woken(&self, now: Instant) -> bool {
        let mut select = Select::new();
        self.worker.listen(&mut select);
        self.is_awake
            || self.worker.due().is_some_and(|due| due <= now)
            || select.try_ready().is_ok()
    }

    /// It is offered a batch of up to `records`. `captured` is how far the descriptor log has come.
    pub fn step(&mut self, records: u64, source: &Source, captured: Lsn, now: Instant) {
        let end = after(self.pump.walked, records).min(source.flushed);
        if self.worker.wants_batch() && self.pump.walked < end {
            note!("  batch from {} to {end}", self.pump.walked);
            assert!(self.worker.accept(self.pump.batch_to(&source.wal, end)));
        } else if !self.is_woken(now) {
            return;
        }
        let walked = self.pump.walked;
        self.is_awake = self.worker.step(now, || walked == source.flushed).unwrap();
        let started = self.requests.try_iter().last().map(|copy| copy.note_writers(source));
        self.copy = started.or(self.copy.take()).filter(|copy| !copy.is_over());

        assert!(self.worker.wants_batch() || captured < walked, "the stream is held up");
        let mut store = self.sink.store();
        if std::mem::take(&mut store.has_loaded_calm) {
            self.calm_from = Some(source.wal.end());
        }
        if self.worker.wants_batch()
            && !source.fails_captures
            && self.calm_from.is_some_and(|from| from <= walked)
        {
            let rows =
                store.contents.tables[&CALM].rows.iter().map(|(key, (value, _))| (key, value));
            assert!(rows.eq(source.calm_rows_at(walked)), "the calm table is not as at {walked}");
        }
    }
}
