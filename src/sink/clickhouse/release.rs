//! ClickHouse's releases, and the oldest that takes walpump's statements.

use std::fmt;

use super::settings::Url;
use crate::error::{Error, Result};

/// A year and a month, as in 24.8.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(pub u32, pub u32);

const OLDEST: Release = Release(24, 8);

impl Release {
    /// From what `version()` gives.
    pub fn parse(version: &str) -> Option<Self> {
        let mut numbers = version.split('.').map(|it| it.parse().ok());
        Some(Self(numbers.next()??, numbers.next()??))
    }

    pub fn require_supported(self, url: &Url) -> Result<()> {
        if self >= OLDEST {
            return Ok(());
        }
        Err(Error::permanent(format!(
            "ClickHouse at {url} is version {self}, and walpump needs {OLDEST} or later. Upgrade ClickHouse"
        )))
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}
