//! Keeps names and values text in SQL that cannot take parameters.

pub fn quote_ident(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Right under either value of `standard_conforming_strings`. Replication commands do not know the
/// `E'...'` form, which is used only for text with a backslash.
pub fn quote_literal(text: &str) -> String {
    let prefix = if text.contains('\\') { "E" } else { "" };
    format!("{prefix}'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}
