//! Deletes a state directory's files, or puts those that a resync has made in their place.
//!
//! A resync builds a whole state in [`DRAFT`]. Renaming that to [`READY`] is its one point of no
//! return: before it the draft is thrown away, and after it whoever comes next finishes the move.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::catalog::LOG_FILE;
use crate::error::{Context, Result};
use crate::pgwire::{ConnInfo, Connection, quote_literal};
use crate::shadow::{self, DATA_DIR, PORT, SUPPORT_DIRS, WALSENDER_PORT, socket_path};
use crate::source::{archive, slot_status};
use crate::state::{
    CHECKPOINT, LAST_ERROR, LAST_LOSS, ORIGIN, Origin, REACHED, STATUS_SOCKET, reload_requests,
};
use crate::{failpoint, stored};

pub const DRAFT: &str = ".resync";
const READY: &str = ".resynced";

/// The origin comes last, so that an interrupted removal can be repeated.
const STORED: [&str; 6] =
    [CHECKPOINT.name, REACHED.name, LOG_FILE, LAST_ERROR.name, LAST_LOSS.name, ORIGIN.name];

/// All that walpump may have made there. `has_begun`: a run has come as far as its slot.
pub fn paths(dir: &Path, has_begun: bool) -> Result<Vec<PathBuf>> {
    let mut paths = vec![dir.join(STATUS_SOCKET)];
    if has_begun {
        paths.extend(
            [DATA_DIR, shadow::LOG_FILE].iter().chain(&SUPPORT_DIRS).map(|name| dir.join(name)),
        );
        let socket = socket_path(dir, PORT);
        paths.extend([
            socket.with_added_extension("lock"),
            socket,
            socket_path(dir, WALSENDER_PORT),
        ]);
        paths.extend(reload_requests(dir)?.into_iter().map(|(path, _)| path));
    }
    for name in STORED.iter().filter(|&&name| has_begun || name == LAST_ERROR.name) {
        paths.extend([dir.join(name).with_added_extension("new"), dir.join(name)]);
    }
    Ok(paths)
}

/// Links are not followed.
pub fn remove(path: &Path) -> Result<()> {
    let removed = match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        _ => fs::remove_file(path),
    };
    removed.context(|| format!("cannot remove {}", path.display()))
}

/// Ends a shadow that a killed walpump has left.
pub fn stop_shadow(dir: &Path) -> Result<()> {
    let data_dir = dir.join(DATA_DIR);
    if data_dir.is_dir() { shadow::take_over(&data_dir).map(drop) } else { Ok(()) }
}

pub fn drop_slot_sql(slot: &str) -> String {
    format!("SELECT pg_drop_replication_slot({});", quote_literal(slot))
}

fn rename(from: &Path, to: &Path) -> Result<()> {
    let renamed = fs::rename(from, to).and_then(|()| stored::sync_parent(to));
    failpoint::reach("resync renamed");
    renamed.context(|| format!("cannot move {} to {}", from.display(), to.display()))
}

/// Makes the draft the state. The caller has the directory's lock.
pub fn adopt_draft(dir: &Path, source: &ConnInfo) -> Result<()> {
    rename(&dir.join(DRAFT), &dir.join(READY))?;
    settle_resync(dir, source).map(drop)
}

/// Finishes a resync that was cut short, or else takes it back. Returns whether it has finished one.
/// The caller has the directory's lock.
pub fn settle_resync(dir: &Path, source: &ConnInfo) -> Result<bool> {
    if [DRAFT, READY].iter().any(|name| dir.join(name).is_dir()) {
        // While the source is down, the files that name a slot must stay.
        Connection::open_replication(source).context(|| "cannot connect to the source")?;
    }
    settle_resync_anyway(dir, Some(source))
}

/// Like [`settle_resync`], but only warns of a slot that it cannot drop.
pub fn settle_resync_anyway(dir: &Path, source: Option<&ConnInfo>) -> Result<bool> {
    let (draft, ready) = (dir.join(DRAFT), dir.join(READY));
    if draft.is_dir() {
        give_up(&draft, source)?;
        remove(&draft)?;
    }
    if !ready.is_dir() {
        return Ok(false);
    }
    // The origin is moved first, and only once every other old file is gone.
    let origin = dir.join(ORIGIN.name);
    if ready.join(ORIGIN.name).exists() {
        give_up(dir, source)?;
        archive::clean_up(dir);
        paths(dir, true)?.iter().filter(|it| **it != origin).try_for_each(|it| remove(it))?;
        failpoint::reach("resync cleared");
        rename(&ready.join(ORIGIN.name), &origin)?;
    }
    for name in fs::read_dir(&ready)?.map(|it| Ok(it?.file_name())).collect::<Result<Vec<_>>>()? {
        rename(&ready.join(&name), &dir.join(&name))?;
    }
    remove(&ready).map(|()| true)
}

/// Ends the shadow and the slot of a state that is about to be deleted.
fn give_up(dir: &Path, source: Option<&ConnInfo>) -> Result<()> {
    stop_shadow(dir)?;
    let Ok(Some(Origin { cluster, slot, source: stored, .. })) = Origin::load(dir) else {
        return Ok(());
    };
    let drop_on = |server: ConnInfo| {
        let is_as_stored = server.without_password() == stored;
        slot_status::drop_slot(server, is_as_stored, Some(cluster.system), slot.clone())
    };
    let mut is_dropped = source.is_some_and(|it| drop_on(it.clone()).is_ok());
    // Two servers of one cluster, such as a primary and its restored copy, each have their own slots.
    let is_elsewhere = source.is_none_or(|it| it.without_password() != stored);
    if is_elsewhere {
        is_dropped |= ConnInfo::parse(&stored).and_then(drop_on).is_ok();
    }
    if !is_dropped {
        tracing::warn!(
            "slot {slot} is not dropped, as its cluster does not answer. If that is ever started \
             again, this frees its WAL:\n    {}",
            drop_slot_sql(&slot)
        );
    }
    Ok(())
}
