//! Builds the shadow's data directory from a base backup. Only files on an allow-list are written.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use indicatif::{ProgressBar, ProgressFinish};

use super::{Owner, locales, take_over};
use crate::error::{Context, Error, Result};
use crate::pgwire::ConnInfo;
use crate::source::backup::{Archive, BaseBackup};
use crate::source::checks;
use crate::source::seed::{self, Seed};
use crate::source::shadow_relations::ShadowRelationFilter;
use crate::telemetry::log;
use crate::wal::{Locator, Lsn, Oid, Timeline};

/// The directories that a server expects to find, if only empty.
const SKELETON: [&str; 18] = [
    "base",
    "global",
    "pg_commit_ts",
    "pg_dynshmem",
    "pg_logical/mappings",
    "pg_logical/snapshots",
    "pg_multixact/members",
    "pg_multixact/offsets",
    "pg_notify",
    "pg_replslot",
    "pg_serial",
    "pg_snapshots",
    "pg_stat",
    "pg_subtrans",
    "pg_tblspc",
    "pg_twophase",
    "pg_wal/archive_status",
    "pg_xact",
];

#[derive(Debug)]
pub struct Backup {
    /// Replay begins here, on this timeline.
    pub start: Lsn,
    pub timeline: Timeline,
    /// The shadow cannot open before it has replayed this far.
    pub end: Lsn,
    pub seed: Seed,
}

/// Fills `dir` with the source's catalogs and the chosen tables, durably, in place of all it held.
pub fn create(
    dir: &Path,
    owner: &Owner,
    source: &ConnInfo,
    choice: &ShadowRelationFilter<'_>,
    keep_going: &dyn Fn() -> bool,
) -> Result<Backup> {
    if dir.exists() {
        take_over(dir)?;
        fs::remove_dir_all(dir).context(|| format!("cannot clear {}", dir.display()))?;
    }
    SKELETON.iter().try_for_each(|name| owner.create_dir(&dir.join(name)))?;

    let doing = || "cannot copy the source's catalogs";
    let mut backup = BaseBackup::start(source, keep_going).context(doing)?;
    let (start, timeline) = (backup.start, backup.timeline);
    let seed = seed::read(source, choice, keep_going).context(doing)?;
    let catalogs = seed.files.iter().filter(|(_, keep)| keep.has_pages()).map(|(file, _)| file);
    let kept = catalogs.chain(&seed.shadow_relations.files).copied().collect();
    let landing = Landing { dir, owner, kept };
    let progress = progress_bar(backup.estimated_bytes);
    while let Some(archive) = backup.next_archive().context(doing)? {
        landing.unpack(archive, progress.wrap_read(&mut backup)).context(doing)?;
    }
    let end = backup.finish().context(doing)?;
    locales::provide(&dir.join(".."), owner, &checks::locales(source).context(doing)?)?;
    let synced = nix::unistd::syncfs(File::open(dir)?).map_err(io::Error::from);
    synced.context(|| format!("cannot sync {}", dir.display()))?;
    Ok(Backup { start, timeline, end, seed })
}

/// The tablespace and OID of each database, for the directory that has its catalogs.
pub fn database_homes(dir: &Path) -> Result<Vec<(Oid, Oid)>> {
    let (mut homes, mut unread) = (Vec::new(), vec![String::from("base"), "pg_tblspc".into()]);
    while let Some(name) = unread.pop() {
        let path = dir.join(&name);
        if let Some(home) = relation_dir(&Vec::from_iter(name.split('/'))) {
            homes.extend(path.join("pg_filenode.map").exists().then_some(home));
        } else {
            for entry in
                fs::read_dir(&path).context(|| format!("cannot list {}", path.display()))?
            {
                let entry = entry?;
                let is_dir = entry.file_type()?.is_dir();
                unread.extend(is_dir.then(|| format!("{name}/{}", entry.file_name().display())));
            }
        }
    }
    Ok(homes)
}

fn progress_bar(total_bytes: u64) -> ProgressBar {
    let bar =
        log::progress_bar("walpump: base backup {wide_bar} {bytes}/{total_bytes}, {eta} left");
    bar.set_length(total_bytes);
    bar.with_finish(ProgressFinish::AndClear)
}

/// Where the archives of a backup are unpacked.
pub struct Landing<'a> {
    pub dir: &'a Path,
    pub owner: &'a Owner,
    /// Files that are wanted although their numbers are in the user range.
    pub kept: HashSet<Locator>,
}

impl Landing<'_> {
    pub fn unpack(&self, archive: Archive, tar: impl Read) -> Result<()> {
        let prefix = match archive {
            Archive::DataDirectory => String::new(),
            Archive::Tablespace(oid) => format!("pg_tblspc/{oid}/"),
        };
        // PostgreSQL writes no long names or other extensions, which would be read into memory whole.
        for entry in tar::Archive::new(tar).entries()?.raw(true) {
            let mut entry = entry?;
            let name = format!("{prefix}{}", String::from_utf8_lossy(&entry.path_bytes()));
            let parts: Vec<_> = name.split('/').filter(|part| !["", "."].contains(part)).collect();
            let path = self.dir.join(parts.join("/"));
            let kind = entry.header().entry_type();
            if kind.is_dir() && is_wanted_dir(&parts) {
                self.owner.create_dir(&path)?;
            } else if kind.is_file() && is_wanted_file(&parts, &self.kept) {
                let mut file = self.owner.append_to(&path)?;
                let copied = file.set_len(0).and_then(|()| io::copy(&mut entry, &mut file));
                if copied.context(|| path.display())? != entry.size() {
                    return Err(Error::retry(format!("the backup ends inside {name}")));
                }
            }
        }
        Ok(())
    }
}

// Every part of a wanted path is matched in full, so none can be ".." and lead outside.

fn is_wanted_dir(parts: &[&str]) -> bool {
    match parts {
        ["pg_tblspc", oid, version] => number(oid).is_some() && is_version_dir(version),
        _ => relation_dir(parts).is_some(),
    }
}

fn is_wanted_file(parts: &[&str], kept: &HashSet<Locator>) -> bool {
    match parts {
        ["PG_VERSION" | "backup_label"] | ["global", "pg_control"] => true,
        ["pg_xact" | "pg_commit_ts" | "pg_twophase", name]
        | ["pg_multixact", "members" | "offsets", name] => {
            name.bytes().all(|byte| byte.is_ascii_hexdigit())
        }
        [dir @ .., "PG_VERSION" | "pg_filenode.map"] => relation_dir(dir).is_some(),
        [dir @ .., name] => relation_dir(dir).zip(relation_file(name)).is_some_and(
            |((tablespace, database), file)| {
                file.is_shadow_catalog() || kept.contains(&Locator { tablespace, database, file })
            },
        ),
        [] => false,
    }
}

/// The tablespace and database whose relations a directory holds.
fn relation_dir(parts: &[&str]) -> Option<(Oid, Oid)> {
    const DEFAULT_TABLESPACE: Oid = Oid(1663);
    const GLOBAL_TABLESPACE: Oid = Oid(1664);
    match parts {
        ["global"] => Some((GLOBAL_TABLESPACE, Oid::NONE)),
        ["base", database] => Some((DEFAULT_TABLESPACE, number(database)?)),
        ["pg_tblspc", tablespace, version, database] if is_version_dir(version) => {
            number(tablespace).zip(number(database))
        }
        _ => None,
    }
}

/// The file number in a name such as `1259`, `1259_fsm` or `1259.2`.
fn relation_file(name: &str) -> Option<Oid> {
    let (fork, segment) = name.split_once('.').unwrap_or((name, "0"));
    let file = ["_fsm", "_vm", "_init"].iter().find_map(|suffix| fork.strip_suffix(suffix));
    number(segment).and(number(file.unwrap_or(fork)))
}

/// As in `PG_15_202209061`.
fn is_version_dir(name: &str) -> bool {
    name.strip_prefix("PG_").is_some_and(|rest| rest.split('_').all(|part| number(part).is_some()))
}

/// A number, if it is spelled as PostgreSQL would.
fn number(text: &str) -> Option<Oid> {
    text.parse().ok().filter(|oid: &Oid| oid.to_string() == text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_catalogs_and_bookkeeping_are_wanted() {
        let rewritten = Locator { tablespace: Oid(17000), database: Oid(5), file: Oid(20000) };
        let wanted = |path: &str| {
            is_wanted_file(&path.split('/').collect::<Vec<_>>(), &HashSet::from([rewritten]))
        };
        for path in [
            "base/5/1259_vm",
            "base/5/1249.1",
            "global/pg_filenode.map",
            "pg_multixact/members/00AF",
            "pg_tblspc/17000/PG_15_202209061/5/20000_fsm.3",
        ] {
            assert!(wanted(path), "{path}");
        }
        for path in [
            "base/5/20000",
            "base/5/2613",
            "base/5/1259.bak",
            "base/5/01259",
            "base/../1259",
            "pg_xact/..",
            "pg_tblspc/17000/../5/1259",
            "pg_tblspc/17000/PG_15_202209061/6/20000",
            "copy/base/5/1259",
            "copy/PG_VERSION",
            "tablespace_map",
        ] {
            assert!(!wanted(path), "{path}");
        }
    }
}
