//! Which tables the operator asked for.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::working_tables::{self, Tool};
use crate::catalog::Hierarchy;
use crate::wal::Oid;

/// `schema.table`, where `*` stands for any text. A part in double quotes is taken as it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pattern {
    text: String,
    parts: [Part; 2],
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Part {
    Quoted(String),
    Wild(String),
}

impl Part {
    /// Splits a part off the front of `text`.
    fn take(text: &str) -> Option<(Self, &str)> {
        let Some(mut rest) = text.strip_prefix('"') else {
            let (part, rest) = text.split_at(text.find('.').unwrap_or(text.len()));
            let is_plain = !part.is_empty() && !part.contains('"');
            return is_plain.then(|| (Self::Wild(part.into()), rest));
        };
        let mut name = String::new();
        loop {
            let (piece, after) = rest.split_once('"')?;
            name.push_str(piece);
            match after.strip_prefix('"') {
                Some(more) => rest = more,
                None => return Some((Self::Quoted(name), after)),
            }
            name.push('"');
        }
    }

    fn is_exact(&self) -> bool {
        !matches!(self, Self::Wild(wild) if wild.contains('*'))
    }

    /// Unquoted text matches as typed, and as SQL would fold it.
    fn matches(&self, name: &str) -> bool {
        match self {
            Self::Quoted(quoted) => quoted == name,
            Self::Wild(wild) => glob(wild, name) || glob(&wild.to_ascii_lowercase(), name),
        }
    }
}

fn glob(pattern: &str, name: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = name.strip_prefix(first).and_then(|name| name.strip_suffix(last));
    let mut pieces = middle.split('*');
    between
        .and_then(|text| pieces.try_fold(text, |text, piece| Some(text.split_once(piece)?.1)))
        .is_some()
}

impl Pattern {
    pub fn matches(&self, schema: &str, table: &str) -> bool {
        self.parts[0].matches(schema) && self.parts[1].matches(table)
    }

    pub fn matches_any(&self, names: &Names<'_>) -> bool {
        names.iter().any(|(schema, table)| self.matches(schema, table))
    }

    /// Whether it has no wildcard.
    pub fn is_exact(&self) -> bool {
        self.parts.iter().all(Part::is_exact)
    }

    /// Whether a match with the tool's working table is meant. pg_repack has a schema to itself.
    fn is_meant_for(&self, tool: Tool) -> bool {
        match tool {
            Tool::Repack => self.parts[0].is_exact(),
            Tool::Squeeze => self.is_exact(),
        }
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        let text = if typed.trim() == "*" { "*.*" } else { typed.trim() };
        let expected = || format!("{typed:?} is not a pattern such as public.orders or sales.*");
        let (schema, rest) = Part::take(text).ok_or_else(expected)?;
        if rest.is_empty() {
            return Err(format!(
                "{typed:?} names no schema. Write public.{text}, or *.{text} for any"
            ));
        }
        match rest.strip_prefix('.').and_then(Part::take) {
            Some((table, "")) => Ok(Self { text: text.into(), parts: [schema, table] }),
            _ if text.contains(',') => Err(format!("{}. Give each pattern by itself", expected())),
            _ => Err(expected()),
        }
    }
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.text
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selection {
    /// Empty: every table.
    pub include: Vec<Pattern>,
    pub exclude: Vec<Pattern>,
}

/// A table's schema and name, then those of its ancestors.
pub type Names<'a> = [(&'a str, &'a str)];

impl Selection {
    pub fn excludes(&self, names: &Names<'_>) -> bool {
        self.exclude.iter().any(|pattern| pattern.matches_any(names))
    }

    /// Goes by the patterns alone.
    pub fn matches(&self, names: &Names<'_>) -> bool {
        (self.include.is_empty() || self.include.iter().any(|it| it.matches_any(names)))
            && !self.excludes(names)
    }

    /// Whether the table is chosen under its present name.
    pub fn selects(&self, tables: &impl Hierarchy, oid: Oid) -> bool {
        let names = tables.names(oid);
        let is_named =
            |tool| self.include.iter().any(|it| it.is_meant_for(tool) && it.matches_any(&names));
        self.matches(&names) && working_tables::made_by(tables, oid).is_none_or(is_named)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_names_as_people_type_them() {
        for (pattern, schema, table, expected) in [
            ("public.t", "public", "t", true),
            ("public.t", "public", "tt", false),
            (" Public.Orders ", "public", "orders", true),
            ("public.Orders", "public", "Orders", true),
            ("public.orders", "public", "Orders", false),
            ("*", "any", "thing", true),
            ("s*.a*b*b", "sales", "a_b_b", true),
            ("s*.a*b*b", "sales", "a_b", false),
            ("*.a*a", "s", "a", false),
            (r#""a.b"."c""*""#, "a.b", "c\"*", true),
            (r#"public."c*""#, "public", "cat", false),
        ] {
            let parsed: Pattern = pattern.parse().unwrap();
            assert_eq!(parsed.matches(schema, table), expected, "{pattern} on {schema}.{table}");
        }
    }

    #[test]
    fn an_ambiguous_pattern_names_its_fault() {
        let error = |text: &str| text.parse::<Pattern>().unwrap_err();
        assert!(error("orders").contains("public.orders"));
        assert!(error("public.a,public.b").contains("by itself"));
        for text in ["", "a.", ".b", "db.a.b", "\"a.b", "a.\"b\"c"] {
            assert!(error(text).contains("is not a pattern"), "{text}");
        }
    }
}
