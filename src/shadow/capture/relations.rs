//! Reads relations from `pg_class`, `pg_index` and `pg_attribute`.

use std::fmt::Display;
use std::str::FromStr;

use super::missing;
use super::row::{bytea, damaged, name, storage};
use crate::catalog::{Charset, Column, Database, Relation, RelationKind, ReplicaIdentity};
use crate::pgwire::{PgError, Row};
use crate::wal::{Locator, Oid};

pub const CANDIDATES: &str =
    "SELECT oid FROM pg_class WHERE oid >= 16384 AND relkind IN ('r', 'm', 'p')";

/// `OFFSET 0` keeps a subquery from being flattened into a join that the planner may reorder.
/// Since PostgreSQL 18, a column can have nulls under a NOT NULL constraint that is not validated.
pub const CLASSES: &str = "
SELECT c.oid, c.relnamespace, (SELECT nspname FROM pg_namespace WHERE oid = c.relnamespace),
    c.relname, c.relkind, c.relpersistence, c.reltablespace, c.relfilenode,
    toast.reltablespace, toast.relfilenode, c.relreplident,
    array_to_string(ARRAY(SELECT inhparent FROM pg_inherits
        WHERE inhrelid = c.oid ORDER BY inhseqno), ' '),
    c.relrewrite, c.reltype,
    array_to_string(ARRAY(SELECT conkey[1] FROM pg_constraint
        WHERE conrelid = c.oid AND contype = 'n' AND NOT convalidated), ' '),
    c.relispartition,
    (SELECT amhandler <> 'pg_catalog.heap_tableam_handler'::regproc FROM pg_am WHERE oid = c.relam)
FROM pg_class c LEFT JOIN LATERAL (
    SELECT reltablespace, relfilenode FROM pg_class WHERE oid = c.reltoastrelid OFFSET 0
) toast ON true
WHERE c.oid = ANY ($1)";

/// `ALTER TABLE ... INHERIT` invalidates the child through the columns that it inherits. If there
/// are none it invalidates only the parent, so the children of such a parent are read with it.
pub const CHILDREN_OF_COLUMNLESS: &str = "
SELECT inhrelid FROM unnest($1::oid[]) parent (oid), LATERAL (
    SELECT inhrelid FROM pg_inherits WHERE inhparent = parent.oid AND NOT EXISTS (
        SELECT FROM pg_attribute WHERE attrelid = parent.oid AND attnum > 0 AND NOT attisdropped)
    OFFSET 0
) children
WHERE (SELECT relpersistence <> 't' FROM pg_class WHERE oid = inhrelid)";

pub const KEYS: &str = "
SELECT indrelid, indexrelid, indisprimary, indisreplident,
    indislive AND indisvalid AND indisunique AND indimmediate, indnkeyatts, indkey, NOT indimmediate
FROM pg_index WHERE indrelid = ANY ($1) AND (indisprimary OR indisreplident)";

/// `format_type` sees no uncommitted type, and would load an extension's library.
macro_rules! columns {
    ($missing_value:literal) => {
        concat!(
            "SELECT attrelid, attnum, attname, atttypid, atttypmod,
                CASE WHEN atttypid < 16384
                    AND (SELECT typnamespace FROM pg_type WHERE oid = atttypid) = 11
                THEN format_type(atttypid, atttypmod) END,
                attlen, attalign, attbyval, attnotnull, attgenerated = 'v',
                atthasmissing AND NOT attisdropped, ",
            $missing_value,
            " FROM pg_attribute WHERE attrelid = ANY ($1) AND attnum > 0"
        )
    };
}
/// The module turns `attmissingval` into its stored bytes.
pub const COLUMNS: &str = columns!("attmissingval");
pub const PLAIN_COLUMNS: &str = columns!("NULL");
const HAS_MISSING: usize = 11;
const MISSING_VALUE: usize = 12;

/// Whatever is not a user's lasting table is a [`RelationKind::RowType`].
pub fn parse(
    class: &Row,
    indexes: &[Row],
    columns: &[Row],
    database: &Database,
) -> Result<Relation, PgError> {
    let (oid, persistence): (Oid, char) = (class.get(0)?, class.get(5)?);
    let kind = match class.get(4)? {
        _ if oid < Oid::FIRST_USER || persistence == 't' => RelationKind::RowType,
        'r' => RelationKind::Table,
        'm' => RelationKind::MaterializedView,
        'p' => RelationKind::Partitioned,
        _ => RelationKind::RowType,
    };
    let logged = persistence == 'p' && kind != RelationKind::RowType;
    let locator = |column| -> Result<_, PgError> {
        let present = |column| class.opt(column).map(|oid| oid.filter(|oid: &Oid| oid.is_some()));
        let tablespace = present(column)?.unwrap_or(database.tablespace);
        let file = present(column + 1)?.filter(|_| logged);
        Ok(file.map(|file| Locator { tablespace, database: database.oid, file }))
    };
    let (identity, key_index, key) = identity(class.get(10)?, indexes)?;
    let (mut files, mut non_heap_files) = ([locator(6)?, locator(8)?], Vec::new());
    if is_set(class, 16) {
        non_heap_files.extend(files.iter_mut().filter_map(Option::take));
    }
    let mut inherits = numbers(class, 11)?;
    let parent = if class.flag(15)? { inherits.pop() } else { None };
    Ok(Relation {
        schema: class.get(1)?,
        name: name(class, 3, &database.charset),
        kind,
        file: files[0],
        toast_file: files[1],
        identity,
        key,
        key_index,
        parent: parent.unwrap_or(Oid::NONE),
        rewrite_of: class.get(12)?,
        row_type: class.get(13)?,
        columns: parse_columns(columns, &numbers(class, 14)?, &database.charset)?,
        inherits,
        non_heap_files,
    })
}

/// The numbers of the columns that have a missing value, which did not come with them.
pub fn unread_missing(columns: &[Row]) -> Result<Vec<i16>, PgError> {
    let unread = |row: &&Row| is_set(row, HAS_MISSING) && row.bytes(MISSING_VALUE).is_none();
    columns.iter().filter(unread).map(|row| row.get(1)).collect()
}

/// Follows `RelationGetIndexList`. Returns the key's index and columns too.
fn identity(setting: char, indexes: &[Row]) -> Result<(ReplicaIdentity, Oid, Vec<i16>), PgError> {
    let [is_primary, is_chosen, is_usable, is_deferrable] =
        [2, 3, 4, 7].map(|at| move |row: &&Row| is_set(row, at));
    // A deferrable key can be doubled inside a transaction, so it does not tell rows apart.
    let primary = indexes.iter().find(is_primary).filter(is_usable);
    let logged = match setting {
        'd' => primary,
        'i' => indexes.iter().find(is_chosen).filter(is_usable),
        _ => None,
    };
    let identity = match logged {
        Some(_) => ReplicaIdentity::Key,
        None if setting == 'f' => ReplicaIdentity::Full,
        None => ReplicaIdentity::Nothing,
    };
    let Some(index) = logged.or(primary) else {
        let deferrable = indexes.iter().find(is_primary).filter(is_deferrable);
        return Ok((identity, deferrable.map_or(Ok(Oid::NONE), |index| index.get(1))?, Vec::new()));
    };
    let mut key = numbers(index, 6)?;
    key.truncate(index.get(5)?);
    Ok((identity, index.get(1)?, key))
}

fn parse_columns(
    rows: &[Row],
    unvalidated: &[i16],
    charset: &Charset,
) -> Result<Vec<Column>, PgError> {
    let mut columns = vec![None; rows.len()];
    for row in rows {
        let (number, storage): (i16, _) = (row.get(1)?, storage(row, 6)?);
        let missing = (is_set(row, HAS_MISSING) && row.bytes(MISSING_VALUE).is_some())
            .then(|| missing::stored(&bytea(row, MISSING_VALUE)?, storage));
        let column = Column {
            name: name(row, 2, charset),
            type_oid: row.get(3)?,
            type_modifier: row.get(4)?,
            builtin_type_name: row.opt(5)?,
            storage,
            nullable: !row.flag(9)? || unvalidated.contains(&number),
            is_virtual: row.flag(10)?,
            missing: missing.transpose()?,
        };
        if let Some(place) = columns.get_mut((number as usize).wrapping_sub(1)) {
            *place = Some(column);
        }
    }
    let columns: Option<_> = columns.into_iter().collect();
    columns.ok_or_else(|| damaged("a table's columns are not numbered from 1 up"))
}

fn is_set(row: &Row, column: usize) -> bool {
    matches!(row.flag(column), Ok(true))
}

/// Numbers with spaces between them.
fn numbers<T: FromStr<Err: Display>>(row: &Row, column: usize) -> Result<Vec<T>, PgError> {
    let text: String = row.get(column)?;
    text.split_whitespace().map(|number| number.parse().map_err(damaged)).collect()
}
