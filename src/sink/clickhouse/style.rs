//! What it takes, besides a column's type, to get between its cells and PostgreSQL's text.

use super::calendar::Years;
use super::kind::{Kind, is_vector};
use crate::catalog::MoneyDecimals;
use crate::decode::Codec;
use crate::decode::scalar::Scalar;

/// How the source writes a value, or each element of an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notation {
    Plain,
    /// A number without zeros at the end of its fraction.
    Trimmed,
    /// `-$1,234.50`.
    Money(MoneyDecimals),
    /// A timestamp with `+00`.
    Zoned,
    /// Seconds as `25:00:00`.
    Clock,
    /// Seconds as `1 day 01:00:00`.
    Interval,
    /// An array in square brackets.
    Vector,
}

impl Notation {
    pub fn between(codec: &Codec, kind: &Kind) -> Self {
        match codec {
            Codec::Array(element) => Self::between(&element.codec, kind),
            Codec::Scalar(Scalar::Money(decimals)) => Self::Money(*decimals),
            Codec::Scalar(Scalar::Timestamptz) => Self::Zoned,
            Codec::Scalar(Scalar::Time) => Self::Clock,
            Codec::Scalar(Scalar::Interval | Scalar::FiniteInterval) => Self::Interval,
            _ if is_vector(codec) => Self::Vector,
            _ if *kind.element() == Kind::NUMERIC => Self::Trimmed,
            _ => Self::Plain,
        }
    }

    /// Around an array.
    pub fn brackets(self) -> [u8; 2] {
        if self == Self::Vector { *b"[]" } else { *b"{}" }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Style {
    pub notation: Notation,
    pub years: Years,
    /// Each cell is printed to see whether that gives the source's text, as a type that the operator
    /// chose may spell it in any other way.
    pub checks_spelling: bool,
}
