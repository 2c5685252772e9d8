//! The `wal_level` that records state. Only `logical` puts whole rows in WAL.

use super::record::{Fields, Malformed};
use super::{Kind, Major};

/// It follows five limits in a parameter change, and as many bytes in a checkpoint.
const OFFSET: usize = 20;

/// A server that starts with another level logs a parameter change before any row.
pub fn is_stated_by(major: Major, kind: Kind) -> bool {
    let is_checkpoint = matches!(kind, Kind::SHUTDOWN_CHECKPOINT | Kind::ONLINE_CHECKPOINT);
    kind == Kind::PARAMETER_CHANGE || is_checkpoint && major.checkpoint_has_wal_level()
}

/// The name of the level in such a record, unless it is `logical`.
pub fn below_logical(main: &[u8]) -> Result<Option<&'static str>, Malformed> {
    let mut fields = Fields(main);
    fields.bytes(OFFSET)?;
    name_below_logical(fields.0)
}

/// The same for bytes that start with the level.
pub(super) fn name_below_logical(level: &[u8]) -> Result<Option<&'static str>, Malformed> {
    match Fields(level).take::<u32>()? {
        0 => Ok(Some("minimal")),
        1 => Ok(Some("replica")),
        2 => Ok(None),
        _ => Err(Malformed("its wal_level is unknown")),
    }
}
