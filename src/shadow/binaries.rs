//! Finds the stock PostgreSQL binaries of the source's major version.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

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
