//! Asks ClickHouse whether the user has the grants that a run needs.

use super::client::Client;
use super::release::Release;
use super::sql;
use crate::error::{Error, Result};

/// The error has a statement for each grant that is missing.
pub fn require_grants(client: &Client, release: Release, views: Option<&str>) -> Result<()> {
    if release < Release::WITH_CHECK_GRANT {
        return Ok(());
    }
    let mut statements = String::new();
    for grant in needed(client, views)? {
        if client.run(&format!("CHECK GRANT {grant}"))?.trim_ascii() == b"0" {
            statements += &format!("\n    GRANT {grant} TO {};", sql::name(&client.url.user));
        }
    }
    match statements.is_empty() {
        true => Ok(()),
        false => Err(Error::permanent(format!(
            "a run would stop, as the ClickHouse user lacks grants. Run this in ClickHouse:{statements}"
        ))),
    }
}

fn needed(client: &Client, views: Option<&str>) -> Result<Vec<String>> {
    let on = |privileges, database| format!("{privileges} ON {}.*", sql::name(database));
    let (database, engines) = (client.url.database.as_str(), client.database_engines()?);
    let tables =
        "CREATE TABLE, DROP TABLE, CREATE VIEW, DROP VIEW, ALTER TABLE, TRUNCATE, INSERT, SELECT";
    let mut grants = vec![on(tables, database)];
    grants.extend(views.map(|views| on("CREATE VIEW, DROP VIEW", views)));
    let missing = [database].into_iter().chain(views).filter(|it| !engines.contains_key(*it));
    grants.extend(missing.map(|database| on("CREATE DATABASE", database)));
    if engines.get(database).is_some_and(|engine| engine == "Replicated") {
        grants.push("TABLE ENGINE ON ReplicatedReplacingMergeTree".into());
        grants.push(on("SYSTEM SYNC REPLICA", database));
        grants.push("SELECT ON system.clusters".into());
    } else {
        grants.push("TABLE ENGINE ON ReplacingMergeTree".into());
    }
    Ok(grants)
}
