//! Asks what kind of databases the server has.

use std::collections::BTreeMap;

use super::client::Client;
use super::sql;
use crate::error::Result;

impl Client {
    /// The engine of each database that the user can see.
    pub fn database_engines(&self) -> Result<BTreeMap<String, String>> {
        #[derive(serde::Deserialize)]
        struct Database {
            name: String,
            engine: String,
        }
        let databases: Vec<Database> = self.rows("SELECT name, engine FROM system.databases")?;
        Ok(databases.into_iter().map(|it| (it.name, it.engine)).collect())
    }

    /// For a `Replicated` database. A lone replica would wait for ever for another to confirm its
    /// insert. Without the grant to ask, it is taken to have others.
    pub fn is_only_replica(&self) -> Result<bool> {
        let query = format!(
            "SELECT max(replica_num) FROM system.clusters WHERE cluster = {} FORMAT TSV",
            sql::text(&self.url.database)
        );
        match self.persist(|_| self.run(&query)) {
            Ok(answer) => Ok(answer == b"1\n"),
            Err(error) => self.confine(error).map(|_| false),
        }
    }
}
