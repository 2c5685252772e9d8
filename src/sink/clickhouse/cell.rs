//! Turns a source value into a cell: exactly, or not at all.

use std::fmt::LowerExp;
use std::ops::Range;
use std::str::FromStr;

use super::kind::{Kind, push_length, push_string};
use crate::catalog::Charset;
use crate::decode::scalar::{Scalar, TextClass};
use crate::decode::{BadValue, Codec};

/// From 1970 to PostgreSQL's epoch.
pub const EPOCH_DAYS: i64 = 10_957;
const DAY_MICROS: i64 = 86_400_000_000;
pub const EPOCH_MICROS: i64 = EPOCH_DAYS * DAY_MICROS;
/// The years 1900 to 2299, for which ClickHouse's date functions are right.
const DAYS: Range<i64> = -25_567..120_530;

pub enum Fault {
    /// The value is sound, but the type cannot hold it.
    Misfit,
    Bad(BadValue),
}

/// How a column's datums become cells. The short cuts give what printing and parsing would.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    SameBytes,
    Date,
    Timestamp,
    Uuid,
    Verbatim,
    Print,
    /// Only the shadow can print it.
    Foreign,
}

impl Way {
    pub fn between(codec: &Codec, kind: &Kind) -> Self {
        let Codec::Scalar(scalar) = codec else {
            return if codec.has_foreign() { Self::Foreign } else { Self::Print };
        };
        match kind {
            Kind::String if scalar.text_class() == TextClass::Verbatim => Self::Verbatim,
            _ if *kind == Kind::String || *kind != Kind::natural(codec, -1) => Self::Print,
            _ if *scalar == Scalar::Date => Self::Date,
            Kind::DateTime64 => Self::Timestamp,
            Kind::Uuid => Self::Uuid,
            _ => Self::SameBytes,
        }
    }
}

pub struct Source<'a> {
    pub codec: &'a Codec,
    pub charset: &'a Charset,
    pub scratch: &'a mut Vec<u8>,
}

#[inline(always)]
pub fn from_datum(
    way: Way,
    kind: &Kind,
    datum: &[u8],
    source: Source<'_>,
    out: &mut Vec<u8>,
) -> Result<(), Fault> {
    match (way, datum.len()) {
        (Way::SameBytes, 4) => out.extend_from_slice(&datum[..4]),
        (Way::SameBytes, 8) => out.extend_from_slice(&datum[..8]),
        (Way::SameBytes, 1 | 2) => out.extend_from_slice(datum),
        (Way::Date, 4) => {
            let days = i64::from(i32::from_le_bytes(datum.as_chunks().0[0]));
            push_days(EPOCH_DAYS + days, out).ok_or(Fault::Misfit)?;
        }
        (Way::Timestamp, 8) => {
            let micros = i64::from_le_bytes(datum.as_chunks().0[0]);
            push_micros(micros.saturating_add(EPOCH_MICROS), out).ok_or(Fault::Misfit)?;
        }
        (Way::Uuid, 16) => push_uuid(u128::from_be_bytes(datum.as_chunks().0[0]), out),
        (Way::Verbatim, _) if let Some(text) = source.charset.borrow_utf8(datum) => {
            push_string(text.as_bytes(), out);
        }
        _ => {
            source.scratch.clear();
            source.codec.print(datum, source.charset, source.scratch).map_err(Fault::Bad)?;
            from_text(kind, source.scratch, out).ok_or(Fault::Misfit)?;
        }
    }
    Ok(())
}

/// `text` is as PostgreSQL prints it. After `None`, `out` may end with a part of a cell.
#[inline]
pub fn from_text(kind: &Kind, text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    match *kind {
        Kind::String => push_string(text, out),
        Kind::Bool => out.push([&b"f"[..], b"t"].iter().position(|it| *it == text)? as u8),
        Kind::Integer { bytes, signed } => {
            let (value, bits) = (parse::<i128>(text)?, 8 * u32::from(bytes));
            let range = if signed { -(1 << (bits - 1))..1 << (bits - 1) } else { 0..1 << bits };
            range
                .contains(&value)
                .then(|| out.extend_from_slice(&value.to_le_bytes()[..bytes.into()]))?;
        }
        Kind::Float32 => out.extend(exact_float::<f32>(text)?.to_le_bytes()),
        Kind::Float64 => out.extend(exact_float::<f64>(text)?.to_le_bytes()),
        Kind::Decimal { precision, scale } => {
            out.extend_from_slice(&decimal(text, precision.into(), scale.into())?[..kind.width()?]);
        }
        Kind::Date32 => push_days(days(text)?, out)?,
        Kind::DateTime64 => push_micros(micros(text)?, out)?,
        Kind::Uuid => {
            let digits = text
                .iter()
                .filter(|&&byte| byte != b'-')
                .map(|&byte| char::from(byte).to_digit(16));
            let value = digits
                .into_iter()
                .try_fold(0u128, |value, digit| Some(value << 4 | u128::from(digit?)));
            push_uuid(value.filter(|_| text.len() == 36)?, out);
        }
        Kind::Array(ref element) => array(element, text, out)?,
    }
    Some(())
}

fn parse<T: FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}

/// A float's own text comes back as it is, but another type's may have too many digits.
fn exact_float<T: FromStr + zmij::Float + LowerExp + Copy>(text: &[u8]) -> Option<T> {
    fn digits(text: &[u8]) -> impl Iterator<Item = &u8> {
        let mantissa = text.split(|&byte| byte == b'e').next().unwrap_or_default();
        let end = mantissa
            .iter()
            .rposition(|digit| (b'1'..=b'9').contains(digit))
            .map_or(0, |last| last + 1);
        mantissa[..end]
            .iter()
            .filter(|byte| byte.is_ascii_digit())
            .skip_while(|&&digit| digit == b'0')
    }
    let value: T = parse(text)?;
    let is_like = |printed: &str| digits(printed.as_bytes()).eq(digits(text));
    // PostgreSQL's shortest form is now and then a digit longer than need be.
    let places = digits(text).count().saturating_sub(1);
    (is_like(zmij::Buffer::new().format(value))
        || places < 17 && is_like(&format!("{value:.places$e}")))
    .then_some(value)
}

/// The value times ten to the `scale`, in 256 bits of two's complement.
fn decimal(text: &[u8], precision: usize, scale: usize) -> Option<[u8; 32]> {
    let unsigned = text.strip_prefix(b"-").unwrap_or(text);
    let point = unsigned.iter().position(|&byte| byte == b'.').unwrap_or(unsigned.len());
    let (whole, fraction) = (&unsigned[..point], unsigned.get(point + 1..).unwrap_or_default());
    let (fraction, excess) = fraction.split_at(fraction.len().min(scale));
    let whole_digits = whole.len() - whole.iter().take_while(|&&digit| digit == b'0').count();
    if whole.is_empty()
        || whole_digits > precision - scale
        || excess.iter().any(|&digit| digit != b'0')
    {
        return None;
    }
    let padding = std::iter::repeat_n(&b'0', scale - fraction.len());
    let mut limbs = [0u64; 4];
    let used = precision.div_ceil(19);
    for digit in whole.iter().chain(fraction).chain(padding) {
        let mut carry = u128::from(char::from(*digit).to_digit(10)?);
        for limb in &mut limbs[..used] {
            carry += u128::from(*limb) * 10;
            (*limb, carry) = (carry as u64, carry >> 64);
        }
    }
    if unsigned.len() < text.len() {
        let mut carry = true;
        limbs.iter_mut().for_each(|limb| (*limb, carry) = (!*limb).overflowing_add(carry.into()));
    }
    Some(zerocopy::transmute!(limbs))
}

fn number(digits: &[u8]) -> Option<i64> {
    digits
        .iter()
        .try_fold(0, |sum, &digit| Some(10 * sum + i64::from(char::from(digit).to_digit(10)?)))
}

/// From `YYYY-MM-DD`, since 1970. Years start in March here, so that a leap day comes last.
fn days(text: &[u8]) -> Option<i64> {
    let [year @ .., b'-', m1, m2, b'-', d1, d2] = <&[u8; 10]>::try_from(text).ok()? else {
        return None;
    };
    let (year, month, day) = (number(year)?, number(&[*m1, *m2])?, number(&[*d1, *d2])?);
    let (year, month) = (year - i64::from(month < 3), (month + 9) % 12);
    let leap_days = year / 4 - year / 100 + year / 400;
    Some(365 * year + leap_days + (153 * month + 2) / 5 + day - 1 - 719_468)
}

fn micros(text: &[u8]) -> Option<i64> {
    let (date, time) = text.strip_suffix(b"+00").unwrap_or(text).split_at_checked(10)?;
    let [b' ', h1, h2, b':', m1, m2, b':', s1, s2, ref fraction @ ..] = *time else { return None };
    let seconds = (number(&[h1, h2])? * 60 + number(&[m1, m2])?) * 60 + number(&[s1, s2])?;
    let fraction = if fraction.is_empty() { fraction } else { fraction.strip_prefix(b".")? };
    let fraction = 10i64.pow(6usize.checked_sub(fraction.len())? as u32) * number(fraction)?;
    Some(days(date)? * DAY_MICROS + seconds * 1_000_000 + fraction)
}

#[inline]
fn push_days(days: i64, out: &mut Vec<u8>) -> Option<()> {
    DAYS.contains(&days).then(|| out.extend((days as i32).to_le_bytes()))
}

#[inline]
fn push_micros(micros: i64, out: &mut Vec<u8>) -> Option<()> {
    (DAYS.start * DAY_MICROS..DAYS.end * DAY_MICROS)
        .contains(&micros)
        .then(|| out.extend(micros.to_le_bytes()))
}

/// ClickHouse keeps a UUID as two little-endian halves, the high one first.
#[inline]
fn push_uuid(value: u128, out: &mut Vec<u8>) {
    out.extend(value.rotate_left(64).to_le_bytes());
}

/// Only one dimension that counts from 1 fits.
fn array(element: &Kind, text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let mut rest = text.strip_prefix(b"{")?.strip_suffix(b"}")?;
    let (start, mut count, mut unquoted) = (out.len(), 0, Vec::new());
    while !rest.is_empty() {
        let item = if let Some(mut quoted) = rest.strip_prefix(b"\"") {
            unquoted.clear();
            loop {
                unquoted
                    .extend_from_slice(quoted.split_off(..memchr::memchr2(b'"', b'\\', quoted)?)?);
                if *quoted.split_off_first()? == b'"' {
                    break;
                }
                unquoted.push(*quoted.split_off_first()?);
            }
            rest = quoted;
            Some(unquoted.as_slice())
        } else {
            let bare = rest.split_off(..memchr::memchr(b',', rest).unwrap_or(rest.len()))?;
            (!bare.starts_with(b"{")).then_some((bare != b"NULL").then_some(bare))?
        };
        out.push(item.is_none().into());
        item.map_or(Some(()), |text| from_text(element, text, out))?;
        rest = rest.get(1..).unwrap_or_default();
        count += 1;
    }
    let elements = out.len() - start;
    push_length(count, out);
    out[start..].rotate_left(elements);
    Some(())
}
