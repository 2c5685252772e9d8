//! The replication origin of a change, as a number that stands for its name.
//!
//! A number fits in the padding of a stamp, and keeps it plain data through spools and encoders. It
//! is good for this process alone, and unlike PostgreSQL's id is never given to another name.

use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin(u32);

#[derive(Default)]
struct Names {
    by_number: HashMap<u32, Arc<str>>,
    by_name: HashMap<Arc<str>, u32>,
}

fn names() -> MutexGuard<'static, Names> {
    static NAMES: LazyLock<Mutex<Names>> = LazyLock::new(Mutex::default);
    NAMES.lock().expect("no holder panics")
}

impl Origin {
    /// The change was made on the source itself.
    pub const LOCAL: Self = Self(0);
    /// The change has an origin, but no name is known for it.
    pub const NAMELESS: Self = Self(u32::MAX);

    pub fn named(name: &Arc<str>) -> Self {
        let Names { by_number, by_name } = &mut *names();
        let number = *by_name.entry(Arc::clone(name)).or_insert(by_number.len() as u32 + 1);
        by_number.insert(number, Arc::clone(name));
        Self(number)
    }

    pub fn name(self) -> Option<Arc<str>> {
        names().by_number.get(&self.0).cloned()
    }
}
