//! `walpump status`.

use std::fmt::Display;
use std::path::PathBuf;

use indicatif::{HumanBytes, HumanCount};

use super::stdout::print;
use super::values::unless_empty;
use crate::error::Result;
use crate::monitor::status::{Attention, LoadStatus, Reason, SinkStatus, Status, status_of};
use crate::pgwire::ConnInfo;
use crate::source::slot_status::StandbyState;

/// Show where a running or stopped walpump is, and what needs attention
#[derive(clap::Args)]
#[command(after_help = "Examples:
  walpump status --state /var/lib/walpump
  walpump status --state /var/lib/walpump --json | jq .lag_bytes")]
pub struct Args {
    /// The state directory of `walpump run`
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
    /// Print one JSON object, with null for what is unknown
    #[arg(long)]
    json: bool,
    /// While walpump is stopped, reach the source this way. The stored way has no password
    #[arg(long, value_name = "URL", env = "WALPUMP_SOURCE", hide_env_values = true)]
    source: Option<String>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let source = unless_empty(&self.source).map(ConnInfo::parse).transpose()?;
        let status = status_of(&self.state, source.as_ref())?;
        print(&match self.json {
            true => serde_json::to_string(&status).expect("the status is plain data") + "\n",
            false => {
                lines(&status).iter().map(|(label, text)| format!("{label:<19}{text}\n")).collect()
            }
        })
    }
}

fn known(value: Option<impl Display>) -> String {
    value.map_or("unknown".into(), |value| value.to_string())
}

fn lines(status: &Status) -> Vec<(&'static str, String)> {
    let bytes = |bytes: Option<usize>| known(bytes.map(|bytes| HumanBytes(bytes as u64)));
    let at = &status.positions;
    let process = match (status.pid, &at.checkpoint) {
        (Some(pid), _) => format!("running as process {pid}"),
        (None, Some(_)) => "stopped".into(),
        (None, None) => "stopped, with no checkpoint to resume from".into(),
    };
    let mut lines = vec![
        ("walpump", process),
        ("source", known(status.source.as_ref())),
        ("slot", known(status.slot.as_ref())),
        ("source position", known(at.source.as_ref())),
        ("received", known(at.received.as_ref())),
        ("replayed", known(at.replayed.as_ref())),
        ("delivered", known(at.delivered.as_ref())),
        ("checkpoint", known(at.checkpoint.as_ref())),
        ("slot position", known(at.slot.as_ref())),
        ("lag in bytes", bytes(status.lag_bytes)),
        ("lag in seconds", known(status.lag_seconds.map(|seconds| format!("{seconds:.1}")))),
        ("WAL held", bytes(status.held_bytes)),
        ("held by", known(status.held_by.as_ref().map(|holder| &holder.detail))),
        ("load", load(&status.load)),
        ("holds", known(status.holds)),
        ("xid ceiling", known(status.xid_ceiling)),
    ];
    if !status.running {
        lines.retain(|(label, _)| !["received", "replayed", "holds"].contains(label));
    }
    lines.extend(status.standby.iter().map(|it| ("standby", standby(it))));
    if status.sinks.len() > 1 {
        lines.extend(status.sinks.iter().map(|it| ("sink", sink(it))));
    }
    lines.extend(status.pending_databases.iter().map(|name| ("pending database", name.clone())));
    lines.extend(status.attention.iter().map(|table| ("needs attention", attention(table))));
    lines.extend(status.problems.iter().map(|problem| ("problem", problem.clone())));
    lines.push((
        "last error",
        status.last_error.as_ref().map_or("none".into(), |error| {
            format!("{} (exit status {}): {}", error.time, error.exit_status, error.message)
        }),
    ));
    lines
}

fn standby(StandbyState { replayed, paused, receiving }: &StandbyState) -> String {
    let paused = if *paused { "; replay is paused" } else { "" };
    let cut_off = if *receiving { "" } else { "; not connected to a primary" };
    format!("has replayed {replayed}{paused}{cut_off}")
}

fn sink(sink: &SinkStatus) -> String {
    let (name, delivered) = (&sink.name, known(sink.delivered.as_ref()));
    let lag = known(sink.lag_bytes.map(|bytes| HumanBytes(bytes as u64)));
    let reading = if sink.catching_up { "; catching up by itself" } else { "" };
    format!("{name}: delivered {delivered}; lag {lag}{reading}; load {}", load(&sink.load))
}

fn load(load: &LoadStatus) -> String {
    if load.finished {
        return "finished".into();
    }
    let mut text = format!("incomplete; tables waiting: {}", known(load.tables_owed));
    if let Some(progress) = &load.progress {
        text += &format!("; {} rows so far", HumanCount(progress.rows));
        if let Some(table) = &progress.table {
            let (done, all) = (HumanBytes(progress.bytes_done), HumanBytes(progress.bytes));
            text += &format!("; at {table}, {done} of {all}");
        }
        text.extend(progress.obstacle.iter().flat_map(|obstacle| ["; ", obstacle]));
    }
    text
}

fn attention(Attention { database, table, reason, advice }: &Attention) -> String {
    let reason = match reason {
        Reason::LastError => "is named by the last error",
        Reason::Suspended => return format!("{table} in database {database} is suspended"),
        Reason::AwaitingLoad => "awaits its load",
        Reason::NoReplicaIdentity => "has no usable replica identity",
    };
    advice.clone().unwrap_or_else(|| format!("{table} in database {database} {reason}"))
}
