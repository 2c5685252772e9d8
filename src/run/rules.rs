//! Gives a delivery's rules all that is known of them, before any subscription takes them up.

use std::collections::BTreeSet;

use super::options::{Delivery, Run};
use crate::error::Result;
use crate::rules::{SourceScope, review_source};
use crate::state::Checkpoint;
use crate::wal::Oid;

/// Refuses rules that match nothing. `databases` are the followed ones that exist. What any sink has
/// matched counts for all, so that a new sink does not get a column that was renamed before its time.
pub fn bind_rules(
    run: &Run<'_>,
    delivery: &mut Delivery,
    databases: &[(Oid, String)],
    saved: Option<&Checkpoint>,
) -> Result<()> {
    let options = &mut delivery.options;
    for position in saved.iter().flat_map(|it| it.subscriptions.values()) {
        options.rules.adopt(&position.resume.roster.rules);
    }
    let scope = SourceScope {
        source: run.source,
        databases: &Vec::from_iter(databases.iter().map(|(_, name)| name.clone())),
        has_pending: databases.len() < BTreeSet::from_iter(run.databases).len(),
        selection: &options.selection,
    };
    review_source(&mut options.rules, &scope)
}
