//! The rules as the operator wrote them.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::selection::Pattern;

/// One name in one list of a `[rules]` section.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    pub pattern: Pattern,
    pub column: String,
    pub treatment: Treatment,
}

/// Where rules meet on a column, the greatest wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Treatment {
    Hash,
    Exclude,
}

impl Treatment {
    /// The list's key in the configuration file.
    pub const fn key(self) -> &'static str {
        match self {
            Self::Hash => "hash_columns",
            Self::Exclude => "exclude_columns",
        }
    }
}

impl Rule {
    /// The name matches as typed, and as SQL would read it: folded, or inside its double quotes.
    pub fn names(&self, column: &str) -> bool {
        let typed = self.column.trim();
        let in_sql = match typed.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
            Some(quoted) => quoted.replace("\"\"", "\""),
            None => typed.to_ascii_lowercase(),
        };
        [self.column.as_str(), typed, &in_sql].contains(&column)
    }

    /// Whether both have the same pattern and name, whatever they do to the column.
    pub(super) fn has_target_of(&self, other: &Self) -> bool {
        self.pattern == other.pattern && self.column == other.column
    }
}

impl Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pattern, column, treatment } = self;
        write!(f, "{column:?} in {} of [rules.{:?}]", treatment.key(), pattern.to_string())
    }
}
