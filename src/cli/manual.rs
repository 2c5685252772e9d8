//! `walpump completions` and `walpump man`: the flags, for a shell and for `man`.

use std::fs;
use std::path::PathBuf;

use clap::Command;
use clap_complete::Shell;

use super::stdout::print;
use crate::error::{Context, Result};

/// Print a shell's completion script
#[derive(clap::Args)]
#[command(after_help = "Example:
  walpump completions bash > /etc/bash_completion.d/walpump")]
pub struct Completions {
    #[arg(ignore_case = true)]
    shell: Shell,
}

impl Completions {
    pub fn run(self, mut walpump: Command) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut walpump, "walpump", &mut script);
        print(&String::from_utf8_lossy(&script))
    }
}

/// Write the manual pages, one for each command
#[derive(clap::Args)]
#[command(after_help = "Example:
  walpump man /usr/local/share/man/man1")]
pub struct Pages {
    /// Where the pages go. Made if missing
    dir: PathBuf,
}

impl Pages {
    pub fn run(self, walpump: Command) -> Result<()> {
        fs::create_dir_all(&self.dir)
            .and_then(|()| clap_mangen::generate_to(walpump, &self.dir))
            .context(|| format!("cannot write to {}", self.dir.display()))
    }
}
