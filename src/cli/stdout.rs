//! Prints the result of a command.

use std::io::{self, ErrorKind, Write};

use crate::error::{Context, Error, Result};

pub fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(Error::closed_pipe("stdout")),
        written => written.context(|| "cannot write to stdout"),
    }
}
