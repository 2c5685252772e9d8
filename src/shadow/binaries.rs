//! Finds the stock PostgreSQL binaries of the source's major version.

use std::env;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::unistd::Uid;

use crate::error::{Error, Result};
use crate::wal::Major;

#[derive(Clone, Debug)]
pub struct Binaries {
    dir: PathBuf,
}

impl Binaries {
    /// Takes `pg_bin` if it is given, and otherwise the first installation of this major.
    pub fn find(major: Major, pg_bin: Option<&Path>) -> Result<Self> {
        if let Some(dir) = pg_bin {
            return Self::verify(dir, major).map_err(|found| {
                Error::usage(format!(
                    "--pg-bin {}: {found}. Name the bin directory of PostgreSQL {major}, the \
                     source's version",
                    dir.display()
                ))
            });
        }
        let path = env::var_os("PATH").unwrap_or_default();
        let usual = [
            format!("/usr/lib/postgresql/{major}/bin"),
            format!("/usr/pgsql-{major}/bin"),
            "/usr/local/pgsql/bin".to_owned(),
        ];
        env::split_paths(&path)
            .filter(|dir| dir.is_absolute())
            .chain(usual.map(PathBuf::from))
            .chain(std::iter::once_with(|| stdout_of(Path::new("pg_config"), "--bindir").into()))
            .find_map(|dir| Self::verify(&dir, major).ok())
            .ok_or_else(|| {
                Error::permanent(format!(
                    "the shadow needs the server binaries of PostgreSQL {major}, the source's \
                     version, and none were found. Install postgresql-{major} (Debian, Ubuntu) or \
                     postgresql{major}-server (RPM), or name their directory with --pg-bin"
                ))
            })
    }

    /// The installation that the shadow in `data_dir` last ran from, which was of the major `last`, or
    /// else the one beside it whose path differs only in that number.
    pub fn beside_last(data_dir: &Path, last: Major, major: Major) -> Option<Self> {
        let command = std::fs::read_to_string(data_dir.join("postmaster.opts")).ok()?;
        let postgres = command.split(" \"").next()?.trim_end();
        let (last, wanted) = (last.to_string(), major.to_string());
        let pieces = postgres.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
        let pieces = pieces.map(|it| if it == last.as_bytes() { wanted.as_bytes() } else { it });
        let postgres = String::from_utf8(pieces.flatten().copied().collect()).ok()?;
        let postgres = Path::new(&postgres).canonicalize().ok()?;
        // The shadow's user can write that file, and must not choose what root runs.
        let is_trusted = |path: &Path| {
            path.metadata().is_ok_and(|it| it.uid() == 0 || it.uid() == Uid::effective().as_raw())
        };
        let is_usable = postgres.ends_with("postgres") && postgres.ancestors().all(is_trusted);
        Self::verify(postgres.parent().filter(|_| is_usable)?, major).ok()
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub(super) fn postgres(&self) -> PathBuf {
        self.dir.join("postgres")
    }

    /// The error says what `dir` holds instead.
    fn verify(dir: &Path, major: Major) -> Result<Self, String> {
        let postgres = (dir.join("postgres").canonicalize())
            .map_err(|error| format!("cannot find `postgres` there: {error}"))?;
        // As in "postgres (PostgreSQL) 15.20 (Debian 15.20-0+deb12u1)" or "... 18beta1".
        let banner = stdout_of(&postgres, "--version");
        let version = banner.split_whitespace().nth(2).ok_or("its `postgres` does not run")?;
        let found = version.split(|c: char| !c.is_ascii_digit()).next();
        match postgres.parent() {
            Some(dir) if found == Some(&major.to_string()) => Ok(Self { dir: dir.to_owned() }),
            _ => Err(format!("it holds PostgreSQL {version}")),
        }
    }
}

/// What a program prints, or nothing if it cannot be run.
pub(super) fn stdout_of(program: &Path, flag: &str) -> String {
    let stdout = Command::new(program).arg(flag).output().map(|output| output.stdout);
    String::from_utf8_lossy(&stdout.unwrap_or_default()).trim().to_owned()
}
