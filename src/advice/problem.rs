//! One kind of problem, with the objects that have it and its remedy.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};

use crate::error::Error;
use crate::pgwire::quote_ident;

const MOST_NAMED: usize = 10;

#[derive(Clone, Debug)]
pub struct Problem {
    /// Names no object, so that problems of one kind can be merged.
    pub fault: &'static str,
    remedy: String,
    by_database: BTreeMap<String, Affected>,
}

#[derive(Clone, Debug, Default)]
struct Affected {
    objects: BTreeSet<String>,
    statements: BTreeSet<String>,
}

impl Problem {
    pub fn new(fault: &'static str, remedy: impl Into<String>) -> Self {
        Self { fault, remedy: remedy.into(), by_database: BTreeMap::new() }
    }

    /// Adds an object that has the problem, and the SQL that mends it, if SQL can.
    pub fn of(mut self, database: &str, object: impl Display, sql: Option<String>) -> Self {
        let affected = self.by_database.entry(database.into()).or_default();
        affected.objects.insert(object.to_string());
        affected.statements.extend(sql);
        self
    }

    /// One problem for each kind, in the order in which the kinds first appear.
    pub fn merge(problems: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut kinds: Vec<Self> = Vec::new();
        for problem in problems {
            let is_same = |it: &&mut Self| it.fault == problem.fault && it.remedy == problem.remedy;
            let Some(kind) = kinds.iter_mut().find(is_same) else {
                kinds.push(problem);
                continue;
            };
            for (database, Affected { objects, statements }) in problem.by_database {
                let affected = kind.by_database.entry(database).or_default();
                affected.objects.extend(objects);
                affected.statements.extend(statements);
            }
        }
        kinds
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self::permanent(problem)
    }
}

/// A long list of objects is cut short, but never the SQL, which has to mend them all.
impl Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |(database, Affected { objects, .. }): (&String, &Affected)| {
            let mut named = Vec::from_iter(objects.iter().take(MOST_NAMED).cloned());
            if objects.len() > MOST_NAMED {
                named.push(format!("and {} more", objects.len() - MOST_NAMED));
            }
            format!("{} in database {database}", named.join(", "))
        };
        let lists = Vec::from_iter(self.by_database.iter().map(list)).join("; ");
        let colon = if lists.is_empty() { "" } else { ": " };
        write!(f, "{}{colon}{lists}. {}", self.fault, self.remedy)?;
        for (database, Affected { statements, .. }) in &self.by_database {
            if self.by_database.len() > 1 && !statements.is_empty() {
                write!(f, "\n    \\connect {}", quote_ident(database))?;
            }
            statements.iter().try_for_each(|statement| write!(f, "\n    {statement}"))?;
        }
        Ok(())
    }
}
