//! The user who runs the shadow and owns the state directory. PostgreSQL refuses to run as root.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, lchown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, fmt, io};

use nix::unistd::{Gid, Uid, User};

use super::{DATA_DIR, PORT, socket_path};
use crate::error::{Context, Error, Result};

const PRIVATE: u32 = 0o700;
const MAX_SOCKET_PATH_BYTES: usize = 107;
/// What a relocated installation needs to find its libraries and locales.
const KEPT_VARIABLES: [&str; 3] = ["PATH", "LD_LIBRARY_PATH", "LOCPATH"];

#[derive(Clone, Copy, Debug)]
pub struct Owner {
    uid: Uid,
    gid: Gid,
}

impl Owner {
    /// Creates the state directory, or closes an existing one to all but the shadow's user.
    pub fn prepare_state_dir(path: &Path) -> Result<Self> {
        let unusable = |error: io::Error| {
            Error::usage(format!(
                "cannot use {} as the state directory: {error}. Give --state a directory of your own",
                path.display()
            ))
        };
        let absolute = std::path::absolute(path).map_err(unusable)?;
        let excess =
            socket_path(&absolute, PORT).as_os_str().len().saturating_sub(MAX_SOCKET_PATH_BYTES);
        if excess > 0 {
            return Err(Error::usage(format!(
                "the path of the state directory {} is {excess} bytes too long for the unix \
                 sockets in it. Give --state a shorter path, or a symbolic link to this one",
                absolute.display()
            )));
        }
        fs::create_dir_all(absolute.parent().unwrap_or(&absolute)).map_err(unusable)?;
        DirBuilder::new().recursive(true).mode(PRIVATE).create(path).map_err(unusable)?;
        let real = path.canonicalize().map_err(unusable)?;
        let found = real.metadata().map_err(unusable)?;
        let owner = Self::choose(&found)?;
        if found.uid() != owner.uid.as_raw() || found.mode() & 0o777 != PRIVATE {
            owner.claim(&real, &found).map_err(unusable)?;
        }
        Ok(owner)
    }

    /// Hands a file, directory or socket to the shadow's user. Links are not followed.
    pub fn chown(&self, path: &Path) -> Result<()> {
        self.give(path).context(|| format!("cannot give {} to {self}", path.display()))
    }

    /// A command that runs as this user, in `/`, and sees none of our connection settings.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        let kept = KEPT_VARIABLES.iter().filter_map(|name| Some((name, env::var_os(name)?)));
        command.env_clear().envs(kept).current_dir("/");
        if self.is_other_user() {
            // Setting the user also drops root's supplementary groups.
            command.uid(self.uid.as_raw()).gid(self.gid.as_raw());
        }
        command
    }

    /// Opens a private file of this user for appending, and creates it if need be.
    pub(super) fn append_to(&self, path: &Path) -> Result<File> {
        let mut options = File::options();
        options.append(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let file = options.open(path).context(|| format!("cannot write {}", path.display()))?;
        self.chown(path)?;
        Ok(file)
    }

    /// Creates a private directory of this user, and those missing above it.
    pub(super) fn create_dir(&self, path: &Path) -> Result<()> {
        if path.is_dir() {
            return Ok(());
        }
        if let Some(parent) = path.parent().filter(|parent| !parent.as_os_str().is_empty()) {
            self.create_dir(parent)?;
        }
        let created = DirBuilder::new().mode(PRIVATE).create(path);
        created.context(|| format!("cannot create {}", path.display()))?;
        self.chown(path)
    }

    /// The outermost part of `program`'s path whose mode shuts this user out.
    pub(super) fn obstacle<'a>(&self, program: &'a Path) -> Option<&'a Path> {
        let shuts_out = |found: Metadata| {
            let execute = match (found.uid(), found.gid()) {
                (uid, _) if uid == self.uid.as_raw() => 0o100,
                (_, gid) if gid == self.gid.as_raw() => 0o010,
                _ => 0o001,
            };
            found.mode() & execute == 0
        };
        program.ancestors().filter(|part| part.metadata().is_ok_and(shuts_out)).last()
    }

    fn choose(state_dir: &Metadata) -> Result<Self> {
        if !Uid::effective().is_root() {
            return Ok(Self { uid: Uid::effective(), gid: Gid::effective() });
        }
        let uid = Uid::from_raw(state_dir.uid());
        if !uid.is_root() {
            let user = User::from_uid(uid).ok().flatten();
            return Ok(Self { uid, gid: user.map_or(uid.as_raw().into(), |user| user.gid) });
        }
        let user = ["postgres", "nobody"].iter().find_map(|name| User::from_name(name).ok()?);
        user.map(|user| Self { uid: user.uid, gid: user.gid }).ok_or_else(|| {
            Error::usage(
                "the shadow cannot run as root, and there is no user postgres or nobody. Give the \
                 state directory to an unprivileged user with chown",
            )
        })
    }

    /// Makes a directory private, unless that would lock others out of one such as /tmp or a home.
    fn claim(&self, dir: &Path, found: &Metadata) -> io::Result<()> {
        let data_dir = dir.join(DATA_DIR);
        if data_dir.join("global").is_dir() {
            self.give_tree(&data_dir)?;
        } else if found.mode() & libc::S_ISVTX != 0 || holds_other_work(dir)? {
            return Err(io::Error::other("it is in other use, and would have to be made private"));
        }
        fs::set_permissions(dir, Permissions::from_mode(PRIVATE))?;
        self.give(dir)
    }

    fn give_tree(&self, path: &Path) -> io::Result<()> {
        if path.symlink_metadata()?.is_dir() {
            fs::read_dir(path)?.try_for_each(|entry| self.give_tree(&entry?.path()))?;
        }
        self.give(path)
    }

    fn give(&self, path: &Path) -> io::Result<()> {
        if !self.is_other_user() {
            return Ok(());
        }
        lchown(path, Some(self.uid.as_raw()), Some(self.gid.as_raw()))
    }

    fn is_other_user(&self) -> bool {
        self.uid != Uid::effective()
    }
}

/// Plain files do not count: a configuration file or a redirected log may come before the state.
fn holds_other_work(dir: &Path) -> io::Result<bool> {
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let name = entry.file_name();
        let hidden = name.as_encoded_bytes().starts_with(b".");
        if hidden || (entry.file_type()?.is_dir() && name != "lost+found") {
            return Ok(true);
        }
    }
    Ok(false)
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match User::from_uid(self.uid) {
            Ok(Some(user)) => write!(f, "user {}", user.name),
            _ => write!(f, "user {}", self.uid),
        }
    }
}
