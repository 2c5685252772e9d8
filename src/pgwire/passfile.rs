//! Looks a password up in libpq's password file, `~/.pgpass`.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

pub struct Login<'a> {
    pub host: &'a str,
    pub port: u16,
    /// A line may name any of these.
    pub databases: &'a [&'a str],
    pub user: &'a str,
}

/// The password on the first line that matches, or why there is none.
pub fn lookup(file: &Path, login: &Login) -> Result<Vec<u8>, String> {
    let name = file.display();
    let unreadable = |error| format!("{name} cannot be read: {error}");
    let metadata = fs::metadata(file).map_err(|error| match error.kind() {
        ErrorKind::NotFound => format!("there is no {name}"),
        _ => unreadable(error),
    })?;
    if !metadata.is_file() {
        return Err(format!("{name} is not a plain file"));
    }
    if metadata.permissions().mode() & 0o077 != 0 {
        return Err(format!("{name} is ignored, as others have access to it (chmod 600 it)"));
    }
    search(&fs::read(file).map_err(unreadable)?, login).ok_or_else(|| {
        let Login { host, port, databases, user } = login;
        format!("{name} has no password for {host}:{port}:{}:{user}", databases.join(" or "))
    })
}

fn search(text: &[u8], login: &Login) -> Option<Vec<u8>> {
    let port = login.port.to_string();
    let wanted = [&[login.host][..], &[&port], login.databases, &[login.user]];
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    let lines = text.split(|byte| b"\r\n".contains(byte)).filter(|line| !line.starts_with(b"#"));
    let mut passwords = lines.filter_map(|line| {
        let rest = wanted.iter().try_fold(line, |line, values| skip_matching(line, values))?;
        Some(take_field(rest).0)
    });
    passwords.next().filter(|password| !password.is_empty())
}

/// What follows the first field, if that is `*` or one of `values`.
fn skip_matching<'a>(line: &'a [u8], values: &[&str]) -> Option<&'a [u8]> {
    let (field, rest) = take_field(line);
    rest.filter(|_| line.starts_with(b"*:") || values.iter().any(|value| value.as_bytes() == field))
}

/// The first field without its escapes, and what follows its colon if it has one.
fn take_field(line: &[u8]) -> (Vec<u8>, Option<&[u8]>) {
    let mut field = Vec::new();
    let mut bytes = line.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b':' => return (field, Some(bytes.as_slice())),
            b'\\' => field.push(*bytes.next().unwrap_or(byte)),
            _ => field.push(*byte),
        }
    }
    (field, None)
}
