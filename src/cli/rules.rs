//! Reads the `[rules]` sections of the configuration file.

use toml::{Table, Value};

use super::values::may_hold_password;
use crate::error::{Context, Error, Result};
use crate::rules::{Bindings, KEY_VARIABLE, Rule, Treatment};
use crate::selection::Pattern;

pub const SECTION: &str = "rules";
const EXAMPLE: &str = r#"[rules."public.users"]"#;
const TREATMENTS: [Treatment; 2] = [Treatment::Exclude, Treatment::Hash];

#[derive(clap::Args)]
pub struct RuleArgs {
    /// The configuration file's `[rules]` sections, as JSON
    #[arg(long, hide = true, value_parser = |text: &str| serde_json::from_str::<Rules>(text))]
    rules: Option<Rules>,
}

/// Under this name clap takes the list for one value.
type Rules = Vec<Rule>;

impl RuleArgs {
    pub fn bindings(&self) -> Result<Bindings> {
        Bindings::new(self.rules.clone().unwrap_or_default())
    }
}

/// Says where a key goes, if it has to do with rules.
pub fn place_of(key: &str) -> Option<String> {
    if key.to_ascii_lowercase().ends_with("hash_key") {
        return Some(format!("the hash key is not read from a file. Set {KEY_VARIABLE} to it"));
    }
    let is_list = TREATMENTS.iter().any(|it| it.key() == key);
    is_list.then(|| format!("`{key}` belongs under a table's pattern, such as {EXAMPLE}"))
}

pub fn parse(section: &Value) -> Result<Rules> {
    let sections = section.as_table().ok_or_else(|| {
        Error::usage(format!("`{SECTION}` has a section for each pattern. Write {EXAMPLE}"))
    })?;
    let mut rules = Vec::new();
    for (pattern, lists) in sections {
        if let Some(place) = place_of(pattern).filter(|_| !lists.is_table()) {
            return Err(Error::usage(place));
        }
        let lists = lists.as_table().ok_or_else(|| {
            Error::usage(format!(
                "`{pattern}` under [{SECTION}] is not a section. Write one such as {EXAMPLE}, in \
                 single brackets, and put other keys above all sections"
            ))
        })?;
        // Without quotes, TOML splits `schema.table` at its dot.
        if let Some((table, _)) = lists.iter().find(|(_, it)| it.is_table())
            && place_of(table).is_none()
        {
            return Err(Error::usage(format!(
                "a pattern is one key, in quotes. Write [{SECTION}.{:?}]",
                format!("{pattern}.{table}")
            )));
        }
        rules.extend(parse_lists(pattern, lists).context(|| format!("[{SECTION}.{pattern:?}]"))?);
    }
    Ok(rules)
}

fn parse_lists(pattern: &str, lists: &Table) -> Result<Rules> {
    let pattern: Pattern = pattern.parse().map_err(Error::usage)?;
    let mut rules: Rules = Vec::new();
    for (key, list) in lists {
        let treatment = TREATMENTS.into_iter().find(|it| it.key() == key).ok_or_else(|| {
            let key = if may_hold_password(key) { "..." } else { key };
            Error::usage(place_of(key).unwrap_or(format!(
                "unknown key `{key}`. A rule has `exclude_columns` and `hash_columns`. Other keys \
                 go at the top, above any [section]"
            )))
        })?;
        for name in list.as_array().map_or(std::slice::from_ref(list), Vec::as_slice) {
            let column = name.as_str().filter(|it| !it.is_empty()).ok_or_else(|| {
                Error::usage(format!(r#"`{key}` takes names in quotes, as in ["ssn", "email"]"#))
            })?;
            if rules.iter().any(|it| it.column == column && it.treatment != treatment) {
                return Err(Error::usage(format!(
                    "{column:?} is both excluded and hashed. Keep it in one of the lists"
                )));
            }
            rules.push(Rule { pattern: pattern.clone(), column: column.into(), treatment });
        }
    }
    Ok(rules)
}
