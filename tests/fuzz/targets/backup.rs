//! A base backup's archives: whatever they name, only catalogs land, and only inside the shadow.
//!
//! The first piece chooses the archive. Each other is an entry's kind, then its name, size field
//! and content with zeros between them. It gets its header's checksum here.
#![no_main]

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use libfuzzer_sys::fuzz_target;
use walpump::shadow::Owner;
use walpump::shadow::datadir::Landing;
use walpump::source::backup::Archive;
use walpump::wal::{Locator, Oid};
use walpump_fuzz::{join, scratch, split, start, take};

const BLOCK_BYTES: usize = 512;
/// Deep, so that a path which climbs out still lands where it is seen.
const SHADOW: &str = "a/b/c/shadow";
const SKELETON: [&str; 3] = ["global", "pg_xact", "pg_multixact/members"];
const KEPT: Locator = Locator { tablespace: Oid(17000), database: Oid(5), file: Oid(20000) };

static OWNER: LazyLock<Owner> =
    LazyLock::new(|| Owner::prepare_state_dir(&scratch("state")).unwrap());

fn fill(field: &mut [u8], bytes: &[u8]) {
    field.iter_mut().zip(bytes).for_each(|(place, byte)| *place = *byte);
}

fn append_entry(tar: &mut Vec<u8>, mut piece: &[u8]) {
    let [kind] = take(&mut piece);
    let mut parts = piece.splitn(3, |&byte| byte == 0);
    let [name, size, content] = [(); 3].map(|()| parts.next().unwrap_or_default());
    let mut header = tar::Header::new_ustar();
    header.set_size(content.len() as u64);
    let fields = header.as_ustar_mut().unwrap();
    let (prefix, name) = name.split_at(name.len().saturating_sub(fields.name.len()));
    fields.typeflag = [kind];
    fill(&mut fields.prefix, prefix);
    fill(&mut fields.name, name);
    fill(&mut fields.size, size);
    fill(&mut fields.linkname, content);
    header.set_cksum();
    tar.extend(header.as_bytes().iter().chain(content));
    tar.resize(tar.len().next_multiple_of(BLOCK_BYTES), 0);
}

/// Checks all that is below `dir`, and lists it with parents last.
fn inspect(dir: &Path, shadow: &Path, found: &mut Vec<PathBuf>) {
    for entry in fs::read_dir(dir).unwrap().map(Result::unwrap) {
        let (path, kind) = (entry.path(), entry.file_type().unwrap());
        assert!(path.starts_with(shadow) || shadow.starts_with(&path), "{path:?} is outside");
        if kind.is_dir() {
            inspect(&path, shadow, found);
        } else {
            let name = path.strip_prefix(shadow).unwrap().to_str().unwrap();
            assert!(kind.is_file() && may_land(name), "{name} has landed");
        }
        found.push(path);
    }
}

fn may_land(path: &str) -> bool {
    let (dir, name) = path.rsplit_once('/').unwrap_or(("", path));
    let number = name.split(['_', '.']).next().unwrap().parse::<u32>();
    match (dir, number) {
        ("pg_xact" | "pg_multixact/members", _) => true,
        (_, Ok(20000)) => dir.starts_with("pg_tblspc/17000/") && dir.ends_with("/5"),
        (_, Ok(number)) => number < 16384 && number != 2613,
        _ => ["PG_VERSION", "backup_label", "pg_control", "pg_filenode.map"].contains(&name),
    }
}

fn run(input: &[u8]) {
    let ((mut first, entries), mut tar) = (split(input), Vec::new());
    entries.into_iter().for_each(|entry| append_entry(&mut tar, entry));
    let archive = match u32::from_le_bytes(take(&mut first)) {
        0 => Archive::DataDirectory,
        oid => Archive::Tablespace(Oid(oid)),
    };
    let (owner, state) = (&*OWNER, scratch("state"));
    let shadow = state.join(SHADOW);
    let skeleton = SKELETON.map(|name| shadow.join(name));
    skeleton.iter().for_each(|dir| fs::create_dir_all(dir).unwrap());
    _ = Landing { dir: &shadow, owner, kept: HashSet::from([KEPT]) }.unpack(archive, &tar[..]);

    let mut found = Vec::new();
    inspect(&state, &shadow, &mut found);
    for path in found.iter().filter(|path| !skeleton.iter().any(|dir| dir.starts_with(path))) {
        fs::remove_file(path).or_else(|_| fs::remove_dir(path)).unwrap();
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let archives = [
        (0, "0backup_label\0\0START 0./PG_VERSION\0\0v18 0global/pg_control 0global/1260_vm"),
        (0, "5base/5/ 0base/5/1259.1\0\0page 0base/5/16384_fsm 0base/5/pg_filenode.map"),
        (0, "0pg_xact/00AF\x0000000000009\0short 0pg_multixact/members/0000"),
        (
            0,
            "2base/6\0\0../../.. 0base/6/1259 1global/1262\0\0../x 0../1259 0base/../../PG_VERSION",
        ),
        (0, "Llong\0\0global/1260 0short xpax\0\0path=abc 5pg_tblspc/9/PG_18_202506291/5"),
        (KEPT.tablespace.0, "5PG_18_202506291/5 0PG_18_202506291/5/20000_init 0PG_18_1/5/2613"),
    ];
    archives.map(|(oid, entries)| join(&oid.to_le_bytes(), entries.split(' '))).into()
}

fuzz_target!(init: start(seeds), |input: &[u8]| run(input));
