//! Finds extensions' libraries where the shadow would look for them.

use std::path::PathBuf;

use super::binaries::{Binaries, stdout_of};

#[derive(Clone)]
pub struct Libraries {
    /// What `$libdir` stands for, which is the shadow's whole `dynamic_library_path`.
    dir: PathBuf,
}

impl Libraries {
    pub fn of(binaries: &Binaries) -> Self {
        Self { dir: stdout_of(&binaries.dir().join("pg_config"), "--pkglibdir").into() }
    }

    /// `name` is a function's `probin`.
    pub fn has(&self, name: &str) -> bool {
        let path = self.dir.join(name.strip_prefix("$libdir/").unwrap_or(name));
        path.is_file() || path.with_added_extension("so").is_file()
    }
}
