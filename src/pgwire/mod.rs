//! A blocking PostgreSQL client, for SQL and physical replication, that connects as libpq does.

mod auth;
pub mod backend;
mod certificate;
mod connection;
mod conninfo;
mod error;
pub mod frame;
mod keywords;
mod passfile;
mod quote;
pub mod replication;
mod row;
mod service;
mod startup;
mod syntax;
#[cfg(test)]
mod tests;
mod tls;
mod verifier;
mod wire;

pub use connection::{Connection, Reply};
pub use conninfo::ConnInfo;
pub use error::PgError;
pub use quote::{quote_ident, quote_literal};
pub use row::Row;
pub use tls::crypto_provider;
