//! Table names as operators type them, and which tables they choose.

mod counterparts;
mod lookup;
mod past_matches;
mod patterns;
mod working_tables;

pub use counterparts::{Candidate, Counterpart, Counterparts, live_columns};
pub use lookup::find_tables;
pub use past_matches::PastMatches;
pub use patterns::{Pattern, Selection};
