//! Which of the source's files and directories the shadow gets, however they are fetched.

use std::collections::HashSet;

use crate::wal::{Locator, Oid};

// Every part of a wanted path is matched in full, so none can be ".." and lead outside.

/// Whether wanted files can lie in or below this directory.
pub fn is_wanted_dir(parts: &[&str]) -> bool {
    match parts {
        ["base" | "pg_tblspc" | "pg_xact" | "pg_commit_ts" | "pg_twophase" | "pg_multixact"]
        | ["pg_multixact", "members" | "offsets"] => true,
        ["pg_tblspc", oid] => number(oid).is_some(),
        ["pg_tblspc", oid, version] => number(oid).is_some() && is_version_dir(version),
        _ => relation_dir(parts).is_some(),
    }
}

/// `kept` has the files that are wanted although their numbers are in the user range.
pub fn is_wanted_file(parts: &[&str], kept: &HashSet<Locator>) -> bool {
    match parts {
        ["PG_VERSION" | "backup_label"] | ["global", "pg_control"] => true,
        ["pg_xact" | "pg_commit_ts" | "pg_twophase", name]
        | ["pg_multixact", "members" | "offsets", name] => {
            name.bytes().all(|byte| byte.is_ascii_hexdigit())
        }
        [dir @ .., "PG_VERSION" | "pg_filenode.map"] => relation_dir(dir).is_some(),
        [dir @ .., name] => relation_dir(dir).zip(relation_file(name)).is_some_and(
            |((tablespace, database), file)| {
                file.is_shadow_catalog() || kept.contains(&Locator { tablespace, database, file })
            },
        ),
        [] => false,
    }
}

/// The tablespace and database whose relations a directory holds.
pub fn relation_dir(parts: &[&str]) -> Option<(Oid, Oid)> {
    const DEFAULT_TABLESPACE: Oid = Oid(1663);
    const GLOBAL_TABLESPACE: Oid = Oid(1664);
    match parts {
        ["global"] => Some((GLOBAL_TABLESPACE, Oid::NONE)),
        ["base", database] => Some((DEFAULT_TABLESPACE, number(database)?)),
        ["pg_tblspc", tablespace, version, database] if is_version_dir(version) => {
            number(tablespace).zip(number(database))
        }
        _ => None,
    }
}

/// The file number in a name such as `1259`, `1259_fsm` or `1259.2`.
fn relation_file(name: &str) -> Option<Oid> {
    let (fork, segment) = name.split_once('.').unwrap_or((name, "0"));
    let file = ["_fsm", "_vm", "_init"].iter().find_map(|suffix| fork.strip_suffix(suffix));
    number(segment).and(number(file.unwrap_or(fork)))
}

/// As in `PG_15_202209061`.
fn is_version_dir(name: &str) -> bool {
    name.strip_prefix("PG_").is_some_and(|rest| rest.split('_').all(|part| number(part).is_some()))
}

/// A number, if it is spelled as PostgreSQL would.
fn number(text: &str) -> Option<Oid> {
    text.parse().ok().filter(|oid: &Oid| oid.to_string() == text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_catalogs_and_bookkeeping_are_wanted() {
        let rewritten = Locator { tablespace: Oid(17000), database: Oid(5), file: Oid(20000) };
        let wanted = |path: &str| {
            is_wanted_file(&path.split('/').collect::<Vec<_>>(), &HashSet::from([rewritten]))
        };
        for path in [
            "base/5/1259_vm",
            "base/5/1249.1",
            "global/pg_filenode.map",
            "pg_multixact/members/00AF",
            "pg_tblspc/17000/PG_15_202209061/5/20000_fsm.3",
        ] {
            assert!(wanted(path), "{path}");
        }
        for path in [
            "base/5/20000",
            "base/5/2613",
            "base/5/1259.bak",
            "base/5/01259",
            "base/../1259",
            "pg_xact/..",
            "pg_tblspc/17000/../5/1259",
            "pg_tblspc/17000/PG_15_202209061/6/20000",
            "copy/base/5/1259",
            "copy/PG_VERSION",
            "tablespace_map",
        ] {
            assert!(!wanted(path), "{path}");
        }
    }
}
