//! Copies the rows of a reading's tables, in parallel by block range.

use std::ops::Range;
use std::time::Duration;

use crossbeam::queue::SegQueue;

use super::{BEGIN, LOCK_NOT_AVAILABLE, Reading, SourceTable, explain};
use crate::error::{Error, Result};
use crate::pgwire::{Connection, PgError, Reply, quote_literal};
use crate::source::session;
use crate::wal::Ctid;

const PIECE_BLOCKS: u32 = 2048;
const MOST_SESSIONS: usize = 4;
const LINES_BYTES: usize = 256 << 10;

/// What to read of one table.
#[derive(Clone, Debug, Default)]
pub struct Select {
    /// The select list, in which column number `n` is called `cn`.
    pub list: String,
    /// It reads values that a rule withholds, which no error may quote.
    pub reads_withheld: bool,
    /// Each row's `ctid` comes before the list.
    pub has_ctid: bool,
}

/// One for each of the reading's tables.
pub type Selects = Vec<Select>;

/// Some rows of one table.
pub struct Copied {
    /// Its place in the reading's tables.
    pub table: usize,
    /// In COPY's text format, each with its newline.
    pub lines: Vec<u8>,
    /// How many of the table's blocks this finishes.
    pub blocks: u32,
}

impl Copied {
    /// Each line without its newline. `has_ctid` is that of the table's [`Select`].
    pub fn rows(&self, has_ctid: bool) -> impl Iterator<Item = Result<(Ctid, &[u8])>> {
        let mut start = 0;
        memchr::memchr_iter(b'\n', &self.lines).map(move |end| {
            let line = &self.lines[std::mem::replace(&mut start, end + 1)..end];
            match has_ctid {
                true => split_ctid(line).ok_or_else(session::unexpected_answer),
                false => Ok((Ctid::NONE, line)),
            }
        })
    }
}

/// Takes a first field such as `(12,3)` off a line.
#[inline]
fn split_ctid(line: &[u8]) -> Option<(Ctid, &[u8])> {
    let end = line.iter().position(|&byte| byte == b')')?;
    let (block, offset) = str::from_utf8(line[..end].strip_prefix(b"(")?).ok()?.split_once(',')?;
    let ctid = Ctid { block: block.parse().ok()?, offset: offset.parse().ok()? };
    Some((ctid, line.get(end + 2..).unwrap_or_default()))
}

struct Work<'a> {
    tables: &'a [SourceTable],
    selects: &'a Selects,
    pieces: SegQueue<(usize, Range<u32>)>,
    keep_going: &'a (dyn Fn() -> bool + Sync),
    take: &'a (dyn Fn(Copied) -> bool + Sync),
}

impl Reading {
    /// `take` is called on several threads, and may wait. False ends the copy with an error.
    pub fn copy(
        &mut self,
        selects: &Selects,
        keep_going: &(dyn Fn() -> bool + Sync),
        take: &(dyn Fn(Copied) -> bool + Sync),
    ) -> Result<()> {
        let work =
            Work { tables: &self.tables, selects, pieces: SegQueue::new(), keep_going, take };
        for (index, table) in self.tables.iter().enumerate() {
            let piece = if table.may_read_ctid { PIECE_BLOCKS } else { u32::MAX };
            for start in (0..table.blocks).step_by(piece as usize) {
                work.pieces.push((index, start..start.saturating_add(piece).min(table.blocks)));
            }
        }
        let blocks: usize = self.tables.iter().map(|table| table.blocks as usize).sum();
        let most_sessions = if self.exported.is_some() { MOST_SESSIONS } else { 1 };
        let sessions =
            blocks.div_ceil(PIECE_BLOCKS as usize).min(work.pieces.len()).min(most_sessions);
        let exported = quote_literal(self.exported.as_deref().unwrap_or_default());
        let share = format!("{BEGIN}; SET TRANSACTION SNAPSHOT {exported}");
        let help = || {
            // The leader can do it all if the source has no room for more sessions.
            let Ok(mut session) = self.backends.open_reader() else { return Ok(()) };
            session.simple(&share)?;
            work.copy_pieces(&mut session, true)
        };
        std::thread::scope(|scope| {
            let helpers: Vec<_> = (1..sessions).map(|_| scope.spawn(help)).collect();
            let led = work.copy_pieces(&mut self.leader, false);
            helpers
                .into_iter()
                .fold(led, |all, one| all.and(one.join().expect("a copy does not panic")))
        })?;
        // What a helper gave back.
        work.copy_pieces(&mut self.leader, false)
    }
}

/// Keeps the server's words only for the classes of error that are not about a value.
fn without_values(error: PgError) -> PgError {
    const NOT_ABOUT_VALUES: [&str; 7] = ["08", "25", "40", "42", "53", "55", "57"];
    match error.sqlstate() {
        Some(state) if !NOT_ABOUT_VALUES.iter().any(|class| state.starts_with(class)) => {
            PgError::Server {
                sqlstate: state.into(),
                message: "the source's message may quote a value that a rule withholds, so it is \
                          only in the source's log"
                    .into(),
                detail: None,
                hint: None,
            }
        }
        _ => error,
    }
}

impl Work<'_> {
    fn copy_pieces(&self, session: &mut Connection, is_helper: bool) -> Result<()> {
        if session.parameter("server_encoding") == Some("SQL_ASCII") {
            // The server would refuse text that is not UTF-8 without saying which row has it.
            session.simple("SET client_encoding = SQL_ASCII")?;
        }
        while let Some((table, blocks)) = self.pieces.pop() {
            let mut may_give_back = is_helper;
            match self.copy_piece(session, table, &blocks, &mut may_give_back) {
                Ok(true) => {}
                // DDL waits for the leader's lock, and this session would wait behind the DDL.
                Err(error) if may_give_back && error.sqlstate() == Some(LOCK_NOT_AVAILABLE) => {
                    self.pieces.push((table, blocks));
                    break;
                }
                failed => {
                    while self.pieces.pop().is_some() {}
                    let name = &self.tables[table].name;
                    return Err(match failed {
                        Ok(_) => Error::stopped(),
                        Err(error) if self.selects[table].reads_withheld => {
                            explain(name, without_values(error))
                        }
                        Err(error) => explain(name, error),
                    });
                }
            }
        }
        Ok(())
    }

    /// False: asked to stop. A piece cannot be given back once some of its rows are out.
    fn copy_piece(
        &self,
        session: &mut Connection,
        table: usize,
        blocks: &Range<u32>,
        may_give_back: &mut bool,
    ) -> Result<bool, PgError> {
        let SourceTable { name, types, may_read_ctid, .. } = &self.tables[table];
        let live = (1..).zip(types).filter(|(_, type_)| type_.is_some());
        let aliases = live.map(|(number, _)| format!("c{number}")).collect::<Vec<_>>().join(",");
        let aliases = if aliases.is_empty() { aliases } else { format!("({aliases})") };
        let range = match may_read_ctid {
            true => format!("WHERE ctid >= '({},0)' AND ctid < '({},0)'", blocks.start, blocks.end),
            false => String::new(),
        };
        let Select { list, has_ctid, .. } = &self.selects[table];
        let ctid = match has_ctid {
            true if list.is_empty() => "ctid",
            true => "ctid,",
            false => "",
        };
        session.send(&format!(
            "COPY (SELECT {ctid}{list} FROM ONLY {name} t {aliases} {range}) TO STDOUT"
        ))?;
        let mut lines = Vec::with_capacity(2 * LINES_BYTES);
        loop {
            let mut silence = Duration::ZERO;
            while !session.wait_readable(session::POLL)? {
                silence += session::POLL;
                if !(self.keep_going)() {
                    return Ok(false);
                } else if silence > session::GIVE_UP_AFTER {
                    return Err(PgError::silence());
                }
            }
            match session.next_reply()? {
                Reply::CopyData(line) => lines.extend_from_slice(line),
                Reply::Ready => {
                    return Ok((self.take)(Copied { table, lines, blocks: blocks.len() as u32 }));
                }
                _ => {}
            }
            if lines.len() >= LINES_BYTES {
                *may_give_back = false;
                let lines = std::mem::replace(&mut lines, Vec::with_capacity(2 * LINES_BYTES));
                if !(self.take)(Copied { table, lines, blocks: 0 }) {
                    return Ok(false);
                }
            }
        }
    }
}
