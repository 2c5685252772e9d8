//! Questions about the text of an argument, a variable or a configuration key.

pub fn may_hold_password(text: &str) -> bool {
    text.contains("://") || text.contains('@') || text.to_ascii_lowercase().contains("password=")
}

/// An empty variable, as a template leaves it, does not replace what the state directory has.
pub fn unless_empty(given: &Option<String>) -> Option<&str> {
    given.as_deref().filter(|text| !text.is_empty())
}
