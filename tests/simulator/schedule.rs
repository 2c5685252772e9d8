//! What happens next, by the dice: first with faults, then with writes alone, then with nothing.

use std::path::Path;
use std::time::Duration;

use walpump::error::Error;
use walpump::wal::Oid;

use crate::database::CALM;
use crate::decoder::Decoder;
use crate::run::Run;
use crate::source::Source;
use crate::{Dice, note, pick};

const MOST_STEPS: u64 = 500;
const MOST_SINKS: usize = 3;
const MOST_RUNNING: usize = 5;
/// For each of the last two phases.
const MOST_TURNS: u32 = 400;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Write,
    Commit,
    Reveal,
    Flush,
    Capture,
    Decode,
    /// A decoder moves while its pump has nothing for it.
    Wake,
    Copy,
    AnswerBarrier,
    SavePosition,
    Wait,
    Savepoint,
    Abort,
    Create,
    Alter,
    RenameLabel,
    Message,
    OpenOrCloseShadow,
    /// Some kind of step stops happening for a sink, or happens again.
    Stall,
    FailCopy,
    LoseRows,
    BreakTable,
    Reload,
    AddSink,
    Reconnect,
    FallBehind,
    Restart,
    Crash,
}

/// Each schedule scales these, and leaves out some of the rare ones altogether.
const WEIGHTS: [(Step, u64); 28] = [
    (Step::Write, 30),
    (Step::Commit, 16),
    (Step::Reveal, 12),
    (Step::Flush, 12),
    (Step::Capture, 16),
    (Step::Decode, 25),
    (Step::Wake, 60),
    (Step::Copy, 50),
    (Step::AnswerBarrier, 12),
    (Step::SavePosition, 12),
    (Step::Wait, 16),
    (Step::Savepoint, 6),
    (Step::Abort, 1),
    (Step::Create, 1),
    (Step::Alter, 6),
    (Step::RenameLabel, 2),
    (Step::Message, 2),
    (Step::OpenOrCloseShadow, 3),
    (Step::Stall, 5),
    (Step::FailCopy, 2),
    (Step::LoseRows, 4),
    (Step::BreakTable, 2),
    (Step::Reload, 3),
    (Step::AddSink, 1),
    (Step::Reconnect, 2),
    (Step::FallBehind, 1),
    (Step::Restart, 1),
    (Step::Crash, 2),
];

pub struct Schedule {
    pub source: Source,
    pub run: Run,
    dice: Dice,
    stalled: Vec<(Step, String)>,
}

impl Schedule {
    /// `log` has an empty descriptor log.
    pub fn new(seed: u64, log: &Path) -> Self {
        let mut dice = Dice(seed.wrapping_mul(0x9E37_79B9_7F4A_7C15));
        let source = Source::new(seed.is_multiple_of(4));
        let mut run = Run::new(log, &source);
        run.add_sink(&mut dice, &source);
        Self { source, run, dice, stalled: Vec::new() }
    }

    /// Panics if a check fails. Returns the dice's last state, which depends on all that has happened.
    pub fn play(mut self) -> u64 {
        self.with_faults();
        self.with_writes_alone();
        self.come_to_rest();
        self.dice.0
    }

    pub fn take_in_all(&mut self, steps: &[Step]) {
        for sink in Vec::from_iter(self.run.sinks.keys().cloned()) {
            steps.iter().for_each(|&step| self.take(step, &sink));
        }
    }

    pub fn turns(&mut self, count: u32) {
        (0..count).for_each(|number| self.turn(number));
    }

    fn with_faults(&mut self) {
        // Most schedules start with the first loads over.
        let turns = self.dice.below(3) as u32 * 4;
        self.turns(turns);
        let mut bag = Vec::new();
        for (step, weight) in WEIGHTS {
            let factor = self.dice.below(3) + u64::from(weight >= 10);
            bag.extend((0..weight * factor).map(|_| step));
        }
        for _ in 0..self.dice.below(MOST_STEPS) {
            let step = bag[self.dice.below(bag.len() as u64) as usize];
            let sink = pick(&mut self.dice, self.run.sinks.keys()).unwrap().clone();
            if self.stalled.iter().all(|it| (it.0, &it.1) != (step, &sink)) {
                note!("{step:?} ({sink})");
                self.take(step, &sink);
            }
        }
    }

    fn take(&mut self, step: Step, sink: &str) {
        use Step as S;
        let Self { dice, source, run, stalled } = self;
        let is_replica = run.sinks[sink].store().is_replica;
        let table = |dice: &mut Dice| {
            pick(dice, source.visible.tables.keys().copied().filter(|&oid| oid != CALM))
        };
        match step {
            S::Write | S::Savepoint | S::Create | S::Alter | S::RenameLabel | S::Message => {
                self.statement(step)
            }
            S::Commit => pick(dice, source.open()).into_iter().for_each(|it| source.commit(it)),
            S::Abort => pick(dice, source.open()).into_iter().for_each(|it| source.abort(it)),
            S::Reveal => {
                let places = 0..source.running.len();
                let committed = places.filter(|&it| source.running[it].commit_end.is_some());
                if let Some(who) = pick(dice, committed) {
                    source.reveal(who, dice.below(2) == 0);
                }
            }
            S::OpenOrCloseShadow if source.is_shadow_closed => source.open_shadow(),
            S::OpenOrCloseShadow => source.is_shadow_closed = source.fails_captures,
            S::Flush => source.flushed = source.wal.end(),
            S::Capture => run.capture(1 + dice.below(16), source),
            S::Decode => run.step(sink, 1 + dice.below(12), source),
            S::Wake => run.step(sink, 0, source),
            S::Copy => run.copy_of(sink).into_iter().for_each(|copy| copy.step(dice, source)),
            S::AnswerBarrier => run.sinks[sink].store().answer_barrier(),
            // What a position leaves out matters only until the next one is saved.
            S::SavePosition if run.save_position(sink, source) && dice.below(8) == 0 => {
                note!("  crash");
                run.crash(dice, source);
            }
            S::Wait => run.now += Duration::from_millis(4 << dice.below(12)),
            S::Stall => {
                let kinds = [S::Decode, S::Copy, S::AnswerBarrier, S::Capture, S::Reveal, S::Flush];
                stalled.retain(|_| dice.below(3) > 0);
                stalled.extend(pick(dice, kinds).map(|step| (step, sink.into())));
            }
            S::FailCopy => {
                // A stream's run stops at an error that will not pass.
                let is_permanent = is_replica && dice.below(2) == 0;
                let error =
                    if is_permanent { Error::permanent("refused") } else { Error::retry("cut") };
                run.copy_of(sink).into_iter().for_each(|copy| copy.fail(error.clone()));
            }
            S::LoseRows if is_replica => {
                table(dice).into_iter().for_each(|oid| run.sinks[sink].store().lose_rows(oid));
            }
            S::BreakTable if is_replica => {
                run.sinks[sink].store().broken = table(dice).filter(|_| dice.below(3) > 0);
            }
            S::Reload => {
                let request = dice.0.to_string();
                table(dice).into_iter().for_each(|oid| run.reload(oid, (&request).into()));
            }
            S::AddSink if run.sinks.len() < MOST_SINKS => run.add_sink(dice, source),
            S::Reconnect => run.reconnect(source),
            S::FallBehind => run.fall_behind(sink, source),
            S::Restart => run.restart(sink, dice, source),
            S::Crash => run.crash(dice, source),
            S::SavePosition | S::LoseRows | S::BreakTable | S::AddSink => {}
        }
    }

    fn statement(&mut self, step: Step) {
        let Self { dice, source, run, .. } = self;
        let new = (source.running.len() < MOST_RUNNING).then_some(None);
        let Some(who) = pick(dice, source.open().into_iter().map(Some).chain(new)) else { return };
        let who = who.unwrap_or_else(|| source.begin());
        let is_read =
            |oid| run.decoders.values().any(|it| it.copy.as_ref().is_some_and(|it| it.reads(oid)));
        match step {
            Step::Savepoint => source.savepoint(dice, who),
            Step::Message => source.message(who, dice.below(2) == 0),
            Step::Create => _ = source.create(who),
            Step::Alter => source.alter(dice, who, is_read),
            Step::RenameLabel => source.rename_label(who),
            _ => _ = source.write(dice, who, None),
        }
    }

    /// Everything of walpump's moves a little, and time passes.
    fn turn(&mut self, number: u32) {
        self.source.flushed = self.source.wal.end();
        self.run.capture(64, &self.source);
        for sink in Vec::from_iter(self.run.sinks.keys().cloned()) {
            note!("turn {number} ({sink})");
            for _ in 0..4 {
                self.take(Step::Copy, &sink);
                self.take(Step::Decode, &sink);
            }
            self.take(Step::AnswerBarrier, &sink);
            self.run.save_position(&sink, &self.source);
        }
        // A table may rest for minutes, so time passes faster while no load is under way.
        let is_loading = self.run.decoders.values().any(|it| it.copy.is_some());
        self.run.now +=
            Duration::from_millis(if is_loading { 100 } else { 1000 * u64::from(number) });
    }

    fn reveal_all_but(&mut self, count: usize) {
        while self.source.running.len() > count {
            self.source.reveal(0, true);
        }
    }

    /// At every moment, each table has a commit that is in WAL and not yet visible.
    fn with_writes_alone(&mut self) {
        self.source.open_shadow();
        self.source.open().into_iter().for_each(|who| self.source.commit(who));
        self.run.sinks.values().for_each(|sink| sink.store().broken = None);
        for number in 0..MOST_TURNS {
            self.turn(number);
            if self.run.decoders.values().all(Decoder::has_loaded_all) && number > 1 {
                return;
            }
            self.reveal_all_but(usize::from(number > 0));
            let (who, tables) = (self.source.begin(), &self.source.visible.tables);
            for oid in Vec::<Oid>::from_iter(tables.keys().copied()) {
                while !self.source.write(&mut self.dice, who, Some(oid)) {}
            }
            self.source.commit(who);
        }
        panic!("a load does not finish under writes");
    }

    pub fn come_to_rest(&mut self) {
        self.reveal_all_but(0);
        let is_at_rest = (0..MOST_TURNS).any(|number| {
            self.turn(number);
            // The checkpoint does not yet show what a sink has only just asked for.
            number > 1 && self.run.is_at_rest(&self.source)
        });
        assert!(is_at_rest, "it does not come to rest: {:#?}", self.run.checkpoint.subscriptions);
        for (name, sink) in &self.run.sinks {
            note!("comparing {name}");
            sink.store().assert_equals(&self.source);
        }
    }
}
