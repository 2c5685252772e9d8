//! Builds the shadow's data directory from a backup: of single files where the role may read them,
//! and otherwise of the whole cluster.

mod landing;
mod wanted;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use indicatif::{HumanBytes, ProgressBar, ProgressFinish};

pub use self::landing::Landing;
use self::wanted::relation_dir;
use super::{Owner, locales, take_over};
use crate::error::{Context, Error, Result};
use crate::pgwire::ConnInfo;
use crate::source::backup::BaseBackup;
use crate::source::backup::files::FileBackup;
use crate::source::backup::grants::whole_cluster_warning;
use crate::source::seed::{self, Seed};
use crate::source::shadow_relations::ShadowRelationFilter;
use crate::source::{checks, wal_level};
use crate::telemetry::log;
use crate::wal::control::{self, ControlFile};
use crate::wal::{Lsn, Major, Oid, Timeline};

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
    followed: &[String],
    choice: &ShadowRelationFilter<'_>,
    keep_going: &dyn Fn() -> bool,
) -> Result<Backup> {
    let copier = Copier { dir, owner, source, choice, keep_going };
    let doing = || "cannot copy the source's catalogs";
    let backup = copier.copy_while_settled(followed).context(doing)?;
    locales::provide(&dir.join(".."), owner, &checks::locales(source).context(doing)?)?;
    let synced = nix::unistd::syncfs(File::open(dir)?).map_err(io::Error::from);
    synced.context(|| format!("cannot sync {}", dir.display()))?;
    Ok(backup)
}

/// Checks the `wal_level` in a backup's control file, and fits that to the shadow's one `timeline`.
/// A standby's backup starts at its last restartpoint, and it may have switched timelines since.
pub fn adopt_control_file(dir: &Path, major: Major, timeline: Timeline) -> Result<()> {
    let path = dir.join(control::PATH);
    let mut control = ControlFile::parse(fs::read(&path).context(|| path.display())?)
        .ok_or_else(|| Error::retry(format!("the backup's {} has a wrong CRC", control::PATH)))?;
    wal_level::check_backup(&control, major)?;
    if control.limit_timeline(timeline) {
        let mut file = File::options().write(true).open(&path).context(|| path.display())?;
        let written = file.write_all(&control.into_bytes()).and_then(|()| file.sync_all());
        written.context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

struct Copier<'a> {
    dir: &'a Path,
    owner: &'a Owner,
    source: &'a ConnInfo,
    choice: &'a ShadowRelationFilter<'a>,
    keep_going: &'a dyn Fn() -> bool,
}

impl Copier<'_> {
    /// Copies again if a followed database was created or moved meanwhile. Replay would make its
    /// directory from our copy of the original, which may have later changes, or be missing.
    fn copy_while_settled(&self, followed: &[String]) -> Result<Backup> {
        let warning = whole_cluster_warning(self.source)?.inspect(|it| tracing::warn!("{it}"));
        loop {
            self.clear()?;
            let before = seed::database_places(self.source)?;
            let backup = match warning {
                None => self.copy_files(),
                Some(_) => self.copy_base_backup(before.len()),
            }?;
            let after = seed::database_places(self.source)?;
            let is_new = |name: &&String| {
                after.get(*name).is_some_and(|place| before.get(*name) != Some(place))
            };
            let Some(name) = followed.iter().find(is_new) else { return Ok(backup) };
            tracing::info!("database {name} was created or moved meanwhile, so copying again");
        }
    }

    fn clear(&self) -> Result<()> {
        let Self { dir, owner, .. } = *self;
        if dir.exists() {
            take_over(dir)?;
            fs::remove_dir_all(dir).context(|| format!("cannot clear {}", dir.display()))?;
        }
        SKELETON.iter().try_for_each(|name| owner.create_dir(&dir.join(name)))
    }

    fn read_seed(&self) -> Result<Seed> {
        seed::read(self.source, self.choice, self.keep_going)
    }

    fn landing(&self, seed: &Seed) -> Landing<'_> {
        let catalogs = seed.files.iter().filter(|(_, keep)| keep.has_pages()).map(|(file, _)| file);
        let kept = catalogs.chain(&seed.shadow_relations.files).copied().collect();
        Landing { dir: self.dir, owner: self.owner, kept }
    }

    fn copy_files(&self) -> Result<Backup> {
        let mut backup = FileBackup::start(self.source, self.keep_going)?;
        let (start, seed) = (backup.start, self.read_seed()?);
        let landing = self.landing(&seed);
        let listing = backup.list(|name, kind| landing.place(name, kind).is_some())?;
        listing.dirs.iter().try_for_each(|name| landing.create_dir(name))?;
        let total_bytes = listing.files.values().sum();
        tracing::info!("reading {} in {} files", HumanBytes(total_bytes), listing.files.len());
        let progress = progress_bar(total_bytes);
        backup.read(&listing.files, |name, offset, bytes| {
            progress.inc(bytes.len() as u64);
            landing.write(name, offset, bytes.len() as u64, bytes)
        })?;
        let ending = backup.finish()?;
        for (name, bytes) in [(control::PATH, ending.control_file), ("backup_label", ending.label)]
        {
            landing.write(name, 0, bytes.len() as u64, &*bytes)?;
        }
        Ok(Backup { start, timeline: ending.timeline, end: ending.end, seed })
    }

    fn copy_base_backup(&self, databases: usize) -> Result<Backup> {
        // Enough to log in to each database. It grows, so that any source is fast enough in the end.
        let step = Duration::from_secs(1) + Duration::from_millis(100) * databases as u32;
        let mut patience = step;
        let (mut backup, seed) = loop {
            let backup = BaseBackup::start(self.source, self.keep_going)?;
            let (backup, seed) = backup.pause_for(patience, || self.read_seed());
            if let (Some(backup), seed) = (backup, seed?) {
                break (backup, seed);
            }
            tracing::info!("starting the base backup again, as it had to wait for the source");
            patience += step;
        };
        let (start, timeline, landing) = (backup.start, backup.timeline, self.landing(&seed));
        let progress = progress_bar(backup.estimated_bytes);
        while let Some(archive) = backup.next_archive()? {
            landing.unpack(archive, progress.wrap_read(&mut backup))?;
        }
        Ok(Backup { start, timeline, end: backup.finish()?, seed })
    }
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
        log::progress_bar("walpump: first start {wide_bar} {bytes}/{total_bytes}, {eta} left");
    bar.set_length(total_bytes);
    bar.with_finish(ProgressFinish::AndClear)
}
