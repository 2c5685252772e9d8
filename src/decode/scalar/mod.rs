//! Prints stored values of PostgreSQL's built-in scalar types as their output functions do.
//!
//! The settings are `TimeZone=UTC`, `DateStyle=ISO`, `IntervalStyle=postgres`, `bytea_output=hex`,
//! `extra_float_digits=1` and `lc_monetary=C`. Types that hold other types are left to the caller.

mod binary;
mod datetime;
mod datum;
mod digits;
mod float;
mod jsonb;
mod numeric;
mod text;

pub use datetime::print_timestamptz;
pub use datum::BadValue;

use crate::catalog::Charset;
use datum::exact;
use digits::push_integer;

/// A way to print a datum. Types that print the same bytes alike share a variant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scalar {
    Bool,
    Int2,
    Int4,
    Int8,
    /// Also `xid`, `cid`, and `regclass` and its kin.
    Oid,
    Float4,
    Float8,
    Numeric,
    /// Also `varchar`, `char(n)`, `json`, `refcursor` and `pg_node_tree`.
    Text,
    Name,
    Bytea,
    Uuid,
    Date,
    Time,
    Timetz,
    Timestamp,
    Timestamptz,
    Jsonb,
}

/// What a printed value can hold, so that a caller can skip quoting or escaping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TextClass {
    /// `t` or `f`.
    Bool,
    Integer,
    /// A JSON number, or `NaN`, `Infinity` or `-Infinity`.
    Float,
    /// ASCII with no quote, backslash or control character.
    Plain,
    /// The datum itself is the text, in the database's encoding.
    Verbatim,
    Any,
}

impl Scalar {
    /// The printer for a type, by the `pg_proc.prosrc` of its output function.
    pub fn from_symbol(output_function: &str) -> Option<Scalar> {
        Some(match output_function {
            "boolout" => Self::Bool,
            "int2out" => Self::Int2,
            "int4out" => Self::Int4,
            "int8out" => Self::Int8,
            "oidout" | "xidout" | "cidout" | "regclassout" | "regcollationout" | "regconfigout"
            | "regdictionaryout" | "regnamespaceout" | "regoperout" | "regoperatorout"
            | "regprocout" | "regprocedureout" | "regroleout" | "regtypeout" => Self::Oid,
            "float4out" => Self::Float4,
            "float8out" => Self::Float8,
            "numeric_out" => Self::Numeric,
            "textout" | "varcharout" | "bpcharout" | "json_out" | "pg_node_tree_out" => Self::Text,
            "nameout" => Self::Name,
            "byteaout" => Self::Bytea,
            "uuid_out" => Self::Uuid,
            "date_out" => Self::Date,
            "time_out" => Self::Time,
            "timetz_out" => Self::Timetz,
            "timestamp_out" => Self::Timestamp,
            "timestamptz_out" => Self::Timestamptz,
            "jsonb_out" => Self::Jsonb,
            _ => return None,
        })
    }

    /// Appends the value as UTF-8. After an error, `out` may end with a part of it.
    ///
    /// `datum` is a fixed-length type's bytes, or a varlena's content: detoasted, with no length word.
    #[inline]
    pub fn print(self, datum: &[u8], charset: &Charset, out: &mut Vec<u8>) -> Result<(), BadValue> {
        match self {
            Self::Bool => out.push(if exact(datum)? == [0] { b'f' } else { b't' }),
            Self::Int2 => push_integer(i16::from_le_bytes(exact(datum)?), out),
            Self::Int4 => push_integer(i32::from_le_bytes(exact(datum)?), out),
            Self::Int8 => push_integer(i64::from_le_bytes(exact(datum)?), out),
            Self::Oid => push_integer(u32::from_le_bytes(exact(datum)?), out),
            Self::Float4 => float::print_float4(f32::from_le_bytes(exact(datum)?), out),
            Self::Float8 => float::print_float8(f64::from_le_bytes(exact(datum)?), out),
            Self::Numeric => numeric::Numeric::parse(datum)?.print(out),
            Self::Text => text::print_text(datum, charset, out)?,
            Self::Name => text::print_name(datum, charset, out)?,
            Self::Bytea => binary::print_bytea(datum, out),
            Self::Uuid => binary::print_uuid(exact(datum)?, out),
            Self::Date => datetime::print_date(datum, out)?,
            Self::Time => datetime::print_time(datum, out)?,
            Self::Timetz => datetime::print_timetz(datum, out)?,
            Self::Timestamp => datetime::print_timestamp(datetime::timestamp(datum)?, out),
            Self::Timestamptz => print_timestamptz(datetime::timestamp(datum)?, out),
            Self::Jsonb => text::transcoded(jsonb::print, datum, charset, out)?,
        }
        Ok(())
    }

    pub fn text_class(self) -> TextClass {
        match self {
            Self::Bool => TextClass::Bool,
            Self::Int2 | Self::Int4 | Self::Int8 | Self::Oid => TextClass::Integer,
            Self::Float4 | Self::Float8 => TextClass::Float,
            Self::Numeric
            | Self::Uuid
            | Self::Date
            | Self::Time
            | Self::Timetz
            | Self::Timestamp
            | Self::Timestamptz => TextClass::Plain,
            Self::Text => TextClass::Verbatim,
            Self::Name | Self::Bytea | Self::Jsonb => TextClass::Any,
        }
    }
}
