//! A run of walpump: its state directory, capture, the checkpointer and a decoder for each sink.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use walpump::catalog::{DescriptorLog, Entry, Event};
use walpump::pump::Mark;
use walpump::state::Checkpoint;
use walpump::stored::{append_frame, take_frame};
use walpump::subscribe::{Durable, Position, TableState};
use walpump::wal::{Lsn, Oid, Timeline};

use crate::copier::TableCopy;
use crate::database::{DATABASE, id};
use crate::decoder::Decoder;
use crate::sink::FakeSink;
use crate::source::Source;
use crate::wal::{START, after, mark_at, marks_between};
use crate::{Dice, note};

pub struct Run {
    pub now: Instant,
    pub checkpoint: Checkpoint,
    pub sinks: BTreeMap<String, FakeSink>,
    pub decoders: BTreeMap<String, Decoder>,
    /// The reload requests that are still in the state directory, and who has answered each.
    pub requests: BTreeMap<PathBuf, (Oid, BTreeSet<String>)>,
    log: Arc<DescriptorLog>,
    log_path: PathBuf,
    synced_log_bytes: u64,
    /// How far capture has come with the shared pump, and that pump's marks.
    captured: Lsn,
    marks: VecDeque<Mark>,
    /// The source has let go of the WAL before this.
    released: Lsn,
}

impl Run {
    /// `log_path` has an empty log.
    pub fn new(log_path: &Path, source: &Source) -> Self {
        let log = Arc::new(DescriptorLog::open(log_path).unwrap());
        for event in [source.visible.attach(), Event::Start { from: START }] {
            log.head().append(Entry { at: START, database: DATABASE, event }).unwrap();
        }
        let checkpoint = Checkpoint {
            mark: mark_at(START),
            reached: (Timeline(1), START),
            whole_from: START,
            limits: Default::default(),
            awaited: Vec::new(),
            shadow_rels: Vec::new(),
            subscriptions: BTreeMap::new(),
            fingerprint: Default::default(),
            xid_ceiling: Default::default(),
        };
        Self {
            now: Instant::now(),
            checkpoint,
            sinks: BTreeMap::new(),
            decoders: BTreeMap::new(),
            requests: BTreeMap::new(),
            log,
            log_path: log_path.into(),
            synced_log_bytes: fs::metadata(log_path).unwrap().len(),
            captured: START,
            marks: VecDeque::new(),
            released: START,
        }
    }

    pub fn add_sink(&mut self, dice: &mut Dice, source: &Source) {
        let (is_replica, number) = (dice.below(2) == 0 || source.fails_captures, self.sinks.len());
        let name = format!("{}{number}", if is_replica { "replica" } else { "stream" });
        self.sinks.insert(name.clone(), FakeSink::new(is_replica));
        self.checkpoint.set_sinks(&Vec::from_iter(self.sinks.keys().cloned()));
        self.sinks[&name].store().added_at = self.checkpoint.subscriptions[&name].resume.delivered;
        self.save(source);
        self.start_decoders(dice, source);
    }

    fn start_decoders(&mut self, dice: &mut Dice, source: &Source) {
        for (name, position) in &self.checkpoint.subscriptions {
            if self.decoders.contains_key(name) {
                continue;
            }
            note!("  {name} starts after {}", position.resume.delivered);
            let sink = (&self.sinks[name], dice.below(2) == 0);
            let mut decoder = Decoder::open(sink, position, &self.log, source, self.now);
            for (path, (oid, _)) in self.requests.iter().filter(|(_, it)| !it.1.contains(name)) {
                decoder.worker.reload(id(*oid), path.clone());
            }
            self.decoders.insert(name.clone(), decoder);
        }
        self.reconnect(source);
    }

    /// A new shared pump starts at the checkpoint.
    pub fn reconnect(&mut self, source: &Source) {
        self.captured = self.checkpoint.mark.position();
        self.marks.clear();
        for decoder in self.decoders.values_mut() {
            let from = decoder.read_from(&self.checkpoint.mark, source);
            assert!(from >= self.released, "a pump needs WAL that is gone");
        }
    }

    pub fn fall_behind(&mut self, name: &str, source: &Source) {
        let decoder = self.decoders.get_mut(name).unwrap();
        let from = decoder.read_from(&decoder.worker.mark().clone(), source);
        assert!(from >= self.released, "a pump needs WAL that is gone");
    }

    /// Only the checkpoint and the log are left, and after a power cut only what was synced of that.
    pub fn crash(&mut self, dice: &mut Dice, source: &Source) {
        self.decoders.clear();
        if dice.below(2) == 0 {
            let file = File::options().write(true).open(&self.log_path).unwrap();
            file.set_len(self.synced_log_bytes).unwrap();
        }
        self.log = Arc::new(DescriptorLog::open(&self.log_path).unwrap());
        let mut stored = Vec::new();
        append_frame(&mut stored, &self.checkpoint);
        self.checkpoint = take_frame(&mut &stored[..]).ok().unwrap();
        self.requests.values_mut().for_each(|(_, answered_by)| answered_by.clear());
        self.start_decoders(dice, source);
    }

    /// Ends one decoder cleanly and starts it again, as a change of options does.
    pub fn restart(&mut self, name: &str, dice: &mut Dice, source: &Source) {
        let worker = &mut self.decoders.get_mut(name).unwrap().worker;
        assert!(worker.finish(self.now).unwrap());
        while worker.awaits_barrier().unwrap() && dice.below(4) > 0 {
            self.sinks[name].store().answer_barrier();
        }
        while self.save_position(name, source) {}
        self.decoders.remove(name);
        self.start_decoders(dice, source);
    }

    pub fn reload(&mut self, oid: Oid, request: PathBuf) {
        self.sinks.values().for_each(|sink| sink.store().spoil(oid));
        for decoder in self.decoders.values_mut() {
            decoder.worker.reload(id(oid), request.clone());
            decoder.is_awake = true;
        }
        self.requests.insert(request, (oid, BTreeSet::new()));
    }

    pub fn capture(&mut self, records: u64, source: &Source) {
        let (from, covered) = (self.captured, self.log.head().covered());
        self.captured = after(from, records).min(source.flushed);
        note!("  captured to {}", self.captured);
        for entry in source.wal.entries_between(from, self.captured).filter(|it| it.at > covered) {
            self.log.head().append(entry.clone()).unwrap();
        }
        self.log.advance(self.captured);
    }

    pub fn step(&mut self, name: &str, records: u64, source: &Source) {
        let covered = self.log.head().covered();
        self.decoders.get_mut(name).unwrap().step(records, source, covered, self.now);
    }

    pub fn copy_of(&mut self, name: &str) -> Option<&mut TableCopy> {
        self.decoders.get_mut(name)?.copy.as_mut()
    }

    /// Returns whether the sink had a new position.
    pub fn save_position(&mut self, name: &str, source: &Source) -> bool {
        let durable = self.decoders.get_mut(name).unwrap().worker.take_durable();
        let Some(Durable { position, answered, .. }) = durable else { return false };
        let (mark, delivered) = (position.mark.position(), position.resume.delivered);
        note!("  saved {delivered} from {mark}: {:?}", position.resume.roster.unsynced);
        self.checkpoint.subscriptions.insert(name.into(), position);
        self.save(source);
        for path in answered {
            self.requests.entry(path).and_modify(|(_, by)| _ = by.insert(name.into()));
        }
        self.requests.retain(|_, (_, answered_by)| answered_by.len() < self.sinks.len());
        true
    }

    fn save(&mut self, source: &Source) {
        let covered = self.log.head().covered();
        // The pump may be well ahead of capture.
        let pumped = self.marks.back().unwrap_or(&self.checkpoint.mark).position();
        self.marks.extend(marks_between(pumped, source.flushed));
        let usable = self.checkpoint.usable_marks(&self.marks, covered);
        if let Some(mark) = self.marks.drain(..usable).next_back() {
            self.checkpoint.mark = mark;
        }
        // This is `DescriptorLog::sync`, without the wait for a disk.
        let entry = Entry { at: covered, database: Oid::NONE, event: Event::Covered };
        self.log.head().append(entry).unwrap();
        self.synced_log_bytes = fs::metadata(&self.log_path).unwrap().len();

        self.released = self.released.max(self.checkpoint.oldest_mark().position());
        for (name, position) in &self.checkpoint.subscriptions {
            let ahead =
                source.commits.iter().rev().take_while(|it| it.1 > position.resume.delivered);
            let open = source.running.iter().filter(|it| it.commit_end.is_none());
            let needed = ahead.map(|it| it.0).chain(open.filter_map(|it| it.first_row)).min();
            assert!(needed.is_none_or(|it| it >= self.released), "{name} needs WAL that is gone");
        }
    }

    /// Whether the checkpoint owes nothing, and holds no more WAL than it must.
    pub fn is_at_rest(&self, source: &Source) -> bool {
        let is_done = |position: &Position| {
            let tables = source.visible.followed();
            let mut states = tables.map(|(oid, _)| position.resume.roster.state(id(oid)));
            position.resume.delivered == source.wal.end()
                && states.all(|it| it == Some(&TableState::Streaming))
        };
        self.requests.is_empty()
            && self.checkpoint.subscriptions.values().all(is_done)
            && marks_between(self.released, source.wal.end()).next().is_none()
    }
}
