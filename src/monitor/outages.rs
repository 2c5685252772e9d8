//! Logs the start of each trouble, a reminder while it lasts, and its end.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tracing::{info, warn};

use super::troubles::{Party, Trouble};

const REMIND_EVERY: Duration = Duration::from_secs(30);
/// A shadow that is starting or restarting is usually open sooner.
const SHADOW_PATIENCE: Duration = Duration::from_secs(1);

struct Outage {
    since: Instant,
    /// When it was last logged.
    told: Option<Instant>,
}

#[derive(Default)]
pub struct OutageLog(BTreeMap<(Party, String), Outage>);

impl OutageLog {
    pub fn note(&mut self, troubles: Vec<Trouble>, now: Instant) {
        let mut ended = std::mem::take(&mut self.0);
        let outages = troubles.into_iter().filter(|it| it.party != Party::StartUp);
        for Trouble { party, subject, text, is_logged, .. } in outages {
            let new = Outage { since: now, told: is_logged.then_some(now) };
            let mut outage = ended.remove(&(party, subject.clone())).unwrap_or(new);
            match outage.told {
                None if party == Party::Shadow && now - outage.since < SHADOW_PATIENCE => {}
                None => {
                    warn!("{text}");
                    outage.told = Some(now);
                }
                Some(told) if now - told >= REMIND_EVERY => {
                    warn!("still, after {} s: {text}", (now - outage.since).as_secs());
                    outage.told = Some(now);
                }
                Some(_) => {}
            }
            self.0.insert((party, subject), outage);
        }
        // A subscription says itself when a table is no longer suspended.
        ended.retain(|(party, _), outage| outage.told.is_some() && *party != Party::Table);
        for ((_, subject), outage) in ended {
            info!("{subject} has recovered, after {} s", (now - outage.since).as_secs());
        }
    }
}
