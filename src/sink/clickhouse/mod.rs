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
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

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
use super::{Barrier, RowMatching, Sink};
use crate::catalog::Catalog;
use crate::decode::{ForeignPrinter, Row, Stamp, Table, TableId};
use crate::error::{Context, Error, Result};
use crate::runtime::Stop;
use crate::stored::{self, Format, since};
use crate::telemetry::Waits;
use crate::wal::{Oid, SystemId};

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

/// Whose tables they are.
pub struct Identity {
    pub system: SystemId,
    /// Tables of this database get no prefix.
    pub home_database: Oid,
    /// Of this state directory.
    pub name: String,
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
    /// Tables whose load has been asked for, and those of them that the decoder has yet to hear of.
    awaiting: BTreeSet<TableId>,
    wanted: BTreeSet<TableId>,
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

    pub fn open(
        url: &Url,
        settings: &Settings,
        identity: Identity,
        state: Option<&[u8]>,
        printer: Box<dyn ForeignPrinter>,
        stop: &Stop,
        waits: &Waits,
    ) -> Result<Self> {
        let ddl = Ddl::open(
            Client::new(url, identity.name, stop).watched_by(waits),
            identity.system,
            settings.views.clone(),
        )?;
        let saved = state.filter(|state| STATE.is_kind_of(state)).map(read_state).transpose()?;
        let loads = ddl.inventory.ours().map(|(_, note)| note.load).max().unwrap_or(0);
        let mut state = saved.unwrap_or(State { loads, ..State::default() });
        let wanted = BTreeSet::from_iter(state.members_of(|owner| match ddl.inventory.of(owner) {
            Some((_, note)) => note.load > state.loads,
            None => ddl.inventory.applied_before(owner) == 0,
        }));
        state.loads = state.loads.max(loads);
        let (home_database, widened) = (identity.home_database, Default::default());
        let (checked, leaves, filling, buffered_bytes, rewriting, warned, scratch) =
            Default::default();
        Ok(Self {
            sender: Sender::start(ddl.client.lane("rows")?),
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
            warned,
            scratch,
            failure: None,
        })
    }

    #[inline]
    fn unless_failed(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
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
    fn ask_for_load(&mut self, id: TableId) {
        self.discard(id);
        self.awaiting.insert(id);
        self.wanted.insert(id);
    }

    /// Asks for a load of each table whose settings are not those of the last run.
    fn adopt_settings(&mut self) {
        let (settings, state) = (&self.planner.settings, &mut self.state);
        if let Ok(saved) = serde_json::from_str::<Settings>(&state.settings) {
            self.wanted.extend(state.members_of(|owner| {
                let Some((_, note)) = self.ddl.inventory.of(owner) else { return false };
                let mut entries = state.bindings.entries(owner).chain([note.source.as_str()]);
                saved.views != settings.views
                    || entries.any(|entry| saved.tables.get(entry) != settings.tables.get(entry))
            }));
        }
        state.bindings.prune(settings);
        state.settings = serde_json::to_string(settings).expect("settings are plain data");
    }

    fn discard(&mut self, id: TableId) {
        if let Some(Leaf { block, ticket: Some(ticket), .. }) = self.leaves.remove(&id) {
            self.sender.cancel(ticket);
            self.filling.remove(&ticket);
            self.buffered_bytes -= block.bytes;
        }
    }
}

fn read_state(state: &[u8]) -> Result<State> {
    let mut frames = STATE.open(Path::new("the sink's state in the checkpoint"), state)?;
    frames.take().map_err(|_| {
        Error::permanent(
            "the sink's state in the checkpoint is damaged. Restore the state directory, or run \
             `walpump remove` and start afresh",
        )
    })
}

fn about<T>(table: &Table, result: Result<T>) -> Result<T> {
    result.context(|| format!("table {table}"))
}

impl Sink for ClickHouse {
    fn catalog_changed(&mut self, catalog: &Catalog, oids: &BTreeSet<Oid>) -> Vec<TableId> {
        let rebound = self.state.bindings.update(&self.planner.settings, catalog, oids);
        for owner in rebound.incomplete {
            self.state
                .members_of(|it| it == owner)
                .into_iter()
                .for_each(|id| self.ask_for_load(id));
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
        self.wanted.retain(|id| followed.contains(id));
        let unsent = followed.iter().filter(|id| !self.state.members.contains_key(id));
        self.wanted.extend(unsent.filter(|id| loaded_databases.contains(&id.database)));
        self.awaiting.clone_from(&self.wanted);
    }

    fn row_matching(&self) -> RowMatching {
        RowMatching::Key
    }

    fn describe(&mut self, table: &Arc<Table>, stamp: Option<Stamp>) -> Result<()> {
        self.unless_failed(|this| about(table, this.prepare(table, stamp)))
    }

    #[inline]
    fn row(&mut self, table: &Arc<Table>, row: &Row<'_>) -> Result<()> {
        self.unless_failed(|this| this.take_row(table, row))
    }

    fn truncate(&mut self, table: &Arc<Table>, stamp: Option<Stamp>) -> Result<()> {
        self.unless_failed(|this| about(table, this.empty(table, stamp)))
    }

    fn begin_load(&mut self, table: &Arc<Table>, stamp: Option<Stamp>) -> Result<()> {
        self.unless_failed(|this| about(table, this.stage(table, stamp)))
    }

    fn end_load(&mut self, table: &Arc<Table>) -> Result<()> {
        self.unless_failed(|this| this.finish_load(table.id))
    }

    fn drop_table(
        &mut self,
        table: &Arc<Table>,
        stamp: Option<Stamp>,
        root_stays: bool,
    ) -> Result<()> {
        self.awaiting.remove(&table.id);
        self.wanted.remove(&table.id);
        self.unless_failed(|this| about(table, this.leave(table, stamp, root_stays)))
    }

    fn drop_root(&mut self, root: TableId, stamp: Option<Stamp>) -> Result<()> {
        self.unless_failed(|this| this.leave_root(root, stamp))
    }

    fn change_root(
        &mut self,
        old: &Arc<Table>,
        new: &Arc<Table>,
        stamp: Option<Stamp>,
    ) -> Result<()> {
        self.unless_failed(|this| about(old, this.leave(old, stamp, true)))?;
        self.ask_for_load(new.id);
        Ok(())
    }

    #[inline]
    fn commit(&mut self) -> Result<()> {
        while let Some(id) = self.rewriting.pop() {
            if self
                .leaves
                .get(&id)
                .is_some_and(|leaf| leaf.load.as_ref().is_some_and(|load| load.is_rewrite))
            {
                self.unless_failed(|this| this.finish_load(id))?;
            }
        }
        Ok(())
    }

    #[inline]
    fn wanted_load(&mut self) -> Option<TableId> {
        self.wanted.pop_first()
    }

    fn flush(&mut self) -> Result<()> {
        self.unless_failed(Self::send_due)
    }

    fn patience(&self) -> Option<Duration> {
        (!self.filling.is_empty()).then_some(Duration::from_millis(2))
    }

    fn drain(&mut self) -> Result<()> {
        self.unless_failed(|this| this.send_where(|_| true))?;
        self.sender.wait_idle()
    }

    fn barrier(&mut self) -> Result<Barrier> {
        // Such a block may yet turn into a request for a load, which this checkpoint must have.
        self.unless_failed(|this| this.send_where(|leaf| !leaf.block.unchanged.is_empty()))?;
        self.flush()?;
        let mut state = STATE.header();
        stored::append_frame(&mut state, &self.state);
        Ok(Barrier { state, is_durable: self.sender.watch() })
    }

    fn abandon(&mut self) -> Result<()> {
        Ok(())
    }
}
