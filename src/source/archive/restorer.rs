//! Runs the restore command as PostgreSQL does: by `sh`, one at a time, with a relative `%p`.
//!
//! Its working directory stands in for a data directory. What it prints may repeat its secrets, so
//! that goes to a private file, and never into walpump's log.

use std::fmt::{self, Display};
use std::fs::{self, File};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tempfile::TempDir;

use super::command::RestoreCommand;
use crate::error::{Context, Error, Result};

const LOG_FILE: &str = "restore.log";
const LOG_BYTES: u64 = 1 << 20;
const DIR_PREFIX: &str = "restoring-";
const SHELL: &str = "/bin/sh";
/// The command comes in a variable, as any user can read a process's arguments.
const COMMAND_VARIABLE: &str = "WALPUMP_COMMAND";
const RUN_COMMAND: &str = r#"eval "unset WALPUMP_COMMAND; $WALPUMP_COMMAND""#;
/// Its input ends when walpump does, even by `kill -9`.
const END_GROUP_WITH_INPUT: &str = "trap '' TERM; read -r _; kill -s KILL 0";
const SHORTEST_POLL: Duration = Duration::from_millis(1);
const LONGEST_POLL: Duration = Duration::from_millis(20);
/// How long a command has between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_millis(500);

/// Removes what restore commands have left in a state directory, where none runs.
pub fn clean_up(state_dir: &Path) {
    _ = fs::remove_file(state_dir.join(LOG_FILE));
    for entry in fs::read_dir(state_dir).into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(DIR_PREFIX.as_bytes()) {
            _ = fs::remove_dir_all(entry.path());
        }
    }
}

/// How a command has ended that gave no file.
pub(super) struct Failure(ExitStatus);

impl Failure {
    /// The shell could not find the program, or could not run it.
    pub fn is_bad_command(&self) -> bool {
        matches!(self.0.code(), Some(126 | 127))
    }

    /// Any other status says that the archive lacks the file, or cannot be reached.
    pub fn is_abnormal(&self) -> bool {
        self.0.code().is_none_or(|code| code > 125)
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.code() {
            Some(0) => f.write_str("exit status: 0, but no file at %p"),
            _ => self.0.fmt(f),
        }
    }
}

/// Dropping it ends whatever its commands have left running, and removes its directory.
pub(super) struct Restorer<'a> {
    command: &'a RestoreCommand,
    /// No file in an archive is longer.
    most_bytes: u64,
    pub log: PathBuf,
    dir: TempDir,
    /// Leads the commands' process group. Until it is reaped, no other group can have that id.
    leader: Child,
}

impl<'a> Restorer<'a> {
    /// Works below `parent`. `control_file` is a `pg_control` of the cluster.
    pub fn new(
        command: &'a RestoreCommand,
        parent: &Path,
        control_file: &Path,
        most_bytes: usize,
    ) -> Result<Self> {
        let prepare = || {
            let dir = TempDir::with_prefix_in(DIR_PREFIX, parent.canonicalize()?)?;
            fs::create_dir(dir.path().join("pg_wal"))?;
            fs::create_dir(dir.path().join("global"))?;
            // pgBackRest reads there which cluster's WAL is wanted.
            symlink(control_file, dir.path().join("global/pg_control"))?;
            let mut leader = Command::new(SHELL);
            leader.args(["-c", END_GROUP_WITH_INPUT]).env_clear().process_group(0);
            leader.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
            leader.spawn().map(|leader| (dir, leader))
        };
        let (dir, leader) = prepare().context(|| {
            format!("cannot prepare for the restore command in {}", parent.display())
        })?;
        Ok(Self { command, most_bytes: most_bytes as u64, log: parent.join(LOG_FILE), dir, leader })
    }

    /// Returns the archive's file `name`, open and unlinked. `watch` is told again and again how long
    /// the command has run, and ends it with an error.
    pub fn restore(
        &self,
        name: &str,
        watch: impl Fn(Duration) -> Result<()>,
    ) -> Result<Result<File, Failure>> {
        let is_history = name.ends_with(".history");
        let target = if is_history { "pg_wal/RECOVERYHISTORY" } else { "pg_wal/RECOVERYXLOG" };
        let (path, started) = (self.dir.path().join(target), Instant::now());
        let doing = || format!("cannot run the restore command for {name}");
        let mut shell = self.spawn(&self.command.expand(name, target)).context(doing)?;
        let status = loop {
            if let Some(status) = shell.try_wait().context(doing)? {
                break status;
            }
            let watched = watch(started.elapsed()).and_then(|()| self.check_growth(name, &path));
            watched.inspect_err(|_| self.interrupt(&mut shell))?;
            sleep((started.elapsed() / 8).clamp(SHORTEST_POLL, LONGEST_POLL));
        };
        let file = (status.success() && path.is_file()).then(|| File::open(&path));
        _ = fs::remove_file(&path);
        let file = file.transpose().context(|| format!("cannot read the restored {name}"))?;
        Ok(file.ok_or(Failure(status)))
    }

    fn spawn(&self, script: &str) -> std::io::Result<Child> {
        let mut options = File::options();
        options.append(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let log = options.open(&self.log)?;
        if log.metadata()?.len() > LOG_BYTES {
            log.set_len(0)?;
        }
        let mut shell = Command::new(SHELL);
        // walpump's own variables hold passwords and keys.
        for (name, _) in std::env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"WALPUMP_") {
                shell.env_remove(name);
            }
        }
        (shell.args(["-c", RUN_COMMAND]).env(COMMAND_VARIABLE, script))
            .current_dir(self.dir.path())
            // pgBackRest takes a relative %p only in this directory. The variable wins over its file.
            .env("PGBACKREST_PG1_PATH", self.dir.path())
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .process_group(self.group().as_raw())
            .spawn()
    }

    fn check_growth(&self, name: &str, path: &Path) -> Result<()> {
        if path.metadata().is_ok_and(|found| found.len() > self.most_bytes) {
            return Err(refusal(name, format_args!("it has more than {} bytes", self.most_bytes)));
        }
        Ok(())
    }

    fn group(&self) -> Pid {
        Pid::from_raw(self.leader.id().cast_signed())
    }

    fn interrupt(&self, shell: &mut Child) {
        _ = killpg(self.group(), Signal::SIGTERM);
        let since = Instant::now();
        while since.elapsed() < GRACE && matches!(shell.try_wait(), Ok(None)) {
            sleep(SHORTEST_POLL);
        }
        _ = shell.kill().and_then(|()| shell.wait());
    }
}

impl Drop for Restorer<'_> {
    fn drop(&mut self) {
        _ = killpg(self.group(), Signal::SIGKILL);
        _ = self.leader.wait();
    }
}

/// The error for a file that is not what its name says.
pub(super) fn refusal(name: impl Display, why: impl Display) -> Error {
    Error::permanent(format!(
        "{name} from the archive is refused: {why}. Put a good copy in the archive, or correct \
         --restore-command"
    ))
}
