//! Builds the C module that the shadow loads, against the headers of the shadow's own server.

mod printer;

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

pub use printer::Printer;
use ring::digest::{SHA256, digest};

use super::{Binaries, Owner, STATE_DIR_IN_SHADOW};
use crate::error::{Context, Error, Result};
use crate::pgwire::{Connection, PgError, quote_literal};

const SOURCE: &str = include_str!("walpump.c");
const XLOCALE_HEADER: &str = include_str!("xlocale.h");
/// Within the state directory.
pub(super) const DIR: &str = "module";

#[derive(Clone, Debug)]
pub struct Module {
    file_name: String,
}

impl Module {
    /// Compiles the module, unless the state directory has it for this source and this server.
    pub fn build(state_dir: &Path, binaries: &Binaries, owner: &Owner) -> Result<Self> {
        let postgres = binaries.postgres();
        let server =
            postgres.metadata().context(|| format!("cannot read {}", postgres.display()))?;
        let inputs = format!("{SOURCE}{} {}", server.len(), server.mtime());
        let fingerprint = hex::encode(&digest(&SHA256, inputs.as_bytes()).as_ref()[..8]);
        let module = Self { file_name: format!("walpump-{fingerprint}.so") };
        let path = state_dir.join(DIR).join(&module.file_name);
        if !path.exists() {
            let library = compile(binaries).context(|| "cannot build the shadow's module")?;
            install(&library, &path, owner)
                .context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(module)
    }

    /// Compiles the module, and keeps nothing.
    pub fn try_build(binaries: &Binaries) -> Result<()> {
        compile(binaries).map(drop).context(|| "cannot build the shadow's module")
    }

    pub(super) fn load(&self, connection: &mut Connection) -> Result<(), PgError> {
        let path = format!("{STATE_DIR_IN_SHADOW}/{DIR}/{}", self.file_name);
        connection.simple(&format!("LOAD {}", quote_literal(&path))).map(drop)
    }
}

fn compile(binaries: &Binaries) -> Result<Vec<u8>> {
    let no_headers = |problem: String| {
        Error::permanent(format!(
            "{problem}. Install the server's headers: postgresql-server-dev-NN (Debian, Ubuntu) \
             or postgresqlNN-devel (RPM), where NN is the source's major version"
        ))
    };
    let mut pg_config = Command::new(binaries.dir().join("pg_config"));
    let headers = run(pg_config.arg("--includedir-server")).map_err(no_headers)?;
    if !Path::new(&headers).join("postgres.h").exists() {
        return Err(no_headers(format!("{headers} has no postgres.h")));
    }
    let dir = tempfile::tempdir()?;
    let [source, library] = ["walpump.c", "walpump.so"].map(|name| dir.path().join(name));
    fs::write(&source, SOURCE)?;
    fs::write(dir.path().join("xlocale.h"), XLOCALE_HEADER)?;

    let compiler = env::var("CC").unwrap_or_default();
    let mut words = compiler.split_whitespace();
    let mut cc = Command::new(words.next().unwrap_or("cc"));
    // PostgreSQL's headers assume the last three.
    cc.args(words).args(["-O2", "-fPIC", "-shared"]);
    cc.args(["-fwrapv", "-fno-strict-aliasing", "-D_GNU_SOURCE"]);
    cc.args(["-isystem", &headers, "-idirafter"]).arg(dir.path());
    run(cc.arg(source).arg("-o").arg(&library)).map_err(|problem| {
        Error::permanent(format!(
            "{problem}. Install a C compiler (gcc, with libc6-dev or glibc-devel), or name one in CC"
        ))
    })?;
    Ok(fs::read(library)?)
}

/// Replaces the directory of `path` with one that holds only this library.
fn install(library: &[u8], path: &Path, owner: &Owner) -> Result<()> {
    let (dir, partial) = (path.parent().unwrap_or(path), path.with_extension("partial"));
    if dir.exists() {
        fs::remove_dir_all(dir)?;
    }
    owner.create_dir(dir)?;
    let mut file = owner.append_to(&partial)?;
    file.write_all(library)?;
    file.sync_all()?;
    Ok(fs::rename(partial, path)?)
}

/// What a program prints, or why it failed.
fn run(command: &mut Command) -> Result<String, String> {
    let program = command.get_program().display().to_string();
    let output = command.output().map_err(|error| format!("cannot run {program}: {error}"))?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        let cause = stderr.lines().find(|line| line.contains("error")).unwrap_or(stderr.trim());
        return Err(format!("{program} failed ({}): {cause}", output.status));
    }
    Ok(String::from_utf8_lossy(&output.stdout).trim_end().to_owned())
}
