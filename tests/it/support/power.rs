//! Power cuts: what walpump and its shadow wrote but did not sync is lost. It covers every file
//! beside and below the state directory. `power.c` journals the syncs.

use std::collections::HashMap;
use std::fs::{self, Metadata, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::UNIX_EPOCH;

use super::system::{self, Scratch, stdout_of};
use super::{Follower, Walpump, pg_bin};

const SHIM_SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/support/power.c");

/// Which of the changes that were not synced are lost.
#[derive(Clone, Copy, Debug)]
pub enum Loss {
    Everything,
    /// Names stay, as on a file system that journals only its metadata.
    Contents,
}

pub struct Power<'a> {
    follower: &'a Follower<'a>,
    root: PathBuf,
    journal: Scratch,
    /// The shim, and a `postgres` that preloads it.
    bin: Scratch,
}

/// A name in a directory.
struct Entry {
    identity: String,
    mode: u32,
    owner: (u32, u32),
    name: String,
    link_target: String,
}

impl<'a> Power<'a> {
    /// All that is there now counts as synced.
    pub fn new(follower: &'a Follower<'a>) -> Self {
        let root = follower.state().parent().unwrap().to_owned();
        let power = Self { follower, root, journal: Scratch::new(), bin: Scratch::new() };
        // The shadow may run as another user.
        fs::set_permissions(&*power.journal, Permissions::from_mode(0o777)).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", SHIM_SOURCE, "-o"]);
        cc.arg(power.shim()).arg(format!("-DROOT={:?}", power.root));
        stdout_of(cc.arg(format!("-DJOURNAL={:?}", power.journal.path())));

        // walpump starts the shadow with an empty environment.
        let (real, wrapper) = (pg_bin(follower.source().major()), power.bin.join("postgres"));
        let (shim, postgres) = (power.shim(), real.join("postgres"));
        let script = format!("#!/bin/sh\nLD_PRELOAD={shim:?} exec {postgres:?} \"$@\"\n");
        let mut install = Command::new("install");
        stdout_of(install.arg("/dev/stdin").arg(wrapper).stdin(system::input(&script)));
        symlink(real.join("pg_config"), power.bin.join("pg_config")).unwrap();
        power.sync_all();
        power
    }

    /// Any command of walpump's, with its syncs journaled.
    pub fn command(&self, subcommand: &str) -> Walpump {
        Walpump::new(subcommand).env("LD_PRELOAD", self.shim())
    }

    /// The follower's `walpump run`, with its syncs and the shadow's journaled.
    pub fn run(&self) -> Walpump {
        self.follower.arguments(self.command("run")).option("--pg-bin", self.bin.path())
    }

    /// Like [`Self::run`], but the power goes just before walpump's sync of this number, from 1.
    /// Call [`Self::cut`] once it has died.
    pub fn run_until_sync(&self, number: u64) -> Walpump {
        self.run().env("POWER_CUT_AT", number.to_string())
    }

    /// Makes everything durable, as the kernel does in time.
    pub fn sync_all(&self) {
        stdout_of(Command::new("sync").env("LD_PRELOAD", self.shim()));
    }

    /// Ends the shadow, and takes the files back to their last syncs. walpump must be gone.
    pub fn cut(&self, loss: Loss) {
        fs::write(self.journal.join("off"), "").unwrap();
        if self.follower.shadow_dir().exists() {
            walpump::shadow::take_over(&self.follower.shadow_dir()).unwrap();
        }
        self.follower.assert_no_shadow_complaint();
        self.roll_back(&self.root, &identity(&fs::metadata(&self.root).unwrap()), loss);
        fs::read_dir(self.journal.path())
            .unwrap()
            .for_each(|entry| fs::remove_file(entry.unwrap().path()).unwrap());
        self.sync_all();
    }

    fn shim(&self) -> PathBuf {
        self.bin.join("power.so")
    }

    /// Empty for what was never synced.
    fn synced(&self, identity: &str) -> Vec<u8> {
        let entry = self.journal.join(identity);
        if entry.exists() { fs::read(entry).unwrap() } else { Vec::new() }
    }

    /// A file that stays keeps its inode, as walpump may know it by that.
    fn roll_back(&self, dir: &Path, dir_identity: &str, loss: Loss) {
        let listed = fs::read_dir(dir).unwrap().map(Result::unwrap);
        let listed =
            listed.map(|it| (it.file_name().into_string().unwrap(), it.metadata().unwrap()));
        let present: HashMap<_, _> = listed.collect();
        if let Loss::Everything = loss {
            let listing = String::from_utf8(self.synced(dir_identity)).unwrap();
            let entries: Vec<_> = listing.lines().map(Entry::parse).collect();
            for (name, metadata) in &present {
                let is_kept = |it: &Entry| it.name == *name && it.identity == identity(metadata);
                if !entries.iter().any(is_kept) {
                    remove(&dir.join(name), metadata);
                }
            }
            for entry in entries {
                entry.recreate_in(dir);
                self.roll_back_contents(&dir.join(entry.name), &entry.identity, loss);
            }
        } else {
            for (name, metadata) in &present {
                self.roll_back_contents(&dir.join(name), &identity(metadata), loss);
            }
        }
    }

    fn roll_back_contents(&self, path: &Path, identity: &str, loss: Loss) {
        match fs::symlink_metadata(path) {
            Ok(it) if it.is_dir() => self.roll_back(path, identity, loss),
            Ok(it) if it.is_file() => fs::write(path, self.synced(identity)).unwrap(),
            _ => {}
        }
    }
}

impl Entry {
    fn parse(line: &str) -> Self {
        let [identity, mode, user, group, name, link_target] =
            Vec::from_iter(line.split('\t').map(str::to_owned)).try_into().expect(line);
        let [mode, user, group] = [mode, user, group].map(|number| number.parse().unwrap());
        Self { identity, mode, owner: (user, group), name, link_target }
    }

    /// Makes it, empty, unless it is there. A socket does not come back.
    fn recreate_in(&self, dir: &Path) {
        let path = dir.join(&self.name);
        match self.mode & libc::S_IFMT {
            _ if path.symlink_metadata().is_ok() => return,
            libc::S_IFDIR => fs::create_dir(&path).unwrap(),
            libc::S_IFREG => fs::write(&path, "").unwrap(),
            libc::S_IFLNK => return symlink(&self.link_target, &path).unwrap(),
            _ => return,
        }
        fs::set_permissions(&path, Permissions::from_mode(self.mode)).unwrap();
        lchown(&path, Some(self.owner.0), Some(self.owner.1)).unwrap();
    }
}

/// As `power.c` spells it.
fn identity(metadata: &Metadata) -> String {
    let born = metadata.created().expect("TMPDIR's file system keeps times of birth");
    let born = born.duration_since(UNIX_EPOCH).unwrap();
    format!("{}-{}-{}", metadata.ino(), born.as_secs(), born.subsec_nanos())
}

fn remove(path: &Path, metadata: &Metadata) {
    if metadata.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }.unwrap();
}
