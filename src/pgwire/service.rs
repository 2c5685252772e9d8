//! Reads a named set of options from libpq's connection service files.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use super::keywords::{self, Options};
use crate::error::{Error, Result};

/// The options of the first section called `name` in `files`.
pub fn find(name: &str, files: &[PathBuf]) -> Result<Options> {
    for file in files {
        let unusable = |problem: String| {
            Error::usage(format_args!("service file {}: {problem}", file.display()))
        };
        let text = match fs::read(file) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            other => other.map_err(|error| unusable(error.to_string()))?,
        };
        if let Some(options) = section(&String::from_utf8_lossy(&text), name).map_err(unusable)? {
            return Ok(options);
        }
    }
    Err(Error::usage(format_args!(
        "no service \"{name}\" is defined in any of {files:?}; add it, or set PGSERVICEFILE"
    )))
}

fn section(text: &str, name: &str) -> Result<Option<Options>, String> {
    let heading = format!("[{name}]");
    let mut lines = text.trim_start_matches('\u{feff}').lines().map(str::trim_ascii).zip(1..);
    if !lines.any(|(line, _)| line.starts_with(&heading)) {
        return Ok(None);
    }
    let mut options = Options::new();
    for (line, number) in lines.take_while(|(line, _)| !line.starts_with('[')) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let (keyword, value) = line
            .split_once('=')
            .and_then(|(name, value)| Some((keywords::lookup(name)?, value)))
            .filter(|&(keyword, _)| keyword != "service")
            .ok_or_else(|| format!("line {number} must be option=value, with a known option and no space before \"=\""))?;
        // Elsewhere these could be meant, and libpq takes them as they are.
        if ["host", "hostaddr", "port", "sslmode"].contains(&keyword)
            && (value.starts_with(['"', '\'']) || value.contains(" #"))
        {
            return Err(format!(
                "line {number} must have no quotes, and no comment after its value"
            ));
        }
        options.entry(keyword).or_insert_with(|| value.into());
    }
    Ok(Some(options))
}
