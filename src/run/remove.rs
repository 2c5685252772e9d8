//! Takes away what a run has made, even from a damaged or half-made state directory.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::catalog::LOG_FILE;
use crate::error::{Context, Error, Result};
use crate::monitor::status;
use crate::pgwire::{ConnInfo, quote_literal};
use crate::shadow::{self, DATA_DIR, PORT, SUPPORT_DIRS, WALSENDER_PORT, socket_path};
use crate::source::{archive, slot_status};
use crate::state::{
    CHECKPOINT, LAST_ERROR, ORIGIN, Origin, REACHED, STATUS_SOCKET, has_begun, reload_requests,
    require_state,
};

/// The origin comes last, so that an interrupted removal can be repeated.
const STORED: [&str; 5] = [CHECKPOINT.name, REACHED.name, LOG_FILE, LAST_ERROR.name, ORIGIN.name];

fn running(dir: &Path) -> Error {
    Error::retry(format!("walpump is running on {}. Stop it first", dir.display()))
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
        if status::is_running(dir)? {
            return Err(running(dir));
        }
        require_state(dir)?;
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
        let data_dir = self.dir.join(DATA_DIR);
        if self.has_begun && data_dir.is_dir() {
            shadow::take_over(&data_dir)?;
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
        self.paths()?.iter().try_for_each(|path| remove(path))?;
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
            Some(slot) => format!("SELECT pg_drop_replication_slot({});", quote_literal(slot)),
            None => "SELECT slot_name FROM pg_replication_slots WHERE slot_name ~ '^walpump_' AND NOT active;\n    \
                     SELECT pg_drop_replication_slot('...');  -- the one that no other walpump needs".into(),
        }
    }

    fn paths(&self) -> Result<Vec<PathBuf>> {
        let dir = self.dir;
        let mut paths = vec![dir.join(STATUS_SOCKET)];
        if self.has_begun {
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
        for name in STORED.iter().filter(|&&name| self.has_begun || name == LAST_ERROR.name) {
            paths.extend([dir.join(name).with_added_extension("new"), dir.join(name)]);
        }
        Ok(paths)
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

/// Links are not followed.
fn remove(path: &Path) -> Result<()> {
    let removed = match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        _ => fs::remove_file(path),
    };
    removed.context(|| format!("cannot remove {}", path.display()))
}
