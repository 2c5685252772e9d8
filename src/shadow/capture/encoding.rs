//! Learns a database's encoding from the server's own conversion, character by character.

use std::ops::RangeInclusive;

use super::row::{bytea, damaged};
use crate::catalog::Charset;
use crate::pgwire::{Connection, PgError};

const CONVERT: &str = "SELECT convert(decode(bytes, 'hex'), getdatabaseencoding(), 'UTF8')
    FROM string_to_table($1, ',') bytes";
/// Not a character of the encoding, and a character without an equivalent.
const UNCONVERTIBLE: [&str; 2] = ["22021", "22P05"];

const EUC_BYTES: RangeInclusive<u8> = 0xa1..=0xfe;
const SHIFT_2: u8 = 0x8e;
const SHIFT_3: u8 = 0x8f;
const TAIWANESE_PLANES: RangeInclusive<u8> = 0xa1..=0xa7;

pub fn charset(connection: &mut Connection, encoding: &str) -> Result<Charset, PgError> {
    let rows = |shift: &[u8]| EUC_BYTES.map(|row| [shift, &[row]].concat()).collect::<Vec<_>>();
    let (prefixes, last_bytes) = match encoding {
        "UTF8" | "SQL_ASCII" => return Ok(Charset::Utf8),
        "MULE_INTERNAL" => return Err(unsupported(encoding)),
        "EUC_CN" | "EUC_KR" => (rows(&[]), EUC_BYTES),
        "EUC_JP" | "EUC_JIS_2004" => {
            ([rows(&[]), vec![vec![SHIFT_2]], rows(&[SHIFT_3])].concat(), EUC_BYTES)
        }
        "EUC_TW" => {
            let planes = TAIWANESE_PLANES.flat_map(|plane| rows(&[SHIFT_2, plane]));
            (planes.chain(rows(&[])).collect(), EUC_BYTES)
        }
        _ => (vec![Vec::new()], 0x80..=0xff),
    };
    // Each gap in the encoding is an error, which is not worth logging.
    connection.simple("SET log_min_messages = log")?;
    let mut characters = Vec::new();
    for prefix in prefixes {
        let row: Vec<_> = last_bytes.clone().map(|last| [&prefix[..], &[last]].concat()).collect();
        if !convert(connection, &row, &mut characters)? {
            for character in row.chunks(1) {
                convert(connection, character, &mut characters)?;
            }
        }
    }
    connection.simple("RESET log_min_messages")?;
    Ok(Charset::of_characters(characters))
}

/// Adds all of `candidates` to `characters`, or none if one of them does not convert.
fn convert(
    connection: &mut Connection,
    candidates: &[Vec<u8>],
    characters: &mut Vec<(Vec<u8>, String)>,
) -> Result<bool, PgError> {
    let list = candidates.iter().map(hex::encode).collect::<Vec<_>>().join(",");
    let rows = match connection.query(CONVERT, &[&list]) {
        Err(error) if error.sqlstate().is_some_and(|code| UNCONVERTIBLE.contains(&code)) => {
            return Ok(false);
        }
        rows => rows?,
    };
    for (bytes, row) in candidates.iter().zip(rows) {
        characters.push((bytes.clone(), String::from_utf8(bytea(&row, 0)?).map_err(damaged)?));
    }
    Ok(true)
}

fn unsupported(encoding: &str) -> PgError {
    PgError::Server {
        sqlstate: "0A000".into(),
        message: format!(
            "PostgreSQL cannot convert this database's encoding, {encoding}, to UTF-8"
        ),
        detail: None,
        hint: Some("Follow another database, or restore this one with another encoding".into()),
    }
}
