//! All that keeps a run from being healthy, worded once for health, status, metrics and the log.

use super::observed::Observed;
use crate::telemetry::SinkProgress;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Party {
    /// It is no outage, but the run is not healthy yet.
    StartUp,
    Source,
    Slot,
    Archive,
    Shadow,
    Sink,
    Load,
    Table,
}

pub struct Trouble {
    pub party: Party,
    pub sink: Option<String>,
    /// Tells it from the others of its party and sink.
    pub subject: String,
    pub text: String,
    /// Whoever met it has logged its start.
    pub is_logged: bool,
}

impl Observed {
    pub fn source_trouble(&self) -> Option<String> {
        let lost =
            self.progress().source_lost.as_ref().map(|it| format!("the source is lost: {it}"));
        lost.or_else(|| self.stream.silence.stuck("the source has been silent"))
    }

    fn shadow_trouble(&self, is_shadow_open: bool) -> Option<(Party, String)> {
        let progress = self.progress();
        Some(match (is_shadow_open, progress.is_streaming, progress.shadow_problem.clone()) {
            (true, false, None) => (
                Party::StartUp,
                "starting: waiting for transactions that were open at the start".into(),
            ),
            (true, _, problem) => (Party::Shadow, problem?),
            (false, true, _) => (Party::Shadow, "the shadow is down".into()),
            (false, false, None) => (Party::StartUp, "starting: the shadow is not open yet".into()),
            (false, false, Some(stall)) => (Party::Shadow, format!("starting: {stall}")),
        })
    }

    pub fn troubles(&self, is_shadow_open: bool) -> Vec<Trouble> {
        let (mut troubles, is_lost) = (Vec::new(), self.progress().source_lost.is_some());
        let mut add = |party, subject: &str, text, is_logged| {
            troubles.push(Trouble { party, sink: None, subject: subject.into(), text, is_logged })
        };
        self.source_trouble()
            .into_iter()
            .for_each(|it| add(Party::Source, "the source", it, is_lost));
        if let Some(cause) = self.stream.slot_waits.failure() {
            add(Party::Slot, "the slot", cause, true);
        }
        if let Some(cause) = self.stream.archive_waits.failure() {
            add(Party::Archive, "the archive", cause, false);
        }
        if let Some((party, text)) = self.shadow_trouble(is_shadow_open) {
            add(party, "the shadow", text, false);
        }
        let sinks = self.sinks();
        for sink in &sinks {
            let place =
                if sinks.len() > 1 { format!("sink {}: ", sink.name) } else { String::new() };
            let mut add = |party, subject: &str, text: String| {
                let is_logged =
                    party == Party::Table || party == Party::Sink && sink.waits.failure().is_some();
                let (sink, subject) = (Some(sink.name.clone()), format!("{place}{subject}"));
                troubles.push(Trouble {
                    party,
                    sink,
                    subject,
                    text: format!("{place}{text}"),
                    is_logged,
                });
            };
            sink_trouble(sink).into_iter().for_each(|text| add(Party::Sink, "the sink", text));
            sink.load.stuck().into_iter().for_each(|text| add(Party::Load, "the load", text));
            for it in &sink.positions().suspended {
                add(
                    Party::Table,
                    &format!("{} in database {}", it.table, it.database),
                    it.to_string(),
                );
            }
        }
        troubles
    }
}

pub fn sink_trouble(sink: &SinkProgress) -> Option<String> {
    let failure = sink.waits.failure().map(|cause| format!("the sink is down: {cause}"));
    (failure.or_else(|| sink.waits.stuck("the sink has not taken what it was given")))
        .or_else(|| sink.positions().catch_up_failure.clone())
}
