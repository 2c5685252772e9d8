//! Lets the deliverer and the checkpointer poll a sink for what its notices say.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use crossbeam::channel::Receiver;

use crate::catalog::Catalog;
use crate::decode::{Row, Stamp, Table, TableId};
use crate::error::{Error, Result};
use crate::sink::{Change, Notice, RowMatching, Sink};
use crate::wal::Oid;

pub struct PolledSink {
    sink: Box<dyn Sink>,
    notices: Receiver<Notice>,
    inbox: Arc<Mutex<Inbox>>,
    barriers: u64,
    patience: Option<Duration>,
    /// False: no checkpoint is saved, so nothing need be made durable.
    pub is_saved: bool,
}

#[derive(Default)]
struct Inbox {
    wanted: VecDeque<TableId>,
    answered: u64,
    /// By barrier.
    states: BTreeMap<u64, Vec<u8>>,
    failure: Option<Error>,
}

/// Gives the state to save, once all that came before the barrier is durable.
pub type Barrier = Box<dyn FnMut() -> Result<Option<Vec<u8>>> + Send>;

fn read<'a>(inbox: &'a Mutex<Inbox>, notices: &Receiver<Notice>) -> MutexGuard<'a, Inbox> {
    let mut inbox = inbox.lock().expect("no holder panics");
    for notice in notices.try_iter() {
        match notice {
            Notice::Durable(state) if inbox.failure.is_none() => {
                inbox.answered += 1;
                let barrier = inbox.answered;
                inbox.states.insert(barrier, state);
            }
            Notice::NeedsLoad(id, _) => inbox.wanted.push_back(id),
            Notice::TableFailed(_, error) | Notice::Failed(error) => {
                inbox.failure.get_or_insert(error);
            }
            Notice::Durable(_) | Notice::Ready => {}
        }
    }
    inbox
}

impl PolledSink {
    pub fn new(sink: Box<dyn Sink>, notices: Receiver<Notice>) -> Self {
        Self { sink, notices, inbox: Arc::default(), barriers: 0, patience: None, is_saved: true }
    }

    pub fn catalog_changed(&mut self, catalog: &Catalog, oids: &BTreeSet<Oid>) -> Vec<TableId> {
        self.sink.catalog_changed(catalog, oids)
    }

    pub fn adopt(&mut self, followed: &BTreeSet<TableId>, loaded_databases: &[Oid]) {
        self.sink.adopt(followed, loaded_databases);
    }

    pub fn row_matching(&self) -> RowMatching {
        self.sink.row_matching()
    }

    pub fn describe(&mut self, table: &Arc<Table>, stamp: Option<Stamp>) -> Result<()> {
        self.sink.write(Change::Describe { table, stamp })
    }

    #[inline]
    pub fn row(&mut self, table: &Arc<Table>, row: &Row<'_>) -> Result<()> {
        self.sink.write(Change::Row { table, row })
    }

    pub fn truncate(&mut self, table: &Arc<Table>, stamp: Option<Stamp>) -> Result<()> {
        self.sink.write(Change::Truncate { table, stamp })
    }

    pub fn begin_load(&mut self, table: &Arc<Table>, stamp: Option<Stamp>) -> Result<()> {
        self.sink.write(Change::BeginLoad { table, stamp })
    }

    pub fn end_load(&mut self, table: &Arc<Table>) -> Result<()> {
        self.sink.write(Change::EndLoad { table })
    }

    pub fn drop_table(
        &mut self,
        table: &Arc<Table>,
        stamp: Option<Stamp>,
        root_stays: bool,
    ) -> Result<()> {
        self.sink.write(Change::Drop { table, stamp, root_stays })
    }

    pub fn drop_root(&mut self, root: TableId, stamp: Option<Stamp>) -> Result<()> {
        self.sink.write(Change::DropRoot { root, stamp })
    }

    pub fn change_root(
        &mut self,
        old: &Arc<Table>,
        new: &Arc<Table>,
        stamp: Option<Stamp>,
    ) -> Result<()> {
        self.sink.write(Change::ChangeRoot { old, new, stamp })
    }

    pub fn wanted_load(&mut self) -> Result<Option<TableId>> {
        let mut inbox = read(&self.inbox, &self.notices);
        inbox.failure.clone().map_or(Ok(inbox.wanted.pop_front()), Err)
    }

    pub fn commit(&mut self) -> Result<()> {
        self.sink.write(Change::Commit(None))
    }

    pub fn flush(&mut self) -> Result<()> {
        self.sink.flush()?;
        self.patience =
            (self.row_matching() == RowMatching::Key).then_some(Duration::from_millis(2));
        Ok(())
    }

    pub fn patience(&self) -> Option<Duration> {
        self.patience
    }

    pub fn drain(&mut self) -> Result<()> {
        self.sink.drain()
    }

    pub fn barrier(&mut self) -> Result<Barrier> {
        if !self.is_saved {
            return self.flush().map(|()| Box::new(|| Ok(None)) as Barrier);
        }
        self.sink.barrier()?;
        self.barriers += 1;
        let (inbox, notices, barrier) = (self.inbox.clone(), self.notices.clone(), self.barriers);
        Ok(Box::new(move || {
            let mut inbox = read(&inbox, &notices);
            inbox.states = inbox.states.split_off(&barrier);
            match inbox.states.remove(&barrier) {
                None => inbox.failure.clone().filter(|it| !it.is_stop()).map_or(Ok(None), Err),
                state => Ok(state),
            }
        }))
    }

    pub fn abandon(&mut self) -> Result<()> {
        self.sink.abandon()
    }
}
