//! A backup through `pg_backup_start` and SQL's file functions, which reads only the files that the
//! caller chooses. Files may grow, shrink or vanish meanwhile: replay from the start mends that.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use crate::error::{Error, Result};
use crate::pgwire::{ConnInfo, Connection, Reply, Row};
use crate::source::session;
use crate::source::standby::RECOVERY_CONFLICT;
use crate::wal::control::{self, ControlFile};
use crate::wal::{Lsn, Timeline};

/// A role needs EXECUTE on these.
pub(super) const FUNCTIONS: [&str; 5] = [
    "pg_backup_start(text, boolean)",
    "pg_backup_stop(boolean)",
    "pg_ls_dir(text, boolean, boolean)",
    "pg_stat_file(text, boolean)",
    "pg_read_binary_file(text, bigint, bigint, boolean)",
];

const PIECE_BYTES: u64 = 256 << 10;
/// A statement holds a snapshot, and with it vacuum or a standby's replay, so none may take long.
const PIECES_PER_STATEMENT: usize = 512;

/// The setting is new in version 17.
const NO_TIME_LIMIT: &str =
    "SELECT set_config(name, '0', false) FROM pg_settings WHERE name = 'transaction_timeout'";
const START: &str = "SELECT pg_backup_start('walpump', true)::text";
/// The slot keeps the WAL, so there is no need to wait for an archive.
const STOP: &str = "SELECT lsn::text, labelfile FROM pg_backup_stop(false)";

/// Clusters of other majors may have directories in a tablespace too, as after pg_upgrade.
const LIST: &str = "
    SELECT dir || '/' || name
    FROM json_array_elements_text($1::json) dir, pg_ls_dir(dir, true, false) name
    WHERE dir !~ '/pg_tblspc/[0-9]+$'
       OR starts_with(name, 'PG_' || current_setting('server_version_num')::int / 10000 || '_')";
const STAT: &str = "
    SELECT path, CASE WHEN NOT isdir THEN size::text END
    FROM json_array_elements_text($1::json) path, pg_stat_file(path, true) WHERE size IS NOT NULL";
const READ: &str = "
    SELECT pg_read_binary_file(piece ->> 0, (piece ->> 1)::bigint, $2::bigint, true)
    FROM json_array_elements($1::json) WITH ORDINALITY pieces (piece, n) ORDER BY n";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntryKind {
    Directory,
    File,
}

/// Paths are relative to the data directory.
#[derive(Default)]
pub struct Listing {
    pub dirs: BTreeSet<String>,
    /// Each with its size.
    pub files: BTreeMap<String, u64>,
}

/// What a backup yields at its end.
pub struct Ending {
    pub timeline: Timeline,
    /// The end of the WAL that makes the backup consistent.
    pub end: Lsn,
    pub label: Vec<u8>,
    pub control_file: Vec<u8>,
}

/// Dropping it ends the session, at which the source abandons the backup.
pub struct FileBackup<'a> {
    pub start: Lsn,
    connection: Connection,
    keep_going: &'a dyn Fn() -> bool,
}

/// A session in the role that logs in, whatever `ALTER ROLE ... SET role` says.
pub(super) fn login(source: &ConnInfo) -> ConnInfo {
    source.clone().with_setting("role", "none")
}

impl<'a> FileBackup<'a> {
    /// Returns once the source has done the backup's checkpoint.
    pub fn start(source: &ConnInfo, keep_going: &'a dyn Fn() -> bool) -> Result<Self> {
        // The name of a stray file need not be valid in any encoding.
        let connection =
            session::open(&login(source).with_setting("client_encoding", "SQL_ASCII"))?;
        let mut backup = Self { start: Lsn::NONE, connection, keep_going };
        backup.ask(NO_TIME_LIMIT, &[])?;
        backup.start = session::first(&backup.ask(START, &[])?)?.get(0)?;
        Ok(backup)
    }

    /// Walks the wanted directories, in two round trips for each level.
    pub fn list(&mut self, is_wanted: impl Fn(&str, EntryKind) -> bool) -> Result<Listing> {
        let (mut listing, mut level) = (Listing::default(), vec![String::from(".")]);
        while !level.is_empty() {
            let (dirs, mut candidates) = (json!(level).to_string(), BTreeSet::new());
            let mut consider = |row: Row| {
                let path = session::shared_name(&row, 0);
                if is_wanted(&path, EntryKind::File) || is_wanted(&path, EntryKind::Directory) {
                    candidates.insert(path);
                }
                Ok(())
            };
            while !self.attempt(LIST, &[&dirs], &mut consider)? {}
            level.clear();
            for row in self.ask(STAT, &[&json!(candidates).to_string()])? {
                let path: String = row.get(0)?;
                match row.opt(1)? {
                    Some(bytes) if is_wanted(&path, EntryKind::File) => {
                        listing.files.insert(path, bytes);
                    }
                    None if is_wanted(&path, EntryKind::Directory) => level.push(path),
                    _ => {}
                }
            }
            listing.dirs.extend(level.iter().cloned());
        }
        Ok(listing)
    }

    /// Gives `take` each file's pieces in order, with their path and offset. A file that has
    /// vanished has none, and an empty file has one.
    pub fn read(
        &mut self,
        files: &BTreeMap<String, u64>,
        mut take: impl FnMut(&str, u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let pieces = Vec::from_iter(files.iter().flat_map(|(path, &bytes)| {
            (0..bytes.max(1)).step_by(PIECE_BYTES as usize).map(move |offset| (path, offset))
        }));
        let mut unread = pieces.iter();
        while unread.len() > 0 {
            let batch = json!(unread.as_slice()[..unread.len().min(PIECES_PER_STATEMENT)]);
            self.attempt(READ, &[&batch.to_string(), &PIECE_BYTES.to_string()], |row| {
                let &(path, offset) = unread.next().ok_or_else(session::unexpected_answer)?;
                row.bytes(0).map_or(Ok(()), |bytes| take(path, offset, bytes))
            })?;
        }
        Ok(())
    }

    /// Reads the control file after all others, as a standby's says how far they need WAL.
    pub fn finish(mut self) -> Result<Ending> {
        let control_file = self.read_control_file()?;
        let rows = self.ask(STOP, &[])?;
        let row = session::first(&rows)?;
        let label = row.bytes(1).unwrap_or_default().to_vec();
        let timeline = String::from_utf8_lossy(&label)
            .lines()
            .find_map(|line| line.strip_prefix("START TIMELINE: ")?.parse().ok())
            .ok_or_else(session::unexpected_answer)?;
        Ok(Ending { timeline, end: row.get(0)?, label, control_file })
    }

    /// The server overwrites this file in place, so a read can be torn, and no WAL mends it.
    fn read_control_file(&mut self) -> Result<Vec<u8>> {
        const ATTEMPTS: usize = 10;
        let (file, mut content) = (BTreeMap::from([(control::PATH.into(), 0)]), Vec::new());
        for _ in 0..ATTEMPTS {
            self.read(&file, |_, _, bytes| {
                bytes.clone_into(&mut content);
                Ok(())
            })?;
            if ControlFile::parse(content.clone()).is_some() {
                return Ok(content);
            }
        }
        Err(Error::retry(format!(
            "the source's {} has a wrong CRC. Check it there with pg_controldata",
            control::PATH
        )))
    }

    fn ask(&mut self, sql: &str, params: &[&str]) -> Result<Vec<Row>> {
        loop {
            let mut rows = Vec::new();
            let keep = |row| {
                rows.push(row);
                Ok(())
            };
            if self.attempt(sql, params, keep)? {
                return Ok(rows);
            }
        }
    }

    /// Hands on each row as it comes. False if a standby's replay cancelled the statement, which
    /// leaves the backup running.
    fn attempt(
        &mut self,
        sql: &str,
        params: &[&str],
        mut take: impl FnMut(Row) -> Result<()>,
    ) -> Result<bool> {
        self.connection.send_for_binary(sql, params)?;
        loop {
            session::wait_for_reply(&mut self.connection, self.keep_going)?;
            match self.connection.next_reply() {
                Ok(Reply::Row(row)) => take(row)?,
                Ok(Reply::Complete) => {}
                Ok(Reply::Ready) => return Ok(true),
                Ok(_) => return Err(session::unexpected_answer()),
                Err(error) if error.sqlstate() == Some(RECOVERY_CONFLICT) => return Ok(false),
                Err(error) => return Err(error.into()),
            }
        }
    }
}
