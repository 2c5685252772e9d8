//! The command line: one file per command, and what is printed.

mod drain;
mod reload;
mod report;
mod run;
mod tables;
mod timeline;
mod verify;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Change capture from PostgreSQL's physical WAL.
#[derive(Parser)]
#[command(name = "walpump", version, after_help = EXIT_STATUS)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const EXIT_STATUS: &str =
    "Exit status: 0 done, 1 failed but a retry may help, 2 bad usage, 3 a retry will not help.";

#[derive(Subcommand)]
enum Command {
    Drain(drain::Args),
    Run(run::Args),
    Timeline(timeline::Args),
    Reload(reload::Args),
    Verify(verify::Args),
}

pub fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Drain(args) => args.run(),
        Command::Run(args) => args.run(),
        Command::Timeline(args) => args.run(),
        Command::Reload(args) => args.run(),
        Command::Verify(args) => args.run(),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is_closed_pipe() => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("walpump: error: {error}");
            ExitCode::from(error.class() as u8)
        }
    }
}
