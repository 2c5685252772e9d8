//! Dates, times and timestamps, in ISO style and UTC. PostgreSQL counts from 2000-01-01.

use super::datum::{BadValue, Reader, exact};
use super::digits::{four, push_integer, push_template, two};

const MICROS_PER_SECOND: u64 = 1_000_000;
const MICROS_PER_DAY: i64 = 86_400_000_000;
/// 4714-11-24 BC, the first Julian day.
const FIRST_DAY: i32 = -2_451_545;

const TOO_EARLY: BadValue = BadValue::new("the stored date is before 4714 BC");

/// A day of the proleptic Gregorian calendar. Year 0 is 1 BC.
struct CivilDate {
    year: i32,
    month: u32,
    day: u32,
}

impl CivilDate {
    /// Neri and Schneider's method, in years that start in March so that a leap day comes last.
    #[inline]
    fn from_days(days: i32) -> Self {
        const DAYS_PER_ERA: u64 = 146_097;
        // Enough eras of 400 years to make any count of days positive.
        const ERAS: i64 = 15_000;
        const JANUARY_TO_MARCH: i64 = 60;
        let days = (i64::from(days) - JANUARY_TO_MARCH + ERAS * DAYS_PER_ERA as i64) as u64;
        let quarters = 4 * days + 3;
        let century = (quarters / DAYS_PER_ERA) as i32;
        let quarters_of_century = (quarters % DAYS_PER_ERA) as u32 | 3;
        let day_of_year = quarters_of_century % 1461 / 4;
        let month_and_day = 2141 * day_of_year + 197_913;
        let month = month_and_day >> 16;
        let year = 100 * century + (quarters_of_century / 1461) as i32 + 2000 - 400 * ERAS as i32;
        Self {
            year: year + i32::from(month > 12),
            month: if month > 12 { month - 12 } else { month },
            day: (month_and_day & 0xffff) / 2141 + 1,
        }
    }

    #[inline]
    fn push(&self, out: &mut Vec<u8>) {
        let year = if self.year > 0 { self.year } else { 1 - self.year } as u32;
        if year > 9999 {
            push_integer(year / 10_000, out);
        }
        let text = push_template(&[b'-'; 10], out);
        text[..4].copy_from_slice(&four(year % 10_000));
        text[5..7].copy_from_slice(&two(self.month));
        text[8..].copy_from_slice(&two(self.day));
    }

    #[inline]
    fn push_era(&self, out: &mut Vec<u8>) {
        if self.year <= 0 {
            out.extend_from_slice(b" BC");
        }
    }
}

/// Appends `HH:MM:SS` and any fraction. Hours take as many digits as they need.
#[inline]
pub(super) fn push_clock(micros: u64, out: &mut Vec<u8>) {
    let (seconds, fraction) = (micros / MICROS_PER_SECOND, (micros % MICROS_PER_SECOND) as u32);
    let (hours, seconds) = ((seconds / 3600) as u32, (seconds % 3600) as u32);
    if hours > 99 {
        push_integer(hours / 100, out);
    }
    let start = out.len();
    let text = push_template(b"00:00:00.000000 ", out);
    text[..2].copy_from_slice(&two(hours % 100));
    text[3..5].copy_from_slice(&two(seconds / 60));
    text[6..8].copy_from_slice(&two(seconds % 60));
    let mut length = 8;
    if fraction != 0 {
        text[9..11].copy_from_slice(&two(fraction / 10_000));
        text[11..15].copy_from_slice(&four(fraction % 10_000));
        length = 15;
        while text[length - 1] == b'0' {
            length -= 1;
        }
    }
    out.truncate(start + length);
}

pub(super) fn print_date(datum: &[u8], out: &mut Vec<u8>) -> Result<(), BadValue> {
    match i32::from_le_bytes(exact(datum)?) {
        i32::MIN => out.extend_from_slice(b"-infinity"),
        i32::MAX => out.extend_from_slice(b"infinity"),
        days @ FIRST_DAY.. => {
            let date = CivilDate::from_days(days);
            date.push(out);
            date.push_era(out);
        }
        _ => return Err(TOO_EARLY),
    }
    Ok(())
}

pub(super) fn print_time(datum: &[u8], out: &mut Vec<u8>) -> Result<(), BadValue> {
    let micros = u64::from_le_bytes(exact(datum)?);
    if micros > MICROS_PER_DAY as u64 {
        return Err(BadValue::new("the stored time is not within a day"));
    }
    push_clock(micros, out);
    Ok(())
}

pub(super) fn print_timetz(datum: &[u8], out: &mut Vec<u8>) -> Result<(), BadValue> {
    let mut reader = Reader(&exact::<12>(datum)?);
    print_time(reader.bytes(8)?, out)?;
    let seconds_west = reader.u32()? as i32;
    let seconds = seconds_west.unsigned_abs();
    out.push(if seconds_west <= 0 { b'+' } else { b'-' });
    push_clock(u64::from(seconds) * MICROS_PER_SECOND, out);
    for unit in [60, 3600] {
        if seconds.is_multiple_of(unit) {
            out.truncate(out.len() - ":00".len());
        }
    }
    Ok(())
}

/// The microseconds in a stored timestamp. Rounding can carry one past the documented last year.
#[inline]
pub(super) fn timestamp(datum: &[u8]) -> Result<i64, BadValue> {
    let micros = i64::from_le_bytes(exact(datum)?);
    if micros < i64::from(FIRST_DAY) * MICROS_PER_DAY && micros != i64::MIN {
        return Err(TOO_EARLY);
    }
    Ok(micros)
}

pub(super) fn print_timestamp(micros: i64, out: &mut Vec<u8>) {
    push_timestamp(micros, b"", out);
}

/// Appends a `timestamptz`, given in microseconds since 2000-01-01 00:00:00 UTC.
pub fn print_timestamptz(micros: i64, out: &mut Vec<u8>) {
    push_timestamp(micros, b"+00", out);
}

#[inline]
fn push_timestamp<const N: usize>(micros: i64, zone: &[u8; N], out: &mut Vec<u8>) {
    match micros {
        i64::MIN => out.extend_from_slice(b"-infinity"),
        i64::MAX => out.extend_from_slice(b"infinity"),
        _ => {
            let date = CivilDate::from_days(micros.div_euclid(MICROS_PER_DAY) as i32);
            date.push(out);
            out.push(b' ');
            push_clock(micros.rem_euclid(MICROS_PER_DAY) as u64, out);
            out.extend_from_slice(zone);
            date.push_era(out);
        }
    }
}
