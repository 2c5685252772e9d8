//! The thread that compresses and inserts blocks, in order, and watches how many parts they make.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use crossbeam::channel::{self, bounded};
use crossbeam::sync::WaitGroup;
use foldhash::HashMap;

use super::client::Client;
use super::sql;
use crate::decode::{Table, TableId};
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
    pub is_load: bool,
    pub source: Arc<Table>,
    /// The commit of the last row, unless the rows were loaded.
    pub commit: Option<Lsn>,
    /// The statement, then the data.
    pub pieces: Vec<Vec<u8>>,
}

/// ClickHouse has refused a table's block for good.
pub struct Refusal {
    pub error: Error,
    /// That block's, and those of the table's later ones, which were dropped. They are outstanding.
    pub tickets: Vec<Ticket>,
}

#[derive(Default)]
struct State {
    next_ticket: Ticket,
    /// Those that barriers wait for.
    outstanding: BTreeSet<Ticket>,
    /// Unanswered barriers, oldest first: the last ticket before each, and the state to save.
    barriers: VecDeque<(Ticket, Vec<u8>)>,
    queued: usize,
    /// Those of the queued blocks that are no part of a load.
    streamed: usize,
    refusals: BTreeMap<TableId, Refusal>,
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
    /// Spares each commit the lock.
    has_refusals: AtomicBool,
    notices: Notices,
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }

    fn finish(&self, state: &mut State, insert: &Insert, refusal: Option<Error>) {
        state.queued -= 1;
        state.streamed -= usize::from(!insert.is_load);
        // The flush that follows `Ready` also reports a refusal.
        let is_ready =
            refusal.is_some() || state.streamed == 0 && std::mem::take(&mut state.owes_ready);
        match refusal {
            Some(error) => {
                let refusal = state.refusals.entry(insert.source.id);
                refusal
                    .or_insert(Refusal { error, tickets: Vec::new() })
                    .tickets
                    .push(insert.ticket);
                self.has_refusals.store(true, Relaxed);
            }
            None => _ = state.outstanding.remove(&insert.ticket),
        }
        self.answer_barriers(state);
        if is_ready {
            _ = self.notices.send(Notice::Ready);
        }
        self.sent.notify_all();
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
        let shared = Arc::new(Shared {
            state: Mutex::default(),
            sent: Condvar::new(),
            has_refusals: false.into(),
            notices,
        });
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

    /// No barrier waits for a load's block, since a load that a crash cuts short starts again.
    pub fn ticket(&self, is_load: bool) -> Ticket {
        let mut state = self.shared.state();
        state.next_ticket += 1;
        let ticket = state.next_ticket;
        state.outstanding.extend((!is_load).then_some(ticket));
        ticket
    }

    /// The block will not be sent, and need not be.
    pub fn cancel(&self, ticket: Ticket) {
        let mut state = self.shared.state();
        state.outstanding.remove(&ticket);
        self.shared.answer_barriers(&mut state);
    }

    pub fn send(&self, insert: Insert) -> Result<()> {
        let mut state = self.shared.state();
        state.queued += 1;
        state.streamed += usize::from(!insert.is_load);
        drop(state);
        self.inserts.send(Some(insert)).or_else(|_| self.wait_idle().map(drop))
    }

    /// Whether no streamed block is queued. If one is and the caller `has_rows`, `Ready` follows once
    /// none is. A load's blocks do not count, or it would hold up other tables to its end.
    pub fn has_room(&self, has_rows: bool) -> Result<bool> {
        let mut state = self.shared.state();
        state.owes_ready = has_rows && state.streamed > 0;
        state.failure.clone().map_or(Ok(state.streamed == 0), Err)
    }

    #[inline]
    pub fn has_refusals(&self) -> bool {
        self.shared.has_refusals.load(Relaxed)
    }

    /// Returns the tables that were refused. Their blocks are sent again from now on.
    pub fn wait_idle(&self) -> Result<BTreeMap<TableId, Refusal>> {
        let is_busy = |state: &mut State| state.queued > 0 && state.failure.is_none();
        let mut state =
            self.shared.sent.wait_while(self.shared.state(), is_busy).expect("no holder panics");
        state.failure.clone().map_or(Ok(()), Err)?;
        self.shared.has_refusals.store(false, Relaxed);
        Ok(std::mem::take(&mut state.refusals))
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
    /// otherwise land after those of the next opening. A stop cuts that wait short.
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
    let (counter, mut counted) = (client.unordered(), Instant::now());
    for mut insert in queue.iter().map_while(|it| it) {
        let earlier = shared.state().refusals.get(&insert.source.id).map(|it| it.error.clone());
        let refusal = match earlier {
            None => send_one(client, &mut insert, shared)?,
            earlier => earlier,
        };
        // A count that fails only leaves the pace as it is.
        let parts = (counted.elapsed() > COUNT_PARTS_EVERY).then(|| count_parts(&counter).ok());
        let mut state = shared.state();
        if let Some(parts) = parts {
            counted = Instant::now();
            state.parts = parts.unwrap_or_else(|| std::mem::take(&mut state.parts));
        }
        shared.finish(&mut state, &insert, refusal);
    }
    Ok(())
}

/// Returns the error, if ClickHouse refuses this block but would take others.
fn send_one(client: &Client, insert: &mut Insert, shared: &Shared) -> Result<Option<Error>> {
    let Insert { source, commit, pieces, .. } = insert;
    let packed = Client::pack(&std::mem::take(pieces));
    let attempt = |_| {
        let is_closed = shared.state().is_closed;
        if is_closed { Ok(false) } else { client.insert(&packed).map(|()| true) }
    };
    let sent = client.persist(attempt).context(|| {
        let place = commit.map_or("in its load".into(), |it| format!("up to the commit at {it}"));
        format!("cannot insert the rows of {source} {place}")
    });
    match sent {
        Ok(true) => {
            failpoint::reach("sink written");
            Ok(None)
        }
        Ok(false) => Err(Error::stopped()),
        Err(error) => client.confine(error).map(Some),
    }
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
