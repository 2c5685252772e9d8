//! The value of a column in rows that are older than it, which the catalog has as an array of one.

use std::sync::Arc;

use super::reading::Reading;
use super::row::{bytea, damaged, only};
use crate::catalog::{Missing, Object, ObjectId, OutputFunction, Storage, TypeForm};
use crate::pgwire::{Connection, PgError};
use crate::wal::Oid;

/// Dimension count, data offset, element type, length and lower bound.
const ARRAY_HEADER_BYTES: usize = 20;
const LENGTH_WORD_BYTES: usize = 4;

/// Output functions whose text is the datum itself, which then need not have a UTF-8 equivalent.
const STORED_AS_PRINTED: [&str; 4] = ["textout", "varcharout", "bpcharout", "json_out"];

const PRINTED: &str = "SELECT array_to_string(attmissingval, '') FROM pg_attribute WHERE attrelid = $1 AND attnum = $2";
const SENT: &str =
    "SELECT array_send(attmissingval) FROM pg_attribute WHERE attrelid = $1 AND attnum = $2";

/// From the array's content, in which a varlena is never compressed and has a full length word.
pub fn stored(array: &[u8], storage: Storage) -> Result<Missing, PgError> {
    let datum = || {
        let element = array.get(ARRAY_HEADER_BYTES..)?;
        match usize::try_from(storage.length) {
            Ok(length) => element.get(..length),
            Err(_) => {
                let length = u32::from_le_bytes(*element.first_chunk()?) >> 2;
                element.get(LENGTH_WORD_BYTES..length as usize)
            }
        }
    };
    let datum = datum().ok_or_else(|| damaged("a column's missing value is cut short"))?;
    Ok(Missing::Stored(datum.to_vec()))
}

/// Fills in the missing values that a session without the module has left out.
pub fn read_printed(connection: &mut Connection, reading: &mut Reading) -> Result<(), PgError> {
    for (table, number) in std::mem::take(&mut reading.unread_missing) {
        let (id, index) = (ObjectId::Relation(table), number as usize - 1);
        let Some(Some(Object::Relation(relation))) = reading.found.get(&id) else { continue };
        let column = relation.columns.get(index).ok_or_else(|| damaged("a column is absent"))?;
        let form = base_form(reading, column.type_oid);
        let place = [table.to_string(), number.to_string()];
        let missing = match read_one(connection, [&place[0], &place[1]], form, reading) {
            // Anything but a cancellation or a recovery conflict is about this one value.
            Err(error) if error.sqlstate().is_some_and(|code| !is_transient(code)) => None,
            read => read?,
        };
        if let Some(Some(Object::Relation(relation))) = reading.found.get_mut(&id) {
            Arc::make_mut(relation).columns[index].missing = missing.or(Some(Missing::Unreadable));
        }
    }
    Ok(())
}

fn is_transient(sqlstate: &str) -> bool {
    ["40", "53", "57"].iter().any(|class| sqlstate.starts_with(class))
}

/// Values that are OIDs are kept as such, since the names that they print as can change.
fn read_one(
    connection: &mut Connection,
    place: [&str; 2],
    form: Option<&TypeForm>,
    reading: &Reading,
) -> Result<Option<Missing>, PgError> {
    let as_stored = |oid: u32| Missing::Stored(oid.to_le_bytes().to_vec());
    if let Some(TypeForm::Base(output)) = form
        && output.library.is_none()
        && output.symbol.starts_with("reg")
    {
        let sent = bytea(&only(connection.query(SENT, &place)?)?, 0)?;
        return Ok(sent.last_chunk().map(|&oid| as_stored(u32::from_be_bytes(oid))));
    }
    let (row, mut text) = (only(connection.query(PRINTED, &place)?)?, Vec::new());
    let (charset, printed) = (&reading.database.charset, row.bytes(0).unwrap_or_default());
    if let Some(TypeForm::Enum(labels)) = form {
        let label = labels.iter().find(|(_, label)| *label == charset.to_utf8_lossy(printed));
        return Ok(label.map(|(oid, _)| as_stored(oid.0)));
    }
    if let Some(TypeForm::Base(OutputFunction { library: None, symbol })) = form
        && STORED_AS_PRINTED.contains(&symbol.as_str())
    {
        return Ok(Some(Missing::Stored(printed.to_vec())));
    }
    let converted = charset.append_utf8(printed, &mut text).ok();
    Ok(converted.and_then(|()| String::from_utf8(text).ok()).map(Missing::Text))
}

/// The form of a type, or of what a domain is over.
fn base_form(reading: &Reading, mut oid: Oid) -> Option<&TypeForm> {
    for _ in 0..reading.found.len() {
        let Some(Object::Type(type_)) = reading.found.get(&ObjectId::Type(oid))? else { break };
        match &type_.form {
            TypeForm::Domain { base, .. } => oid = *base,
            form => return Some(form),
        }
    }
    None
}
