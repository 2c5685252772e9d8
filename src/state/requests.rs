//! Requests to reload a table. Each is a file, so that one can be made while walpump is stopped.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::decode::TableId;
use crate::error::{Context, Result};
use crate::pgwire::replication::now;
use crate::stored;

const PREFIX: &str = "reload-";

pub fn request_reload(state_dir: &Path, TableId { database, oid }: TableId) -> Result<PathBuf> {
    let path = state_dir.join(format!("{PREFIX}{database}-{oid}-{}", now()));
    let made = File::create(&path).and_then(|_| stored::sync_parent(&path));
    made.context(|| format!("cannot write {}", path.display())).map(|()| path)
}

/// A request is removed once a checkpoint has it.
pub fn reload_requests(state_dir: &Path) -> Result<Vec<(PathBuf, TableId)>> {
    let entries =
        fs::read_dir(state_dir).context(|| format!("cannot list {}", state_dir.display()))?;
    let request = |entry: fs::DirEntry| {
        let name = entry.file_name();
        let mut numbers = name.to_str()?.strip_prefix(PREFIX)?.split('-').map(str::parse);
        Some((
            entry.path(),
            TableId { database: numbers.next()?.ok()?, oid: numbers.next()?.ok()? },
        ))
    };
    Ok(entries.flatten().filter_map(request).collect())
}
