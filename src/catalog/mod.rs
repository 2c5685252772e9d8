//! Descriptors, and their history.
//!
//! A table's descriptor is its [`Relation`] and every object that this reaches: types, schemas and
//! parents. Each object is stored once, so a renamed schema is one change.

mod catalogs;
mod charset;
mod database;
mod descriptor;
mod entry;
mod hierarchy;
pub mod history;
mod log;
mod objects;
mod origins;

pub use catalogs::{Catalogs, Followed, Need, Wanted};
pub use charset::Charset;
pub use database::{Catalog, Database, FileRole, MoneyDecimals};
pub use entry::{Blindness, Entry, Event};
pub use hierarchy::Hierarchy;
pub use log::{DescriptorLog, Head, LOG_FILE, LogContents, LogHeader, LogReader};
pub use objects::{
    Change, Column, Missing, Object, ObjectId, OutputFunction, Relation, RelationKind,
    ReplicaIdentity, Storage, Type, TypeForm,
};
pub use origins::{OriginHistory, OriginName, OriginReading, ReplicationOrigin};
