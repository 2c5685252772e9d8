//! The thread that compresses and inserts blocks, in order, and watches how many parts they make.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use crossbeam::channel::{self, bounded};
use crossbeam::sync::WaitGroup;
use foldhash::HashMap;

use super::client::Client;
use super::sql;
use crate::decode::Table;
use crate::error::{Context, Error, Result};
use crate::failpoint;
use crate::runtime::Cores;
use crate::sink::interface::{Notice, Notices};
use crate::wal::Lsn;

const QUEUED_BLOCKS: usize = 2;
const COUNT_PARTS_EVERY: Duration = Duration::from_secs(2);
/// With up to this many parts, a table's rows are sent at once.
const FEW_PARTS: u32 = 20;
const DELAY_PER_PART: Duration = Duration::from_millis(50);
const LONGEST_DELAY: Duration = Duration::from_secs(10);

/// Stands for a block from its first row until ClickHouse has it. They are handed out in order.
pub type Ticket = u64;

pub struct Insert {
    pub ticket: Ticket,
    /// The source table, for errors.
    pub source: Arc<Table>,
    /// The commit of the last row, unless the rows were loaded.
    pub commit: Option<Lsn>,
    /// The statement, then the data.
    pub pieces: Vec<Vec<u8>>,
}

#[derive(Default)]
struct State {
    next_ticket: Ticket,
    outstanding: BTreeSet<Ticket>,
    /// Unanswered barriers, oldest first: the last ticket before each, and the state to save.
    barriers: VecDeque<(Ticket, Vec<u8>)>,
    queued: usize,
    /// A flush has held rows back because the thread was busy.
    owes_ready: bool,
    is_closed: bool,
    failure: Option<Error>,
    /// Of the tables that have more than a few.
    parts: HashMap<String, u32>,
}

struct Shared {
    state: Mutex<State>,
    sent: Condvar,
    notices: Notices,
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }

    /// Answers each barrier that no longer has a block to wait for.
    fn answer_barriers(&self, State { barriers, outstanding, .. }: &mut State) {
        let first = outstanding.first().copied().unwrap_or(Ticket::MAX);
        while let Some((_, saved)) = barriers.pop_front_if(|(last, _)| *last < first) {
            failpoint::reach("sink synced");
            _ = self.notices.send(Notice::Durable(saved));
        }
    }
}

pub struct Sender {
    /// `None` ends the thread.
    inserts: channel::Sender<Option<Insert>>,
    shared: Arc<Shared>,
    thread: WaitGroup,
}

impl Sender {
    pub fn start(client: Client, notices: Notices) -> Self {
        let (inserts, queue) = bounded(QUEUED_BLOCKS);
        let shared = Arc::new(Shared { state: Mutex::default(), sent: Condvar::new(), notices });
        let worker = Arc::clone(&shared);
        let thread = WaitGroup::new();
        let running = thread.clone();
        Cores::allowed().spawn_unpinned("clickhouse", move || {
            let _running = running;
            if let Err(error) = send_all(&client, &queue, &worker) {
                let mut state = worker.state();
                if !state.is_closed {
                    _ = worker.notices.send(Notice::Failed(error.clone()));
                }
                state.failure = Some(error);
                worker.sent.notify_all();
            }
        });
        Self { inserts, shared, thread }
    }

    pub fn ticket(&self) -> Ticket {
        let mut state = self.shared.state();
        state.next_ticket += 1;
        let ticket = state.next_ticket;
        state.outstanding.insert(ticket);
        ticket
    }

    /// The block will not be sent, and need not be.
    pub fn cancel(&self, ticket: Ticket) {
        let mut state = self.shared.state();
        state.outstanding.remove(&ticket);
        self.shared.answer_barriers(&mut state);
    }

    pub fn send(&self, insert: Insert) -> Result<()> {
        self.shared.state().queued += 1;
        self.inserts.send(Some(insert)).or_else(|_| self.wait_idle())
    }

    /// If it is busy and the caller `has_rows` for it, `Ready` is sent once it is idle.
    pub fn is_idle(&self, has_rows: bool) -> Result<bool> {
        let mut state = self.shared.state();
        state.owes_ready = has_rows && state.queued > 0;
        state.failure.clone().map_or(Ok(state.queued == 0), Err)
    }

    pub fn wait_idle(&self) -> Result<()> {
        let is_busy = |state: &mut State| state.queued > 0 && state.failure.is_none();
        let state =
            self.shared.sent.wait_while(self.shared.state(), is_busy).expect("no holder panics");
        state.failure.clone().map_or(Ok(()), Err)
    }

    /// How long to gather rows for a table, so that merges keep up with its inserts.
    pub fn delay(&self, table: &str) -> Duration {
        let parts = self.shared.state().parts.get(table).copied().unwrap_or(0);
        (DELAY_PER_PART * parts.saturating_sub(FEW_PARTS)).min(LONGEST_DELAY)
    }

    /// Sends `Durable` once every block that has a row now has been acknowledged.
    pub fn barrier(&self, saved: Vec<u8>) {
        let mut state = self.shared.state();
        let last = state.next_ticket;
        state.barriers.push_back((last, saved));
        self.shared.answer_barriers(&mut state);
    }
}

impl Drop for Sender {
    /// Gives up the queued blocks, and waits for an insert that is under way, which could
    /// otherwise land after those of the next opening.
    fn drop(&mut self) {
        self.shared.state().is_closed = true;
        _ = self.inserts.send(None);
        std::mem::take(&mut self.thread).wait();
    }
}

fn send_all(
    client: &Client,
    queue: &channel::Receiver<Option<Insert>>,
    shared: &Shared,
) -> Result<()> {
    let (mut packed, mut counted) = (Vec::new(), Instant::now());
    for Insert { ticket, source, commit, pieces } in queue.iter().map_while(|it| it) {
        packed.clear();
        Client::pack(&pieces.iter().map(Vec::as_slice).collect::<Vec<_>>(), &mut packed);
        drop(pieces);
        let attempt = |_| {
            let is_closed = shared.state().is_closed;
            if is_closed {
                Err(Error::permanent("the sink is closed"))
            } else {
                client.insert(&packed)
            }
        };
        client.persist(attempt).context(|| {
            let place =
                commit.map_or("in its load".into(), |it| format!("up to the commit at {it}"));
            format!(
                "cannot insert the rows of {source} {place}. If its ClickHouse table was changed, \
                 undo that or run {}",
                source.full_name().reload_command()
            )
        })?;
        failpoint::reach("sink written");
        crate::decode::recycle(&mut packed);
        // A count that fails only leaves the pace as it is.
        let parts = (counted.elapsed() > COUNT_PARTS_EVERY).then(|| count_parts(client).ok());
        let mut state = shared.state();
        if let Some(parts) = parts {
            counted = Instant::now();
            state.parts = parts.unwrap_or_else(|| std::mem::take(&mut state.parts));
        }
        state.outstanding.remove(&ticket);
        shared.answer_barriers(&mut state);
        state.queued -= 1;
        if state.queued == 0 && std::mem::take(&mut state.owes_ready) {
            _ = shared.notices.send(Notice::Ready);
        }
        shared.sent.notify_all();
    }
    Ok(())
}

fn count_parts(client: &Client) -> Result<HashMap<String, u32>> {
    #[derive(serde::Deserialize)]
    struct Count {
        table: String,
        parts: u32,
    }
    let counts: Vec<Count> = client.rows(&format!(
        "SELECT table, max(n) AS parts FROM (SELECT table, count() AS n FROM system.parts \
         WHERE database = {} AND active GROUP BY table, partition_id HAVING n > {FEW_PARTS}) GROUP BY table",
        sql::text(&client.url.database)
    ))?;
    Ok(counts.into_iter().map(|count| (count.table, count.parts)).collect())
}
