//! The thread that compresses and inserts blocks, in order, and watches how many parts they make.

use std::collections::BTreeSet;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use crossbeam::channel::{self, bounded};
use foldhash::HashMap;

use super::client::Client;
use super::sql;
use crate::decode::Table;
use crate::error::{Context, Error, Result};
use crate::failpoint;
use crate::runtime::Cores;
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
    queued: usize,
    failure: Option<Error>,
    /// Of the tables that have more than a few.
    parts: HashMap<String, u32>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    sent: Condvar,
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }
}

pub struct Sender {
    inserts: channel::Sender<Insert>,
    shared: Arc<Shared>,
}

impl Sender {
    pub fn start(client: Client) -> Self {
        let ((inserts, queue), shared) = (bounded(QUEUED_BLOCKS), Arc::<Shared>::default());
        let worker = Arc::clone(&shared);
        Cores::allowed().spawn_unpinned("clickhouse", move || {
            if let Err(error) = send_all(&client, &queue, &worker) {
                worker.state().failure = Some(error);
                worker.sent.notify_all();
            }
        });
        Self { inserts, shared }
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
        self.shared.state().outstanding.remove(&ticket);
    }

    pub fn send(&self, insert: Insert) -> Result<()> {
        self.shared.state().queued += 1;
        self.inserts.send(insert).or_else(|_| self.wait_idle())
    }

    pub fn is_idle(&self) -> Result<bool> {
        let state = self.shared.state();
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

    /// Says whether every block that has a row now has been acknowledged.
    pub fn watch(&self) -> Box<dyn FnMut() -> Result<bool> + Send> {
        let (shared, last) = (Arc::clone(&self.shared), self.shared.state().next_ticket);
        // A failure is the decoder's to report.
        Box::new(move || {
            let is_durable = shared.state().outstanding.first().is_none_or(|&first| first > last);
            if is_durable {
                failpoint::reach("sink synced");
            }
            Ok(is_durable)
        })
    }
}

fn send_all(client: &Client, queue: &channel::Receiver<Insert>, shared: &Shared) -> Result<()> {
    let (mut packed, mut counted) = (Vec::new(), Instant::now());
    for Insert { ticket, source, commit, pieces } in queue {
        packed.clear();
        Client::pack(&pieces.iter().map(Vec::as_slice).collect::<Vec<_>>(), &mut packed);
        drop(pieces);
        client.persist(|_| client.insert(&packed)).context(|| {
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
        state.queued -= 1;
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
