//! The ClickHouse types that values are sent as.
//!
//! A *cell* is one value in the RowBinary format, without a null flag. For all but arrays the
//! Native format is the cells end to end.

use std::fmt::{self, Display};
use std::str::FromStr;

use crate::decode::Codec;
use crate::decode::scalar::Scalar;

const MAX_PRECISION: u8 = 76;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Bool,
    Integer {
        bytes: u8,
        signed: bool,
    },
    Float32,
    Float64,
    Decimal {
        precision: u8,
        scale: u8,
    },
    Date32,
    DateTime64,
    Uuid,
    String,
    /// Its elements may be null.
    Array(Box<Kind>),
}

impl Kind {
    /// The native type where one holds the usual values, and else `String`.
    pub fn natural(codec: &Codec, modifier: i32) -> Self {
        let signed = |bytes| Self::Integer { bytes, signed: true };
        match codec {
            Codec::Scalar(Scalar::Bool) => Self::Bool,
            Codec::Scalar(Scalar::Int2) => signed(2),
            Codec::Scalar(Scalar::Int4) => signed(4),
            Codec::Scalar(Scalar::Int8) => signed(8),
            Codec::Scalar(Scalar::Oid) => Self::Integer { bytes: 4, signed: false },
            Codec::Scalar(Scalar::Float4) => Self::Float32,
            Codec::Scalar(Scalar::Float8) => Self::Float64,
            // A negative scale shows as a large one.
            Codec::Scalar(Scalar::Numeric) if modifier >= 4 => {
                Self::decimal((modifier - 4) >> 16, (modifier - 4) & 0x7FF).unwrap_or(Self::String)
            }
            Codec::Scalar(Scalar::Date) => Self::Date32,
            Codec::Scalar(Scalar::Timestamp | Scalar::Timestamptz) => Self::DateTime64,
            Codec::Scalar(Scalar::Uuid) => Self::Uuid,
            Codec::Array(element) if element.delimiter == b',' && !codec.has_foreign() => {
                match Self::natural(&element.codec, modifier) {
                    Self::Array(_) => Self::String,
                    element => Self::Array(Box::new(element)),
                }
            }
            _ => Self::String,
        }
    }

    fn decimal(precision: i32, scale: i32) -> Option<Self> {
        let fits =
            (1..=MAX_PRECISION.into()).contains(&precision) && (0..=precision).contains(&scale);
        fits.then_some(Self::Decimal { precision: precision as u8, scale: scale as u8 })
    }

    /// `None` if it varies.
    pub fn width(&self) -> Option<usize> {
        Some(match *self {
            Self::Bool => 1,
            Self::Integer { bytes, .. } => bytes.into(),
            Self::Float32 | Self::Date32 | Self::Decimal { precision: ..=9, .. } => 4,
            Self::Float64 | Self::DateTime64 | Self::Decimal { precision: ..=18, .. } => 8,
            Self::Uuid | Self::Decimal { precision: ..=38, .. } => 16,
            Self::Decimal { .. } => 32,
            Self::String | Self::Array(_) => return None,
        })
    }

    /// The cell that stands in for a null.
    #[inline]
    pub fn push_blank(&self, out: &mut Vec<u8>) {
        out.resize(out.len() + self.width().unwrap_or(1), 0);
    }

    /// Splits a cell off the front of `bytes`.
    pub fn take_cell<'a>(&self, bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
        let whole = *bytes;
        match self {
            Self::Array(element) => {
                for _ in 0..take_length(bytes)? {
                    element.take_nullable(bytes)?;
                }
            }
            _ => {
                let length = self.width().or_else(|| take_length(bytes))?;
                bytes.split_off(..length)?;
            }
        }
        Some(&whole[..whole.len() - bytes.len()])
    }

    /// Splits off a null flag, and a cell unless that is set.
    pub fn take_nullable<'a>(&self, bytes: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
        if *bytes.split_off_first()? == 0 { self.take_cell(bytes).map(Some) } else { Some(None) }
    }

    /// An expression for a cell. It goes by the bytes, as ClickHouse rounds some numbers it parses.
    pub fn literal(&self, mut cell: &[u8]) -> String {
        match self {
            Self::Bool => (cell != [0]).to_string(),
            Self::Date32 => {
                let days = i32::from_le_bytes(cell.as_chunks().0[0]);
                format!("addDays(toDate32('1970-01-01'), {days})")
            }
            Self::String => {
                take_length(&mut cell);
                format!("unhex('{}')", hex::encode(cell))
            }
            Self::Array(element) => {
                let count = take_length(&mut cell).unwrap_or_default();
                let elements = (0..count).filter_map(|_| element.take_nullable(&mut cell));
                let literals =
                    elements.map(|it| it.map_or("NULL".into(), |cell| element.literal(cell)));
                format!("[{}]", literals.collect::<Vec<_>>().join(", "))
            }
            _ => format!(
                "reinterpret(unhex('{}'), {})",
                hex::encode(cell),
                super::sql::text(&self.to_string())
            ),
        }
    }
}

#[inline]
pub fn push_length(mut length: usize, out: &mut Vec<u8>) {
    while length >= 0x80 {
        out.push(length as u8 | 0x80);
        length >>= 7;
    }
    out.push(length as u8);
}

pub fn take_length(bytes: &mut &[u8]) -> Option<usize> {
    let mut length = 0;
    for shift in (0..63).step_by(7) {
        let byte = *bytes.split_off_first()?;
        length |= usize::from(byte & 0x7F) << shift;
        if byte < 0x80 {
            return Some(length);
        }
    }
    None
}

#[inline]
pub fn push_string(text: &[u8], out: &mut Vec<u8>) {
    push_length(text.len(), out);
    out.extend_from_slice(text);
}

/// As ClickHouse itself spells the type.
impl Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool => f.write_str("Bool"),
            Self::Integer { bytes, signed } => {
                write!(f, "{}Int{}", if *signed { "" } else { "U" }, 8 * bytes)
            }
            Self::Float32 => f.write_str("Float32"),
            Self::Float64 => f.write_str("Float64"),
            Self::Decimal { precision, scale } => write!(f, "Decimal({precision}, {scale})"),
            Self::Date32 => f.write_str("Date32"),
            Self::DateTime64 => f.write_str("DateTime64(6, 'UTC')"),
            Self::Uuid => f.write_str("UUID"),
            Self::String => f.write_str("String"),
            Self::Array(element) => write!(f, "Array(Nullable({element}))"),
        }
    }
}

/// The text inside `Wrapper(...)`, in any letter case.
pub fn unwrap<'a>(text: &'a str, wrapper: &str) -> Option<&'a str> {
    let (name, rest) = text.split_once('(')?;
    rest.trim_end().strip_suffix(')').filter(|_| name.trim().eq_ignore_ascii_case(wrapper))
}

impl FromStr for Kind {
    type Err = String;

    /// Whether values may be null is for the source to say, so `Nullable` is passed over.
    fn from_str(text: &str) -> Result<Self, String> {
        let decimal = |(precision, scale): (&str, &str)| {
            Self::decimal(precision.trim().parse().ok()?, scale.trim().parse().ok()?)
        };
        let integers = [1, 2, 4, 8]
            .into_iter()
            .flat_map(|bytes| [true, false].map(|signed| Self::Integer { bytes, signed }));
        let mut plain = integers.chain([
            Self::Bool,
            Self::Float32,
            Self::Float64,
            Self::Date32,
            Self::DateTime64,
            Self::Uuid,
            Self::String,
        ]);
        let spelling = text.replace(' ', "").to_ascii_lowercase().replace("64(6)", "64(6,'utc')");
        let found = if let Some(inner) = unwrap(text, "Nullable") {
            inner.parse().ok()
        } else if let Some(inner) = unwrap(text, "Array") {
            inner
                .parse()
                .ok()
                .filter(|it| !matches!(it, Self::Array(_)))
                .map(|it| Self::Array(Box::new(it)))
        } else if let Some(inner) = unwrap(text, "Decimal") {
            inner.split_once(',').and_then(decimal)
        } else {
            plain.find(|kind| kind.to_string().replace(' ', "").eq_ignore_ascii_case(&spelling))
        };
        found.ok_or_else(|| {
            format!(
                "{text:?} is not a type that walpump can send. Choose from Bool, Int8 to UInt64, \
                 Float32, Float64, Decimal(P, S), Date32, DateTime64(6), UUID, String, \
                 LowCardinality(String) and Array of these"
            )
        })
    }
}
