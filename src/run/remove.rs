//! Takes away what a run has made, even from a damaged or half-made state directory.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

use super::state_files::{drop_slot_sql, paths, remove, settle_resync_anyway, stop_shadow};
use crate::error::{Context, Error, Result};
use crate::monitor::status;
use crate::pgwire::ConnInfo;
use crate::source::{archive, slot_status};
use crate::state::{ORIGIN, Origin, has_begun, require_state};

fn running(dir: &Path) -> Error {
    Error::retry(format!("walpump is running on {}. Stop it first", dir.display()))
}

pub fn require_stopped(dir: &Path) -> Result<()> {
    if status::is_running(dir)? { Err(running(dir)) } else { require_state(dir) }
}

pub struct Removal<'a> {
    dir: &'a Path,
    origin: Option<Origin>,
    has_begun: bool,
    pub slot: Option<String>,
}

impl<'a> Removal<'a> {
    /// Changes nothing, and takes no lock.
    pub fn plan(dir: &'a Path) -> Result<Self> {
        require_stopped(dir)?;
        let path = dir.join(ORIGIN.name);
        let origin: Option<Origin> = ORIGIN.load(&path).ok().flatten();
        let slot = origin.as_ref().map(|origin| origin.slot.clone());
        Ok(Self {
            dir,
            origin,
            has_begun: has_begun(dir),
            slot: slot.or_else(|| salvage_slot(&path)),
        })
    }

    /// `force`: also if the slot cannot be dropped.
    pub fn run(&self, source: Option<ConnInfo>, force: bool) -> Result<()> {
        let lock =
            File::open(self.dir).context(|| format!("cannot open {}", self.dir.display()))?;
        lock.try_lock().map_err(|_| running(self.dir))?;
        // A resync that is finished here leaves another slot.
        match self.has_begun && settle_resync_anyway(self.dir, source.as_ref())? {
            true => Self::plan(self.dir)?.run_locked(source, force),
            false => self.run_locked(source, force),
        }
    }

    fn run_locked(&self, source: Option<ConnInfo>, force: bool) -> Result<()> {
        if self.has_begun {
            stop_shadow(self.dir)?;
        }
        if self.has_begun
            && let Err(error) = self.drop_slot(source)
        {
            let left = format!("{error}\nOn the source, this frees its WAL:\n    {}", self.sql());
            if !force {
                return Err(Error::new(
                    error.class(),
                    format!(
                        "{left}\nThe state is kept. Try again, with --source if the source has moved or \
                     needs a password, or add --force to remove the state anyway"
                    ),
                ));
            }
            tracing::warn!("{left}");
        }
        if self.has_begun {
            archive::clean_up(self.dir);
        }
        paths(self.dir, self.has_begun)?.iter().try_for_each(|path| remove(path))?;
        match fs::remove_dir(self.dir) {
            Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => tracing::info!(
                "removed the state. {} has other files, which are kept",
                self.dir.display()
            ),
            // A mount point or a link stays, empty.
            _ => tracing::info!("removed the state in {}", self.dir.display()),
        }
        Ok(())
    }

    fn drop_slot(&self, source: Option<ConnInfo>) -> Result<()> {
        let damaged = || {
            Error::permanent(
                "cannot drop the slot: the file `origin`, which names it and the source, is damaged",
            )
        };
        let slot = self.slot.clone().ok_or_else(damaged)?;
        let stored = || ConnInfo::parse(&self.origin.as_ref().ok_or_else(damaged)?.source);
        let system = self.origin.as_ref().map(|origin| origin.cluster.system);
        let source = source.map_or_else(stored, Ok)?;
        let is_as_stored =
            self.origin.as_ref().is_some_and(|it| it.source == source.without_password());
        slot_status::drop_slot(source, is_as_stored, system, slot.clone())
            .context(|| format!("cannot drop slot {slot}"))?;
        tracing::info!("dropped slot {slot}");
        Ok(())
    }

    fn sql(&self) -> String {
        match &self.slot {
            Some(slot) => drop_slot_sql(slot),
            None => "SELECT slot_name FROM pg_replication_slots WHERE slot_name ~ '^walpump_' AND NOT active;\n    \
                     SELECT pg_drop_replication_slot('...');  -- the one that no other walpump needs".into(),
        }
    }
}

/// A damaged origin may still spell the slot's name.
fn salvage_slot(origin: &Path) -> Option<String> {
    let bytes = fs::read(origin).ok()?;
    let is_name = |it: &&[u8]| {
        it.strip_prefix(b"walpump_").is_some_and(|id| id.iter().all(u8::is_ascii_hexdigit))
    };
    String::from_utf8(bytes.windows(Origin::new_slot_name().len()).find(is_name)?.to_vec()).ok()
}
