//! Stands in for the source's locales where this host lacks them.
//!
//! PostgreSQL refuses a session in a database whose locale it cannot load. The catalogs' indexes
//! sort by the C collation whatever the database's is, so for us any UTF-8 locale will do.

use std::ffi::CString;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::ptr;

use super::Owner;
use crate::error::{Context, Result};

/// Within the state directory. If it exists, the shadow looks for locales there.
pub(super) const DIR: &str = "locales";
const STAND_IN: &str = "/usr/lib/locale/C.utf8";

pub(super) fn provide(state_dir: &Path, owner: &Owner, names: &[String]) -> Result<()> {
    if names.iter().all(|name| is_installed(name)) {
        return Ok(());
    }
    let dir = state_dir.join(DIR);
    owner.create_dir(&dir)?;
    // Naming a directory of locales hides the host's archive of them, so every name is linked.
    for link in names.iter().filter(|name| !name.contains('/')).map(|name| dir.join(name)) {
        if fs::symlink_metadata(&link).is_err() {
            symlink(STAND_IN, &link).context(|| format!("cannot create {}", link.display()))?;
        }
    }
    Ok(())
}

fn is_installed(name: &str) -> bool {
    let Ok(name) = CString::new(name) else { return false };
    let categories = libc::LC_COLLATE_MASK | libc::LC_CTYPE_MASK;
    // SAFETY: `name` is a C string that outlives the call, and a null base asks for a new locale.
    let locale = unsafe { libc::newlocale(categories, name.as_ptr(), ptr::null_mut()) };
    if !locale.is_null() {
        // SAFETY: `newlocale` has just returned it, and nothing else refers to it.
        unsafe { libc::freelocale(locale) };
    }
    !locale.is_null()
}
