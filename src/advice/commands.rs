//! Writes a table's name into SQL and into walpump's command lines, so that it stays a name.

use std::fmt::{self, Display};
use std::path::Path;

use crate::error::Error;
use crate::pgwire::quote_ident;

#[derive(Clone, Copy)]
pub struct TableName<'a> {
    pub database: &'a str,
    pub schema: &'a str,
    pub name: &'a str,
}

impl TableName<'_> {
    /// `clause` is what follows the name.
    pub fn alter_table(self, clause: impl Display) -> String {
        format!("ALTER TABLE {}.{} {clause};", quote_ident(self.schema), quote_ident(self.name))
    }

    /// In backquotes. [`with_state_dir`] completes it.
    pub fn reload_command(self) -> String {
        format!("`walpump reload {} --database={}`", self.pattern(), shell_word(self.database))
    }

    /// In backquotes.
    pub fn exclude_option(self) -> String {
        format!("`--exclude-table {}`", self.pattern())
    }

    /// A shell word for a pattern that matches this name and no other.
    fn pattern(self) -> String {
        let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
        let part = |name: &str| match name.chars().all(is_plain) {
            true => name.to_owned(),
            false => quote_ident(name),
        };
        shell_word(&format!("{}.{}", part(self.schema), part(self.name)))
    }
}

impl Display for TableName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.schema, self.name)
    }
}

fn shell_word(text: &str) -> String {
    match text.chars().all(|c| c.is_ascii_alphanumeric() || "_-./".contains(c)) {
        true => text.to_owned(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

/// Adds `--state` to each `walpump reload`, `resync` and `remove` that the error suggests. They
/// require it, and most code that finds a fault does not know the directory.
pub fn with_state_dir(error: Error, dir: &Path) -> Error {
    let dir = std::path::absolute(dir).unwrap_or_else(|_| dir.to_owned());
    let option = format!(" --state {}", shell_word(&dir.to_string_lossy()));
    let message = error.to_string();
    let (mut completed, mut rest) = (String::new(), message.as_str());
    while let Some(end) = end_of_next_command(rest) {
        completed.extend([&rest[..end], &option]);
        rest = &rest[end..];
    }
    if completed.is_empty() { error } else { Error::new(error.class(), completed + rest) }
}

/// Where its closing backquote is. A quoted name may hold backquotes too.
fn end_of_next_command(text: &str) -> Option<usize> {
    let starts =
        ["`walpump reload", "`walpump resync", "`walpump remove"].map(|command| text.find(command));
    let start = starts.into_iter().flatten().min()? + 1;
    let (mut bytes, mut is_quoted) = (text.bytes().enumerate().skip(start), false);
    loop {
        match bytes.next()? {
            (_, b'\'') => is_quoted = !is_quoted,
            (_, b'\\') if !is_quoted => _ = bytes.next(),
            (end, b'`') if !is_quoted => return Some(end),
            _ => {}
        }
    }
}
