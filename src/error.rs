//! The error every stage returns: a message for the operator, and whether a retry can help.

use std::fmt::{self, Display};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What the operator can do about an error. The value is the exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Retry = 1,
    Usage = 2,
    Permanent = 3,
}

/// Boxed, so that a `Result` on a hot path stays one word wide.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(Box<(Class, String)>);

impl Error {
    #[cold]
    pub fn new(class: Class, message: impl Display) -> Self {
        Self(Box::new((class, message.to_string())))
    }

    pub fn retry(message: impl Display) -> Self {
        Self::new(Class::Retry, message)
    }

    pub fn usage(message: impl Display) -> Self {
        Self::new(Class::Usage, message)
    }

    pub fn permanent(message: impl Display) -> Self {
        Self::new(Class::Permanent, message)
    }

    pub fn class(&self) -> Class {
        self.0.0
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.1)
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::retry(error)
    }
}

/// Puts what was being done in front of an error, and keeps its class.
pub trait Context<T> {
    fn context<D: Display>(self, doing: impl FnOnce() -> D) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn context<D: Display>(self, doing: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            Error::new(error.class(), format_args!("{}: {error}", doing()))
        })
    }
}
