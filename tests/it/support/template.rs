//! Makes data directories. A copy of a cached one is much quicker than `initdb`.

use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;
use std::process::Command;

use nix::unistd::Uid;
use walpump::wal::Major;

use super::pg_bin;
use super::system::{Scratch, as_owner, stdout_of};

const DEFAULT_ARGUMENTS: [&str; 5] =
    ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"];

/// Makes a new cluster with a database `app`. Later arguments override the defaults.
pub(super) fn initdb(major: Major, arguments: &[String], data: &Path) {
    let scratch = Scratch::new();
    let tool = |name| as_owner(pg_bin(major).join(name), &scratch);
    stdout_of(tool("initdb").args(DEFAULT_ARGUMENTS).args(arguments).arg(data));

    let script = scratch.join("setup.sql");
    fs::write(&script, "CREATE DATABASE app STRATEGY FILE_COPY\n").unwrap();
    let mut postgres = tool("postgres");
    postgres.args(["--single", "-F", "-c", "exit_on_error=on", "-D"]).arg(data).arg("postgres");
    stdout_of(postgres.stdin(File::open(script).unwrap()));
}

/// Like [`initdb`], but all clusters made with equal arguments share a system identifier.
pub(super) fn copy_cached(major: Major, arguments: &[String], data: &Path) {
    let installed = fs::metadata(pg_bin(major).join("postgres")).unwrap().modified().unwrap();
    let inputs = (pg_bin(major), installed, Uid::effective(), DEFAULT_ARGUMENTS, arguments);
    let key = BuildHasherDefault::<DefaultHasher>::default().hash_one(inputs);
    let cache = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let template = cache.join(format!("initdb-{major}-{key:016x}"));

    fs::create_dir_all(cache).unwrap();
    let lock = File::create(template.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    if template.exists() {
        drop(lock);
        copy(&template, data);
    } else {
        initdb(major, arguments, data);
        let staging = tempfile::tempdir_in(cache).unwrap();
        copy(data, &staging.path().join("data"));
        fs::rename(staging.path().join("data"), template).unwrap();
    }
}

fn copy(from: &Path, to: &Path) {
    stdout_of(Command::new("cp").arg("-a").args([from, to]));
}
