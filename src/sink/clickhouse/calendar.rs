//! Reads dates, times and intervals as PostgreSQL prints them, and knows which years ClickHouse has.

use std::ops::Range;

use super::client::Client;
use super::number::{Scaled, parse};
use crate::error::Result;

/// From 1970 to PostgreSQL's epoch.
pub const EPOCH_DAYS: i64 = 10_957;
pub const DAY_MICROS: i64 = 86_400_000_000;
pub const EPOCH_MICROS: i64 = EPOCH_DAYS * DAY_MICROS;

/// The years that a date or timestamp column holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(from = "u8")]
pub enum Years {
    /// 1900 to 2299.
    #[default]
    Few,
    /// 1 to 9999.
    All,
}

impl From<u8> for Years {
    fn from(has_all: u8) -> Self {
        if has_all == 1 { Self::All } else { Self::Few }
    }
}

impl Years {
    /// Since 1970.
    #[inline]
    pub fn days(self) -> Range<i64> {
        match self {
            Self::Few => -25_567..120_530,
            Self::All => -719_162..2_932_897,
        }
    }

    #[inline]
    pub fn micros(self) -> Range<i64> {
        self.days().start * DAY_MICROS..self.days().end * DAY_MICROS
    }
}

#[derive(Clone, Copy, Debug, Default, serde::Deserialize)]
pub struct ServerYears {
    pub date: Years,
    pub timestamp: Years,
}

impl ServerYears {
    /// A server stores any number, but has a year only if a query can name it and take it apart.
    pub fn ask(client: &Client) -> Result<Self> {
        let has_all = |function: &str, rest: &str| {
            let has = |day: &str| {
                let value = format!("{function}OrZero('{day}'{rest})");
                format!(
                    "startsWith(toString({value}), '{day}') AND toYear({value}) = {}",
                    &day[..4]
                )
            };
            format!("toUInt8({} AND {})", has("0001-01-01"), has("9999-12-31"))
        };
        let (date, timestamp) = (has_all("toDate32", ""), has_all("toDateTime64", ", 6, 'UTC'"));
        let query = format!("SELECT {date} AS date, {timestamp} AS timestamp");
        let mut rows = client.rows(&query)?;
        rows.pop().ok_or_else(|| client.unexpected("a query for a constant gave no row"))
    }
}

/// A date or timestamp in microseconds since 1970. It saturates outside the years 1 to 9999.
pub fn moment(text: &[u8]) -> Option<i64> {
    let year_digits = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
    let is_dated = year_digits >= 4 && text.get(year_digits) == Some(&b'-');
    if text == b"-infinity" || is_dated && text.ends_with(b" BC") {
        return Some(i64::MIN);
    } else if text == b"infinity" || is_dated && year_digits > 4 {
        return Some(i64::MAX);
    }
    let (date, time) = text.strip_suffix(b"+00").unwrap_or(text).split_first_chunk()?;
    let time = if time.is_empty() { 0 } else { clock(time.strip_prefix(b" ")?)? };
    let time = i64::try_from(time).ok().filter(|&it| it < DAY_MICROS)?;
    Some(days(date)? * DAY_MICROS + time)
}

fn number(digits: &[u8]) -> Option<i64> {
    digits.iter().try_fold(0i64, |sum, &digit| {
        sum.checked_mul(10)?.checked_add(char::from(digit).to_digit(10)?.into())
    })
}

/// From `YYYY-MM-DD`, since 1970.
fn days(text: &[u8; 10]) -> Option<i64> {
    /// Years start in March here, so that a leap day comes last. Month 13 is the next January.
    fn first_of(year: i64, month: i64) -> i64 {
        let (year, month) = (year - i64::from(month < 3), (month + 9) % 12);
        365 * year + year / 4 - year / 100 + year / 400 + (153 * month + 2) / 5 - 719_468
    }
    let [year @ .., b'-', m1, m2, b'-', d1, d2] = text else { return None };
    let (year, month, day) = (number(year)?, number(&[*m1, *m2])?, number(&[*d1, *d2])?);
    let days = first_of(year, month) + day - 1;
    ((1..=12).contains(&month) && day > 0 && days < first_of(year, month + 1)).then_some(days)
}

/// From `HH:MM:SS.FFFFFF` with any number of hours, in microseconds.
fn clock(text: &[u8]) -> Option<i128> {
    let (hours, rest) = text.split_at(memchr::memchr(b':', text)?);
    let [b':', m1 @ b'0'..=b'5', m2, b':', s1 @ b'0'..=b'5', s2, ref fraction @ ..] = *rest else {
        return None;
    };
    let fraction = if fraction.is_empty() { fraction } else { fraction.strip_prefix(b".")? };
    let fraction = 10i64.pow(6usize.checked_sub(fraction.len())? as u32) * number(fraction)?;
    let in_hour = (60 * number(&[m1, m2])? + number(&[s1, s2])?) * 1_000_000 + fraction;
    Some(i128::from(number(hours)?) * 3_600_000_000 + i128::from(in_hour))
}

/// An interval, or a time of day.
#[derive(Default)]
pub struct Span {
    pub months: i128,
    pub days: i128,
    pub micros: i128,
}

impl Span {
    /// From text such as `1 year 2 mons -3 days +04:05:06.7`. `None` for an infinity.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let (mut span, mut words) = (Self::default(), text.split(|&byte| byte == b' '));
        while let Some(word) = words.next() {
            let count = || parse::<i32>(word).map(i128::from);
            match (words.next().map(|unit| unit.strip_suffix(b"s").unwrap_or(unit)), word) {
                (Some(b"year"), _) => span.months += 12 * count()?,
                (Some(b"mon"), _) => span.months += count()?,
                (Some(b"day"), _) => span.days += count()?,
                (Some(_), _) => return None,
                (None, [b'-', time @ ..]) => span.micros = -clock(time)?,
                (None, [b'+', time @ ..] | time) => span.micros = clock(time)?,
            }
        }
        Some(span)
    }

    /// From a number of seconds.
    pub fn of_seconds(text: &[u8]) -> Option<Self> {
        Some(Self { micros: Scaled::parse(text, 38, 6)?.to_i128(), ..Self::default() })
    }

    /// As `extract(epoch)` counts: a year has 365.25 days, and a month 30.
    pub fn total_micros(&self) -> i128 {
        let quarter_days = 1461 * (self.months / 12) + 120 * (self.months % 12) + 4 * self.days;
        quarter_days * i128::from(DAY_MICROS / 4) + self.micros
    }

    /// The same length in whole days and what is left, as the difference of two timestamps has it.
    pub fn justified(&self) -> Self {
        let (total, day) = (self.total_micros(), i128::from(DAY_MICROS));
        Self { months: 0, days: total / day, micros: total % day }
    }

    /// As PostgreSQL stores an interval.
    pub fn datum(&self) -> Option<Vec<u8>> {
        let [days, months] = [self.days, self.months].map(|it| i32::try_from(it).ok());
        let micros = i64::try_from(self.micros).ok()?;
        Some([&micros.to_le_bytes()[..], &days?.to_le_bytes(), &months?.to_le_bytes()].concat())
    }
}
