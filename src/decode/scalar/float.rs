//! `float4` and `float8`, in the fewest digits that read back as the same value.

use super::digits::{push_integer, two};

pub(super) fn print_float4(value: f32, out: &mut Vec<u8>) {
    let mut buffer = zmij::Buffer::new();
    if (1e-4..1e6).contains(&value.abs()) || value == 0.0 {
        push_fixed(buffer.format_finite(value), out);
    } else if value.is_finite() {
        let binary = Binary::new(value.abs().to_bits().into(), 23, 127);
        push_scientific(buffer.format_finite(value), binary, out);
    } else {
        push_special(value.into(), out);
    }
}

pub(super) fn print_float8(value: f64, out: &mut Vec<u8>) {
    let mut buffer = zmij::Buffer::new();
    if (1e-4..1e15).contains(&value.abs()) || value == 0.0 {
        push_fixed(buffer.format_finite(value), out);
    } else if value.is_finite() {
        let binary = Binary::new(value.abs().to_bits(), 52, 1023);
        push_scientific(buffer.format_finite(value), binary, out);
    } else {
        push_special(value, out);
    }
}

#[inline]
fn push_fixed(shortest: &str, out: &mut Vec<u8>) {
    let text = shortest.as_bytes();
    out.extend_from_slice(text.strip_suffix(b".0").unwrap_or(text));
}

fn push_special(value: f64, out: &mut Vec<u8>) {
    out.extend_from_slice(match value {
        f64::INFINITY => b"Infinity",
        f64::NEG_INFINITY => b"-Infinity",
        _ => b"NaN",
    });
}

fn push_scientific(shortest: &str, binary: Binary, out: &mut Vec<u8>) {
    if shortest.starts_with('-') {
        out.push(b'-');
    }
    let decimal = Decimal::parse(shortest);
    let decimal = binary.off_the_midpoint(decimal).unwrap_or(decimal);
    let mut buffer = itoa::Buffer::new();
    let (first, fraction) = buffer.format(decimal.digits).as_bytes().split_at(1);
    out.extend_from_slice(first);
    if !fraction.is_empty() {
        out.push(b'.');
        out.extend_from_slice(fraction);
    }
    let exponent = decimal.exponent + fraction.len() as i32;
    out.extend_from_slice(if exponent < 0 { b"e-" } else { b"e+" });
    match exponent.unsigned_abs() {
        small @ ..100 => out.extend_from_slice(&two(small)),
        large => push_integer(large, out),
    }
}

/// `digits * 10^exponent`, where `digits` does not end in zero.
#[derive(Clone, Copy)]
struct Decimal {
    digits: u64,
    exponent: i32,
}

impl Decimal {
    /// The magnitude of a number other than zero, in either of zmij's notations.
    fn parse(text: &str) -> Self {
        let (mantissa, exponent) = text.split_once('e').unwrap_or((text, "0"));
        let places = mantissa.find('.').map_or(0, |point| mantissa.len() - point - 1);
        let mut exponent = exponent.parse::<i32>().expect("an exponent") - places as i32;
        let mut digits = (mantissa.bytes().filter(u8::is_ascii_digit))
            .fold(0, |sum, digit| sum * 10 + u64::from(digit - b'0'));
        while digits.is_multiple_of(10) {
            digits /= 10;
            exponent += 1;
        }
        Self { digits, exponent }
    }
}

/// `mantissa * 2^exponent`. Subnormal numbers come out wrong, but only large ones are looked at.
#[derive(Clone, Copy)]
struct Binary {
    mantissa: u64,
    exponent: i32,
}

impl Binary {
    fn new(bits: u64, fraction_bits: i32, bias: i32) -> Self {
        let one = 1 << fraction_bits;
        Self {
            mantissa: one | (bits & (one - 1)),
            exponent: (bits >> fraction_bits) as i32 - bias - fraction_bits,
        }
    }

    /// PostgreSQL never prints a decimal that lies exactly halfway between two floats, though it would
    /// read back well: `1e23` prints as `9.999999999999999e+22`. If `shortest` is one, this returns the
    /// shortest decimal that is strictly nearer.
    fn off_the_midpoint(self, shortest: Decimal) -> Option<Decimal> {
        // A midpoint is an odd number below 2^54 times a power of two, and 5^24 is too large to divide
        // it. The decimal has at most 57 factors of two beyond those of its exponent.
        if !(0..=23).contains(&shortest.exponent)
            || !(1..=59).contains(&(self.exponent - shortest.exponent))
        {
            return None;
        }
        (0..=shortest.exponent).rev().find_map(|exponent| {
            // Everything is multiplied by 4 / 2^exponent, which keeps it whole and within 128 bits.
            let quarter_gap = 1u128 << (self.exponent - exponent);
            let value = 4 * quarter_gap * u128::from(self.mantissa);
            let unit = 4 * 5u128.pow(exponent as u32);
            let room_above = 2 * quarter_gap;
            let room_below = room_above >> u32::from(self.mantissa.is_power_of_two());
            let (floor, below) = ((value / unit) as u64, value % unit);
            let above = unit - below;
            let digits = match (below < room_below, above < room_above) {
                (false, false) => return None,
                (true, true) => floor + u64::from(above < below),
                (_, ceiling_fits) => floor + u64::from(ceiling_fits),
            };
            Some(Decimal { digits, exponent })
        })
    }
}
