//! Has the shadow print the values of extension types.

use std::sync::Arc;
use std::time::Duration;

use crate::catalog::{OutputFunction, Storage};
use crate::decode::ForeignPrinter;
use crate::error::{Error, Result};
use crate::runtime::Stop;
use crate::shadow::{self, Access, Failure, Printer, Sessions};
use crate::wal::Oid;

type Values<'a> = [(&'a OutputFunction, Storage, &'a [u8])];

pub struct ShadowPrinter {
    shadow: Option<Arc<Access>>,
    sessions: Sessions<Printer>,
    stop: Stop,
}

impl ShadowPrinter {
    /// A drain has no shadow.
    pub fn new(shadow: Option<Arc<Access>>, stop: &Stop) -> Self {
        Self { shadow, sessions: Sessions::default(), stop: stop.clone() }
    }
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
