//! Gives the stages what a set-up has found.

use std::sync::Arc;

use super::databases::home_database;
use super::options::Run;
use super::setup::Setup;
use crate::monitor::Observed;
use crate::shadow::DATA_DIR;
use crate::sink::Encoders;
use crate::source::archive::{self, Archive};
use crate::stages::{Live, Wiring};
use crate::state::{Checkpoint, StateDir};

pub fn wire(
    run: &Run<'_>,
    state_dir: &StateDir,
    Setup { origin, log, access, databases, .. }: &Setup,
    checkpoint: &Checkpoint,
    encoders: &Encoders,
    observed: &Arc<Observed>,
) -> Wiring {
    let names = databases.followed.clone();
    let loaded =
        names.iter().filter(|(_, name)| run.initial_load || checkpoint.awaited.contains(name));
    let loads_at_first = loaded.map(|&(oid, _)| oid).collect();
    archive::clean_up(&state_dir.path);
    let shown = Arc::clone(observed);
    let archive = run.restore_command.clone().map(|command| Archive {
        command,
        cluster: origin.cluster,
        state_dir: state_dir.path.clone(),
        control_file: state_dir.path.join(DATA_DIR).join("global/pg_control"),
        fingerprint: Box::new(move || *shown.stream.fingerprint()),
        waits: observed.stream.archive_waits.clone(),
        is_patient: run.until.is_none(),
    });
    Wiring {
        log: Arc::clone(log),
        databases: databases.oids(),
        home_database: home_database(run.source, run.databases, &names),
        name: origin.slot.clone(),
        encoders: encoders.clone(),
        spill_dir: state_dir.path.clone(),
        live: Some(Live {
            source: run.source.clone(),
            archive: archive.map(Arc::new),
            names,
            loads_at_first,
            shadow: Arc::clone(access),
        }),
        wants_messages: false.into(),
        broadcast: Arc::default(),
        observed: Arc::clone(observed),
    }
}
