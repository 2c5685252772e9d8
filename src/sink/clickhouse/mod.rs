//! The ClickHouse sink: keeps one `ReplacingMergeTree` equal to each source table.
//!
//! Where WAL cannot say what a table should hold, or ClickHouse cannot get there exactly, the sink
//! asks for the table to be loaded, and takes none of its changes until then.

mod bindings;
mod block;
mod carry;
mod cell;
mod client;
mod ddl;
mod inventory;
mod kind;
mod layout;
mod read_back;
mod review;
mod rows;
mod sender;
mod settings;
mod sql;
mod structure;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

pub use self::client::PASSING_ERRORS;
pub use self::read_back::{ReadBack, Sent, Writer};
pub use self::review::Review;
pub use self::settings::{Settings, Url};
use self::{
    bindings::Bindings,
    block::{Block, Scratch},
    client::Client,
    ddl::Ddl,
    inventory::{Note, Version},
    layout::{Layout, Planner, owner_of},
    sender::{Sender, Ticket},
};
use super::identity::RowMatching;
use super::interface::{Change, Notice, Notices, Sink};
pub use super::opening::Identity;
use super::opening::{Opening, read_state};
use crate::catalog::Catalog;
use crate::decode::{ForeignPrinter, Stamp, Table, TableId};
use crate::error::{Context, Error, Result};
use crate::runtime::Stop;
use crate::stored::{self, Format, since};
use crate::wal::Oid;

const STATE: Format = Format { name: "ClickHouse state", version: 2 };

/// What a barrier saves.
#[derive(Default, Serialize, Deserialize)]
struct State {
    /// Of the last change.
    version: Version,
    loads: u64,
    /// Each table that has been sent, and its owner.
    members: BTreeMap<TableId, TableId>,
    /// A change to them shows in a table only once it is described.
    settings: String,
    #[serde(deserialize_with = "since::<2, _, _>")]
    bindings: Bindings,
}

impl State {
    /// The tables whose rows have gone to the ClickHouse table of any such owner.
    fn members_of(&self, is_owner: impl Fn(TableId) -> bool) -> Vec<TableId> {
        self.members.iter().filter(|&(_, &owner)| is_owner(owner)).map(|(&id, _)| id).collect()
    }
}

/// A source table that is ready to take rows.
struct Leaf {
    layout: Arc<Layout>,
    /// The ClickHouse table that they go to.
    into: String,
    /// Rows before this are there already.
    skip_before: Version,
    /// The last row's record, and how many rows that record had before it.
    last_row: (Version, Version),
    block: Block,
    /// While the block has rows.
    ticket: Option<Ticket>,
    sent: Option<Instant>,
    load: Option<Load>,
}

/// A staging table that is being filled.
struct Load {
    note: Note,
    /// A rewrite in the stream, which ends with its transaction.
    is_rewrite: bool,
    rows: u64,
}

pub struct ClickHouse {
    ddl: Ddl,
    sender: Sender,
    planner: Planner,
    printer: Box<dyn ForeignPrinter>,
    state: State,
    /// Rows after this may have been sent by an earlier run.
    resumed_from: Version,
    /// The tables that may hold such rows, until they have been asked.
    unchecked: BTreeSet<TableId>,
    checked: HashMap<TableId, Version>,
    leaves: HashMap<TableId, Leaf>,
    /// Those whose blocks have rows, by ticket.
    filling: BTreeMap<Ticket, TableId>,
    buffered_bytes: usize,
    rewriting: Vec<TableId>,
    /// Tables that take no changes until they have been loaded.
    awaiting: BTreeSet<TableId>,
    /// Those of them whose notice has yet to be sent, and why they need the load.
    wanted: BTreeMap<TableId, String>,
    /// Of discarded blocks. They hold up barriers until the notices that explain them are sent.
    cancelled: Vec<Ticket>,
    in_transaction: bool,
    notices: Notices,
    warned: BTreeSet<TableId>,
    scratch: Scratch,
    /// Set once a block may be half made, after which none is sent and no barrier vouches for one.
    failure: Option<Error>,
}

fn version_of(stamp: Stamp) -> Version {
    Version::from(stamp.commit_lsn.0) << 64 | Version::from(stamp.lsn.0)
}

impl ClickHouse {
    /// Fails at once, where [`ClickHouse::open`] would wait.
    pub fn check(url: &Url) -> Result<()> {
        Client::new(url, String::new(), &Stop::default()).greet()
    }

    pub fn open(url: &Url, settings: &Settings, opening: Opening<'_>) -> Result<Self> {
        let Opening { identity, state, printer, notices, stop, waits, .. } = opening;
        let ddl = Ddl::open(
            Client::new(url, identity.name, stop).watched_by(waits),
            identity.system,
            settings.views.clone(),
        )?;
        let saved = state
            .filter(|state| STATE.is_kind_of(state))
            .map(|it| read_state(&STATE, it))
            .transpose()?;
        let loads = ddl.inventory.ours().map(|(_, note)| note.load).max().unwrap_or(0);
        let mut state = saved.unwrap_or(State { loads, ..State::default() });
        let stale = state.members_of(|owner| match ddl.inventory.of(owner) {
            Some((_, note)) => note.load > state.loads,
            None => ddl.inventory.applied_before(owner) == 0,
        });
        let wanted = because(stale, "ClickHouse does not have it as the checkpoint does").collect();
        state.loads = state.loads.max(loads);
        let (home_database, widened) = (identity.home_database, Default::default());
        let (checked, leaves, filling, buffered_bytes, rewriting, warned, scratch) =
            Default::default();
        Ok(Self {
            sender: Sender::start(ddl.client.lane("rows")?, notices.clone()),
            planner: Planner { settings: settings.clone(), home_database, widened },
            printer,
            resumed_from: state.version,
            unchecked: ddl.inventory.ours().map(|(_, note)| note.owner).collect(),
            awaiting: BTreeSet::new(),
            ddl,
            state,
            checked,
            leaves,
            filling,
            buffered_bytes,
            rewriting,
            wanted,
            cancelled: Vec::new(),
            in_transaction: false,
            notices,
            warned,
            scratch,
            failure: None,
        })
    }

    #[inline]
    fn unless_failed<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.failure.clone().map_or(Ok(()), Err)?;
        work(self).inspect_err(|error| self.failure = Some(error.clone()))
    }

    /// A change with no stamp stands where the stream is.
    fn version(&mut self, stamp: Option<Stamp>) -> Version {
        self.state.version = self.state.version.max(stamp.map_or(0, version_of));
        stamp.map_or(self.state.version, version_of)
    }

    /// Whether the table has had this change already, and later ones.
    fn is_replay(&self, table: &Table, stamp: Option<Stamp>) -> bool {
        stamp.is_some_and(|stamp| {
            version_of(stamp) < self.ddl.inventory.applied_before(owner_of(table))
        })
    }

    /// Drops what is on its way for a table, and takes no more until it has been loaded.
    fn ask_for_load(&mut self, id: TableId, why: &str) {
        self.discard(id);
        self.awaiting.insert(id);
        self.wanted.entry(id).or_insert_with(|| why.into());
    }

    /// Comes between transactions, because a rewrite later in a transaction cancels a wanted load.
    #[inline]
    fn send_notices(&mut self) {
        while let Some((id, why)) = self.wanted.pop_first() {
            _ = self.notices.send(Notice::NeedsLoad(id, why));
        }
        self.cancelled.drain(..).for_each(|ticket| self.sender.cancel(ticket));
    }

    #[inline]
    fn apply(&mut self, change: Change<'_>) -> Result<()> {
        self.in_transaction = !matches!(change, Change::Commit(_));
        match change {
            Change::Describe { table, stamp } => about(table, self.prepare(table, stamp)),
            Change::Row { table, row } => self.take_row(table, row),
            Change::Truncate { table, stamp } => about(table, self.empty(table, stamp)),
            Change::BeginLoad { table, stamp } => about(table, self.stage(table, stamp)),
            Change::EndLoad { table } => self.finish_load(table.id),
            Change::Drop { table, stamp, root_stays } => {
                self.awaiting.remove(&table.id);
                self.wanted.remove(&table.id);
                about(table, self.leave(table, stamp, root_stays))
            }
            Change::DropRoot { root, stamp } => self.leave_root(root, stamp),
            Change::ChangeRoot { old, new, stamp } => {
                about(old, self.leave(old, stamp, true))?;
                self.ask_for_load(new.id, "it was attached or detached as a partition");
                Ok(())
            }
            Change::Commit(_) => self.commit(),
        }
    }

    #[inline]
    fn commit(&mut self) -> Result<()> {
        while let Some(id) = self.rewriting.pop() {
            let load = self.leaves.get(&id).and_then(|leaf| leaf.load.as_ref());
            if load.is_some_and(|load| load.is_rewrite) {
                self.finish_load(id)?;
            }
        }
        self.send_notices();
        Ok(())
    }

    /// Asks for a load of each table whose settings are not those of the last run.
    fn adopt_settings(&mut self) {
        let (settings, state) = (&self.planner.settings, &mut self.state);
        if let Ok(saved) = serde_json::from_str::<Settings>(&state.settings) {
            let changed = state.members_of(|owner| {
                let Some((_, note)) = self.ddl.inventory.of(owner) else { return false };
                let mut entries = state.bindings.entries(owner).chain([note.source.as_str()]);
                saved.views != settings.views
                    || entries.any(|entry| saved.tables.get(entry) != settings.tables.get(entry))
            });
            self.wanted.extend(because(changed, "its [clickhouse] settings have changed"));
        }
        state.bindings.prune(settings);
        state.settings = serde_json::to_string(settings).expect("settings are plain data");
    }

    fn discard(&mut self, id: TableId) {
        if let Some(Leaf { block, ticket: Some(ticket), .. }) = self.leaves.remove(&id) {
            self.cancelled.push(ticket);
            self.filling.remove(&ticket);
            self.buffered_bytes -= block.bytes;
        }
    }
}

fn because(
    ids: impl IntoIterator<Item = TableId>,
    why: &str,
) -> impl Iterator<Item = (TableId, String)> {
    ids.into_iter().map(|id| (id, why.into()))
}

fn about<T>(table: &Table, result: Result<T>) -> Result<T> {
    result.context(|| format!("table {table}"))
}

impl Sink for ClickHouse {
    fn catalog_changed(&mut self, catalog: &Catalog, oids: &BTreeSet<Oid>) -> Vec<TableId> {
        let rebound = self.state.bindings.update(&self.planner.settings, catalog, oids);
        for owner in rebound.incomplete {
            self.state.members_of(|it| it == owner).into_iter().for_each(|id| {
                self.ask_for_load(id, "a column that was withheld is now to be sent")
            });
        }
        rebound
            .displaced
            .into_iter()
            .flat_map(|owner| self.state.members_of(|it| it == owner))
            .collect()
    }

    fn adopt(&mut self, followed: &BTreeSet<TableId>, loaded_databases: &[Oid]) {
        self.adopt_settings();
        self.state.members.retain(|id, _| followed.contains(id));
        self.wanted.retain(|id, _| followed.contains(id));
        let unsent = followed.iter().filter(|id| !self.state.members.contains_key(id));
        let unsent = unsent.filter(|id| loaded_databases.contains(&id.database)).copied();
        self.wanted.extend(because(unsent, "ClickHouse does not have it yet"));
        self.awaiting = self.wanted.keys().copied().collect();
        self.send_notices();
    }

    fn row_matching(&self) -> RowMatching {
        RowMatching::Key
    }

    fn write(&mut self, change: Change<'_>) -> Result<()> {
        self.unless_failed(|this| this.apply(change))
    }

    fn flush(&mut self) -> Result<Option<Instant>> {
        let again = self.unless_failed(Self::send_due)?;
        if !self.in_transaction {
            self.send_notices();
        }
        Ok(again)
    }

    fn drain(&mut self) -> Result<()> {
        self.unless_failed(|this| this.send_where(|_| true))?;
        self.send_notices();
        self.sender.wait_idle()
    }

    fn barrier(&mut self) -> Result<()> {
        self.in_transaction = false;
        // Such a block may yet turn into a request for a load, which this checkpoint must have.
        self.unless_failed(|this| this.send_where(|leaf| !leaf.block.unchanged.is_empty()))?;
        self.flush()?;
        let mut state = STATE.header();
        stored::append_frame(&mut state, &self.state);
        self.sender.barrier(state);
        Ok(())
    }

    fn abandon(&mut self) -> Result<()> {
        Ok(())
    }
}
