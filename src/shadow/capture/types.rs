//! Reads types from `pg_type`, `pg_enum`, `pg_range` and `pg_proc`.

use super::row::{name, storage};
use crate::catalog::{Charset, OutputFunction, Type, TypeForm};
use crate::pgwire::{PgError, Row};
use crate::wal::Oid;

pub const TYPES: &str = "
SELECT t.oid, typnamespace, (SELECT nspname FROM pg_namespace WHERE oid = typnamespace), typname,
    typlen, typalign, typbyval, typdelim::int4, typtype,
    CASE typtype
        WHEN 'c' THEN typrelid
        WHEN 'd' THEN typbasetype
        WHEN 'r' THEN (SELECT rngsubtype FROM pg_range WHERE rngtypid = t.oid)
        WHEN 'm' THEN (SELECT rngtypid FROM pg_range WHERE rngmultitypid = t.oid)
        ELSE typelem
    END,
    typtypmod, output.probin, output.prosrc
FROM pg_type t LEFT JOIN LATERAL (
    SELECT probin, prosrc FROM pg_proc WHERE oid = t.typoutput::oid OFFSET 0
) output ON true
WHERE t.oid = ANY ($1)";

pub const LABELS: &str = "SELECT enumtypid, oid, enumlabel FROM pg_enum WHERE enumtypid = ANY ($1)";
pub const TYPES_OF_LABELS: &str = "SELECT enumtypid FROM pg_enum WHERE oid = ANY ($1)";

pub fn parse(row: &Row, labels: &[Row], charset: &Charset) -> Result<Type, PgError> {
    // A range is in `pg_type` one command before it is in `pg_range`.
    let inner = row.opt(9)?.unwrap_or(Oid::NONE);
    let library = row.bytes(11).map(|_| name(row, 11, charset));
    let output = OutputFunction { library, symbol: name(row, 12, charset) };
    let form = match row.get(8)? {
        'c' => TypeForm::Composite { relation: inner },
        'd' => TypeForm::Domain { base: inner, modifier: row.get(10)? },
        'r' => TypeForm::Range { subtype: inner },
        'm' => TypeForm::Multirange { range: inner },
        'e' => {
            let label = |row: &Row| Ok((row.get(1)?, name(row, 2, charset)));
            let mut labels = labels.iter().map(label).collect::<Result<Vec<_>, PgError>>()?;
            labels.sort();
            TypeForm::Enum(labels)
        }
        // `point`, `name` and `int2vector` have an element type too, but print in their own way.
        _ if output.library.is_none() && output.symbol == "array_out" => {
            TypeForm::Array { element: inner }
        }
        _ => TypeForm::Base(output),
    };
    Ok(Type {
        schema: row.get(1)?,
        name: name(row, 3, charset),
        storage: storage(row, 4)?,
        delimiter: row.get::<i8>(7)?.cast_unsigned(),
        form,
    })
}
