//! Dates, times and timestamps, in ISO style and UTC. PostgreSQL counts from 2000-01-01.

use super::datum::{BadValue, Reader, exact};
use super::digits::{eight, fill, four, push_integer, two};
use crate::decode::OutputCursor;

const MICROS_PER_SECOND: u64 = 1_000_000;
const MICROS_PER_DAY: i64 = 86_400_000_000;
/// 4714-11-24 BC, the first Julian day.
const FIRST_DAY: i32 = -2_451_545;

const TOO_EARLY: BadValue = BadValue::new("the stored date is before 4714 BC");

/// March to December.
const DAYS_BEFORE_JANUARY: u32 = 306;

/// `-MM-DD` for each day of a year that starts in March, so that a leap day comes last.
static MONTHS_AND_DAYS: [[u8; 8]; 366] = {
    let (mut texts, mut day_of_year) = ([[0; 8]; 366], 0);
    while day_of_year < texts.len() {
        let since_march = (5 * day_of_year + 2) / 153;
        let [m1, m2] = two((since_march as u32 + 2) % 12 + 1);
        let [d1, d2] = two((day_of_year - (153 * since_march + 2) / 5) as u32 + 1);
        texts[day_of_year] = [b'-', m1, m2, b'-', d1, d2, 0, 0];
        day_of_year += 1;
    }
    texts
};

/// A day of the proleptic Gregorian calendar. Year 0 is 1 BC.
struct CivilDate {
    year: i32,
    since_march: u32,
}

impl CivilDate {
    /// Neri and Schneider's method.
    #[inline(always)]
    fn from_days(days: i32) -> Self {
        const DAYS_PER_ERA: u64 = 146_097;
        // Enough eras of 400 years to make any count of days positive.
        const ERAS: i64 = 15_000;
        const JANUARY_TO_MARCH: i64 = 60;
        let days = (i64::from(days) - JANUARY_TO_MARCH + ERAS * DAYS_PER_ERA as i64) as u64;
        let quarters = 4 * days + 3;
        let century = (quarters / DAYS_PER_ERA) as i32;
        let quarters_of_century = (quarters % DAYS_PER_ERA) as u32 | 3;
        let since_march = quarters_of_century % 1461 / 4;
        let year = 100 * century + (quarters_of_century / 1461) as i32 + 2000 - 400 * ERAS as i32;
        Self { year: year + i32::from(since_march >= DAYS_BEFORE_JANUARY), since_march }
    }

    #[inline(always)]
    fn put(&self, cursor: &mut OutputCursor<'_>) {
        let mut year = if self.year > 0 { self.year } else { 1 - self.year } as u32;
        if year > 9999 {
            cursor.lend(|out| push_integer(year / 10_000, out));
            year %= 10_000;
        }
        cursor.put(&four(year));
        cursor.put_prefix(&MONTHS_AND_DAYS[self.since_march as usize], 6);
    }

    #[inline(always)]
    fn put_era(&self, cursor: &mut OutputCursor<'_>) {
        if self.year <= 0 {
            cursor.put(b" BC");
        }
    }
}

/// Appends `HH:MM:SS` and any fraction. Hours take as many digits as they need.
#[inline(always)]
fn put_clock(micros: u64, cursor: &mut OutputCursor<'_>) {
    let (seconds, fraction) = (micros / MICROS_PER_SECOND, (micros % MICROS_PER_SECOND) as u32);
    let (mut hours, seconds) = ((seconds / 3600) as u32, (seconds % 3600) as u32);
    if hours > 99 {
        cursor.lend(|out| push_integer(hours / 100, out));
        hours %= 100;
    }
    let ([h1, h2], [m1, m2], [s1, s2]) = (two(hours), two(seconds / 60), two(seconds % 60));
    cursor.put(&[h1, h2, b':', m1, m2, b':', s1, s2]);
    let digits = eight(fraction) >> 8;
    // What follows need not wait for the digits, unless some are to be left off.
    match fraction.is_multiple_of(10) {
        false => cursor.put_prefix(&fill(b".000000 ", digits), 7),
        true => {
            std::hint::cold_path();
            cursor.put_prefix(&fill(b".000000 ", digits), 8 - digits.leading_zeros() as usize / 8);
        }
    }
}

pub(super) fn push_clock(micros: u64, out: &mut Vec<u8>) {
    put_clock(micros, &mut OutputCursor::new(out));
}

#[inline(always)]
pub(super) fn put_date(datum: &[u8], cursor: &mut OutputCursor<'_>) -> Result<(), BadValue> {
    match i32::from_le_bytes(exact(datum)?) {
        i32::MIN => cursor.put(b"-infinity"),
        i32::MAX => cursor.put(b"infinity"),
        days @ FIRST_DAY.. => {
            let date = CivilDate::from_days(days);
            date.put(cursor);
            date.put_era(cursor);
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

/// Appends a `timestamptz`, given in microseconds since 2000-01-01 00:00:00 UTC.
pub fn print_timestamptz(micros: i64, out: &mut Vec<u8>) {
    put_timestamp(micros, true, &mut OutputCursor::new(out));
}

#[inline(always)]
pub(super) fn put_timestamp(micros: i64, has_zone: bool, cursor: &mut OutputCursor<'_>) {
    match micros {
        i64::MIN => cursor.put(b"-infinity"),
        i64::MAX => cursor.put(b"infinity"),
        _ => {
            let date = CivilDate::from_days(micros.div_euclid(MICROS_PER_DAY) as i32);
            date.put(cursor);
            cursor.put(b" ");
            put_clock(micros.rem_euclid(MICROS_PER_DAY) as u64, cursor);
            if has_zone {
                cursor.put(b"+00");
            }
            date.put_era(cursor);
        }
    }
}
