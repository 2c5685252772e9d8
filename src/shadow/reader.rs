//! Parks the shadow's replay at a marker, and reads its catalog there.

use std::time::Duration;

use super::wal::{Marker, ShadowWal};
use super::{Access, Capture, Failure, Sessions};
use crate::error::{Context, Error, Result};
use crate::pgwire::PgError;
use crate::runtime::Stop;
use crate::wal::Oid;

/// A shadow that keeps running, and yet loses this many sessions in a row, has some other trouble.
const MOST_LOST_SESSIONS: u32 = 4;
const BACKOFF: Duration = Duration::from_millis(100);

/// Why nothing was read.
pub(super) enum Unread {
    /// It never can be, at this position.
    Unanswerable(String),
    /// Likewise, as the catalog there allows no login.
    Refused(PgError),
    /// The shadow gave an error.
    Failed(Error),
    /// The run is to end.
    Ended(Error),
}

pub(super) struct Reader<'a> {
    pub access: &'a Access,
    pub wal: &'a ShadowWal,
    pub stop: &'a Stop,
    pub sessions: Sessions<Capture>,
}

impl Reader<'_> {
    /// Lets the shadow replay up to the marker. It never gets what a loss of power could take back.
    pub fn release(&self, marker: Marker) -> Result<()> {
        self.wal.segments.sync()?;
        self.access.replay.release(marker);
        Ok(())
    }

    pub fn read_at<T>(
        &mut self,
        marker: Option<Marker>,
        database: Oid,
        mut read: impl FnMut(&mut Capture) -> Result<T, PgError>,
    ) -> Result<T, Unread> {
        let passed = || Unread::Unanswerable("the shadow had already replayed past it".into());
        let (marker, replay, mut lost) = (marker.ok_or_else(passed)?, &self.access.replay, 0);
        self.release(marker).map_err(Unread::Ended)?;
        while self.stop.sleep(BACKOFF * lost) {
            let parked = replay.wait_applied(marker.own, self.stop).map_err(Unread::Ended)?;
            if parked.at > marker.own {
                return Err(passed());
            }
            let question = replay.questions.begin();
            let read = self.session(database).and_then(|capture| {
                capture.parked_at = Some(marker.own);
                read(capture)
            });
            drop(question);
            let error = match read {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            self.sessions.close(database);
            lost = match Failure::of(&error) {
                _ if !replay.is_still(parked) => 0,
                // The marker follows the last record that could have opened it, and replay tells
                // the postmaster before it goes on. So this answer is final.
                Failure::Closed => {
                    return Err(Unread::Unanswerable(
                        "the shadow could not open during a transaction that has over 64 \
                         subtransactions, and began before walpump first saw it"
                            .into(),
                    ));
                }
                Failure::Refused => return Err(Unread::Refused(error)),
                Failure::Lost if lost < MOST_LOST_SESSIONS => lost + 1,
                Failure::Lost | Failure::Other => {
                    let doing = || format!("cannot read the shadow's catalog at {}", marker.source);
                    return Err(error).context(doing).map_err(Unread::Failed);
                }
            };
        }
        Err(Unread::Ended(Error::stopped()))
    }

    fn session(&mut self, database: Oid) -> Result<&mut Capture, PgError> {
        let access = self.access;
        let open = || Capture::new(access.connect(database)?, access.module.as_ref().ok());
        self.sessions.get_or_open(database, open)
    }
}
