//! Prints values with their type's own output function, in the shadow.

use bytes::BufMut;

use super::Module;
use crate::catalog::{OutputFunction, Storage};
use crate::pgwire::{Connection, PgError, Reply};

const UNDEFINED_FILE: &str = "58P01";

/// A session that may be used while replay runs, and after it has dropped the types.
pub struct Printer {
    connection: Connection,
}

impl Printer {
    pub fn new(mut connection: Connection, module: &Module) -> Result<Self, PgError> {
        module.load(&mut connection)?;
        // An output function's error may quote a value that a rule withholds.
        connection.simple("SET log_min_messages = log")?;
        Ok(Self { connection })
    }

    /// Each value is a fixed-length datum's bytes, or a varlena's uncompressed content without the
    /// length word. The texts are in the database's encoding.
    pub fn print(
        &mut self,
        values: &[(&OutputFunction, Storage, &[u8])],
    ) -> Result<Vec<Vec<u8>>, PgError> {
        self.connection.send("SHOW walpump.batch")?;
        self.connection.send_copy_data(&encode_batch(values))?;
        let mut texts = Vec::with_capacity(values.len());
        loop {
            match self.connection.next_reply().map_err(with_remedy)? {
                Reply::CopyData([text @ .., 0]) => texts.push(text.to_vec()),
                Reply::Ready => return Ok(texts),
                _ => {}
            }
        }
    }
}

/// As `print_batch` in the module reads it.
fn encode_batch(values: &[(&OutputFunction, Storage, &[u8])]) -> Vec<u8> {
    let (mut functions, mut datums) = (Vec::new(), Vec::new());
    for &(function, storage, bytes) in values {
        let index = functions.iter().position(|&known| known == function).unwrap_or_else(|| {
            functions.push(function);
            functions.len() - 1
        });
        datums.put_u32(index as u32);
        datums.put_i16(storage.length);
        datums.put_u8(storage.by_value.into());
        datums.put_u32(bytes.len() as u32);
        datums.put_slice(bytes);
    }
    let mut batch = Vec::new();
    batch.put_u32(functions.len() as u32);
    for OutputFunction { library, symbol } in functions {
        for name in [library.as_deref().unwrap_or_default(), symbol] {
            batch.put_slice(name.as_bytes());
            batch.put_u8(0);
        }
    }
    batch.append(&mut datums);
    batch
}

fn with_remedy(mut error: PgError) -> PgError {
    if let PgError::Server { sqlstate, hint, .. } = &mut error
        && sqlstate == UNDEFINED_FILE
    {
        let remedy = "Install this extension's package on the host that runs walpump, or leave \
                      its table out with --exclude-table";
        *hint = Some(remedy.into());
    }
    error
}
