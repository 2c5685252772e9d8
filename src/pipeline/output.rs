//! Opens the sink that the operator named.

use std::sync::Arc;
use std::time::Duration;

use crate::catalog::{OutputFunction, Storage};
use crate::decode::ForeignPrinter;
use crate::deliver::PolledSink;
use crate::error::{Error, Result};
use crate::pgwire::ConnInfo;
use crate::runtime::Stop;
use crate::shadow::{self, Access, Failure, Printer, Sessions};
use crate::sink::clickhouse::Identity;
use crate::sink::{Encoders, Opening, SinkName};
use crate::telemetry::Waits;
use crate::wal::Oid;

/// `shadow` prints the values of extension types.
pub(super) fn open_sink(
    name: &SinkName,
    identity: Identity,
    encoders: Option<usize>,
    state: Option<&[u8]>,
    shadow: Option<Arc<Access>>,
    stop: &Stop,
    waits: &Waits,
) -> Result<PolledSink> {
    let printer =
        Box::new(ShadowPrinter { shadow, sessions: Sessions::default(), stop: stop.clone() });
    let (encoders, (notices, inbox)) =
        (&Encoders::start(encoders), crossbeam::channel::unbounded());
    let sink = name.open(Opening { identity, state, printer, encoders, notices, stop, waits })?;
    Ok(PolledSink::new(sink, inbox))
}

/// The database whose tables get no prefix in ClickHouse: the URL's if it is followed, and
/// otherwise the first one `named`.
pub fn home_database(source: &ConnInfo, named: &[String], existing: &[(Oid, String)]) -> Oid {
    let oid = |name: &String| existing.iter().find(|(_, it)| it == name).map(|&(oid, _)| oid);
    let of_url = named.iter().find(|name| *name == source.database());
    of_url.and_then(oid).or_else(|| oid(named.first()?)).unwrap_or_default()
}

type Values<'a> = [(&'a OutputFunction, Storage, &'a [u8])];

struct ShadowPrinter {
    shadow: Option<Arc<Access>>,
    sessions: Sessions<Printer>,
    stop: Stop,
}

impl ForeignPrinter for ShadowPrinter {
    fn print(&mut self, database: Oid, values: &Values<'_>) -> Result<Vec<Vec<u8>>> {
        let unprintable = |cause: &str| {
            Error::permanent(format!("only the shadow can print its type, and {cause}"))
        };
        let access = self
            .shadow
            .clone()
            .ok_or_else(|| unprintable("a drain has none. Use `walpump run`"))?;
        let module = access.module.as_ref().map_err(|cause| {
            unprintable(&format!(
                "{cause}. Start again without --no-module, with a C compiler and the server's headers installed"
            ))
        })?;
        loop {
            // A shadow that has all the WAL so far, and yet refuses, would be waited for in vain.
            let caught_up = access.replay.caught_up();
            if self.sessions.has(database)
                || caught_up.is_some()
                || shadow::is_open(&access.state_dir)
            {
                let open = || Printer::new(access.connect(database)?, module);
                let error =
                    match self.sessions.get_or_open(database, open).and_then(|it| it.print(values))
                    {
                        Ok(texts) => return Ok(texts),
                        Err(error) => error,
                    };
                self.sessions.close(database);
                match Failure::of(&error) {
                    Failure::Other => return Err(Error::permanent(error)),
                    Failure::Closed | Failure::Refused
                        if caught_up.is_some_and(|parked| access.replay.is_still(parked)) =>
                    {
                        return Err(unprintable(&format!(
                            "it allows no login now ({error}). Allow one on the source, with ALTER \
                             DATABASE ... ALLOW_CONNECTIONS true or ALTER ROLE ... LOGIN, reload \
                             the table, and start again"
                        )));
                    }
                    Failure::Closed | Failure::Refused | Failure::Lost => {}
                }
            }
            if !self.stop.sleep(Duration::from_millis(10)) {
                return Err(Error::stopped());
            }
        }
    }
}
