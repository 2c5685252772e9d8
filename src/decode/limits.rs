//! What bounds the work on one value. `docs/operations.md` states these.

use super::BadValue;

/// PostgreSQL cannot print more either, though it can store a few bytes that would print as more.
/// A fuzzer gets a bound that it can reach many times a second.
pub(super) const MAX_TEXT_BYTES: usize = if cfg!(fuzzing) { 1 << 18 } else { 1 << 30 };
pub(super) const TOO_LONG: BadValue =
    BadValue::new("its text is over 1 GiB, which PostgreSQL cannot print either");

/// For the compressed values inside one value, which can hold compressed values in turn.
pub(super) const MAX_EXPANDED_BYTES: usize = MAX_TEXT_BYTES;
pub(super) const TOO_COMPRESSED: BadValue =
    BadValue::new("the compressed values inside it expand to over 1 GiB");

/// Arrays, ranges and composites inside one another. Each doubles the quotes of those inside it,
/// so at half this depth a value's text is already too long.
pub(super) const MAX_NESTING: usize = 64;
pub(super) const TOO_DEEP: BadValue =
    BadValue::new("it nests over 64 arrays, ranges and composites, which PostgreSQL cannot print");

/// Refuses a text that has reached `bytes`, or surely will.
#[inline(always)]
pub(super) fn check_text(bytes: usize) -> Result<(), BadValue> {
    if bytes > MAX_TEXT_BYTES {
        std::hint::cold_path();
        return Err(TOO_LONG);
    }
    Ok(())
}
