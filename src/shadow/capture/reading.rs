//! What one read of the catalog has found so far.

use std::collections::BTreeMap;

use crate::catalog::{Database, Object, ObjectId};
use crate::wal::Oid;

pub struct Reading {
    pub database: Database,
    pub writers: String,
    pub found: BTreeMap<ObjectId, Option<Object>>,
    /// Tables and column numbers whose missing value only the module could have given as stored.
    pub unread_missing: Vec<(Oid, i16)>,
}
