//! Turns committed transactions into change events, each under the descriptor that covers it.
//!
//! It knows no sink. What becomes of an event is up to a [`Subscriber`].

mod descriptors;
mod event;
mod fence;
mod gaps;
mod origins;
mod resolver;
mod rows;
mod steps;
mod walk;

pub use descriptors::{Descriptors, is_visible};
pub use event::{Alteration, Cause, Event, NewFiles, Subscriber};
pub use resolver::Resolver;
