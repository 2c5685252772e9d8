//! Opens the sink, and finds the tables that ClickHouse does not have as the checkpoint says.

use std::collections::BTreeSet;

use super::calendar::ServerYears;
use super::client::Client;
use super::ddl::Ddl;
use super::inventory::SUCCESSOR_PREFIX;
use super::layout::Planner;
use super::replica::ClickHouse;
use super::sender::Sender;
use super::settings::{Settings, Url};
use super::state::State;
use crate::error::Result;
use crate::runtime::Stop;
use crate::sink::opening::Opening;

impl ClickHouse {
    /// Fails at once, where [`ClickHouse::open`] would wait.
    pub fn check(url: &Url, settings: &Settings) -> Result<()> {
        Client::new(url, String::new(), &Stop::default()).greet()?.require_types(settings)
    }

    pub fn open(url: &Url, settings: &Settings, opening: Opening<'_>) -> Result<Self> {
        let Opening { ownership, state, printer, encoders, notices, stop, waits, inexact_counts } =
            opening;
        // Two sinks of one run may be databases of one server.
        let query_id = format!("{}-{}", ownership.name, url.database);
        let client = Client::new(url, query_id, stop).watched_by(waits).connect()?;
        client.release.require_types(settings)?;
        let mut ddl = Ddl::open(client, ownership.system, settings.views.clone())?;
        ddl.drop_stand_ins()?;
        let hidden = ddl.inventory.ours().filter(|(it, _)| it.name.starts_with(SUCCESSOR_PREFIX));
        let successions = BTreeSet::from_iter(hidden.map(|(_, note)| note.owner));
        successions.iter().try_for_each(|&root| ddl.drop_predecessor(root))?;
        let loads = ddl.inventory.ours().map(|(_, note)| note.load).max().unwrap_or(0);
        let mut state = State::read(state)?.unwrap_or(State::new(loads));
        let ahead = state
            .members
            .of_any(|it| ddl.inventory.of(it).is_some_and(|(_, note)| note.load > state.loads));
        let resumed_loads = state.loads;
        state.loads = state.loads.max(loads);
        let years = ddl.client.persist(|_| ServerYears::ask(&ddl.client))?;
        let (checked, leaves, filling, buffered_bytes, rewriting, copying, scratch) =
            Default::default();
        let (awaiting, failed, unreported, cancelled) = Default::default();
        let mut sink = Self {
            sender: Sender::start(&ddl.client, notices.clone())?,
            planner: Planner::new(settings, ownership.home_database, years),
            inexact_counts: inexact_counts.clone(),
            logged_inexact: BTreeSet::new(),
            lane: encoders.lane(),
            resumed_from: state.version,
            unchecked: ddl.inventory.ours().map(|(_, note)| note.owner).collect(),
            resumed_loads,
            successions,
            reconfigured: BTreeSet::new(),
            in_transaction: false,
            failure: None,
            printer,
            notices,
            ddl,
            state,
            checked,
            leaves,
            leaf_owners: Default::default(),
            filling,
            buffered_bytes,
            rewriting,
            copying,
            scratch,
            awaiting,
            failed,
            unreported,
            cancelled,
        };
        for id in ahead {
            sink.ask_for_load(id, "its last load is newer than the checkpoint");
        }
        sink.ask_for_lost_tables();
        Ok(sink)
    }
}
