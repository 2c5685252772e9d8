//! What a run does before it streams: check the source and, the first time, make slot and shadow.

use std::sync::Arc;

use super::databases::Databases;
use super::run::Run;
use super::state::{Checkpoint, Origin, StateDir};
use crate::catalog::{DescriptorLog, Followed, LOG_FILE, LogHeader};
use crate::deliver::{Resume, Roster};
use crate::error::{Error, Result};
use crate::pgwire::Connection;
use crate::pump::{Keep, Mark, Tracker};
use crate::shadow::{Access, Binaries, DATA_DIR, Module, datadir};
use crate::source::{checks, slot};
use crate::wal::Lsn;
use crate::wal::frame::Cursor;

pub struct Setup {
    pub origin: Origin,
    pub binaries: Binaries,
    pub log: Arc<DescriptorLog>,
    pub access: Arc<Access>,
    pub databases: Databases,
    /// The source's flush position when it was checked.
    pub flush: Lsn,
}

pub fn set_up(run: &Run<'_>, state: &StateDir) -> Result<(Setup, Checkpoint)> {
    let (known, checkpoint) = (state.origin()?, state.checkpoint()?);
    if known.is_none() && state.path.join(DATA_DIR).exists() {
        return Err(Error::usage(format!(
            "{} has a `{DATA_DIR}` that walpump did not make. Give --state an empty directory",
            state.path.display()
        )));
    }
    let facts = checks::inspect(run.source, known.is_none())?;
    if let Some(known) = known.as_ref().filter(|_| checkpoint.is_some()) {
        checks::same_cluster(known.cluster.system, facts.cluster.system)?;
    }
    let binaries = Binaries::find(facts.cluster.major, run.pg_bin)?;
    let slot = known.as_ref().map_or_else(Origin::new_slot_name, |known| known.slot.clone());
    let (source, sink) = (run.source.without_password(), run.sink.to_stored()?);
    let origin = Origin { cluster: facts.cluster, slot, source, sink };
    if known.as_ref() != Some(&origin) {
        state.save_origin(&origin)?;
    }
    let mut checkpoint = match checkpoint {
        Some(checkpoint) => checkpoint,
        None => first_start(run, state, &origin)?,
    };
    checkpoint.limits = checkpoint.limits.max(facts.limits);
    let log = open_log(state, &checkpoint)?;
    let databases = Databases::resolve(run.databases, &facts.databases, &log)?;
    for name in &databases.pending {
        eprintln!(
            "walpump: database {name} does not exist. It will be followed once it is created"
        );
        if !checkpoint.awaited.contains(name) {
            checkpoint.awaited.push(name.clone());
        }
    }
    let mut names = facts.databases;
    let logged = |(&oid, it): (_, &Followed)| (oid, it.catalog.database.name.clone());
    names.extend(log.head().catalogs.databases.iter().map(logged));
    let module = module(run, state, &binaries);
    let access =
        Access { state_dir: state.path.clone(), superuser: facts.superuser, module, names };
    let (log, access, flush) = (Arc::new(log), Arc::new(access), facts.flush);
    Ok((Setup { origin, binaries, log, access, databases, flush }, checkpoint))
}

fn open_log(state: &StateDir, checkpoint: &Checkpoint) -> Result<DescriptorLog> {
    let path = state.path.join(LOG_FILE);
    let log = DescriptorLog::open(&path).map_err(Error::permanent)?;
    let (covered, resume) = (log.head().covered(), checkpoint.mark.position());
    if covered < resume {
        return Err(Error::permanent(format!(
            "the descriptor log {} is damaged: it ends at {covered}, before the checkpoint at \
             {resume}. Restore the state directory, or run `walpump remove` and start afresh",
            path.display()
        )));
    }
    Ok(log)
}

fn module(run: &Run<'_>, state: &StateDir, binaries: &Binaries) -> Result<Module, String> {
    if !run.use_module {
        return Err("--no-module was given".into());
    }
    Module::build(&state.path, binaries, &state.owner).map_err(|error| {
        eprintln!(
            "walpump: warning: {error}\nwalpump: running without the module: schema changes are \
             captured at commit, and values of extension types cannot be printed"
        );
        "the module could not be built".into()
    })
}

fn first_start(run: &Run<'_>, state: &StateDir, origin: &Origin) -> Result<Checkpoint> {
    let source = run.source;
    if let Some(warning) = checks::unlimited_slot(source)? {
        eprintln!("walpump: warning: {warning}");
    }
    eprintln!("walpump: first start: making slot {} and copying the catalogs", origin.slot);
    slot::create(&mut Connection::open_replication(source)?, &origin.slot)?;
    let made = copy_catalogs(run, state, origin);
    if made.is_err()
        && let Ok(mut connection) = Connection::open_replication(source)
    {
        // If nobody tries again, the slot would fill the source's disk.
        _ = slot::drop(&mut connection, &origin.slot);
    }
    made
}

fn copy_catalogs(run: &Run<'_>, state: &StateDir, origin: &Origin) -> Result<Checkpoint> {
    let (source, keep_going) = (run.source, || !run.stop.requested());
    let backup = datadir::create(&state.path.join(DATA_DIR), &state.owner, source, &keep_going)?;
    let checkpoint = Checkpoint {
        mark: Mark {
            cursor: Some(Cursor { next: backup.start, previous: Lsn::NONE }),
            serves_from: origin.cluster.segment_size.floor(backup.start),
            tracker: Tracker::new(backup.seed.files.iter().map(|&file| (file, Keep::Catalog))),
        },
        reached: (backup.timeline, backup.start),
        whole_from: backup.end.max(backup.seed.as_of),
        limits: Default::default(),
        awaited: Vec::new(),
        shadow_rels: run.shadow_rels.to_vec(),
        resume: Resume { delivered: backup.start, roster: Roster::default() },
        sink: None,
    };
    let header = LogHeader { cluster: origin.cluster, from: backup.start };
    DescriptorLog::create(&state.path.join(LOG_FILE), header)?;
    state.save_checkpoint(&checkpoint)?;
    Ok(checkpoint)
}
