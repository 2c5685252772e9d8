//! Keeps the shadow running.

use super::state::StateDir;
use crate::error::Result;
use crate::shadow::{Binaries, Settings, Shadow};
use crate::wal::{Limits, Lsn, Major};

/// A shadow that dies this often with no replay in between will not recover by itself.
const ATTEMPTS: u32 = 5;

pub struct Keeper<'a> {
    state: &'a StateDir,
    binaries: &'a Binaries,
    settings: Settings,
    shadow: Shadow,
    deaths: u32,
    last_death: Lsn,
}

impl<'a> Keeper<'a> {
    pub fn start(
        state: &'a StateDir,
        binaries: &'a Binaries,
        major: Major,
        limits: Limits,
    ) -> Result<Self> {
        let settings = Settings { major, limits };
        let shadow = Shadow::start(&state.path, binaries, &state.owner, &settings)?;
        Ok(Self { state, binaries, settings, shadow, deaths: 0, last_death: Lsn::NONE })
    }

    pub fn limits(&self) -> Limits {
        self.settings.limits
    }

    /// Restarts the shadow if it has died. `replayed` is the most that it has ever replayed.
    pub fn check(&mut self, replayed: Lsn) -> Result<()> {
        let Some(error) = self.shadow.exited() else { return Ok(()) };
        self.deaths = if replayed > self.last_death { 1 } else { self.deaths + 1 };
        self.last_death = replayed;
        if self.deaths == ATTEMPTS {
            return Err(error);
        }
        eprintln!("walpump: {error}\nwalpump: restarting the shadow");
        self.restart_with(self.limits())
    }

    pub fn restart_with(&mut self, limits: Limits) -> Result<()> {
        self.shadow.stop();
        self.settings.limits = limits;
        self.shadow =
            Shadow::start(&self.state.path, self.binaries, &self.state.owner, &self.settings)?;
        Ok(())
    }
}
