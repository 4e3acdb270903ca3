//! The shortest text that reads back as a `real`, for the numbers that PostgreSQL writes without an exponent.
//!
//! In that range a float times the power of ten that it needs fits in an `f64` exactly. So this vectorizes, which a
//! general formatter does not.

use crate::LANES;
use std::hint::select_unpredictable;

const POWERS: [f64; 13] = [1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12];
/// Adding this leaves a number, rounded to nearest and even, in the low bits of the sum.
const ROUNDER: f64 = (1u64 << 52) as f64;

/// A number's text and its length, which is zero if it needs an exponent.
pub type Text = ([u8; 16], usize);

dispatch! {
    /// Fills `texts` for as many `values`, and no more than [`LANES`].
    pub fn plain(values: &[f32], texts: &mut [Text]) {
        let mut sizes = [0.0; LANES];
        sizes.iter_mut().zip(values).for_each(|(size, value)| *size = value.abs());
        let (mut high, mut low, mut places) = ([0; LANES], [0; LANES], [0; LANES]);
        for at in 0..LANES {
            let number;
            (number, places[at]) = decimal(sizes[at]);
            (high[at], low[at]) = (number / 100_000_000, eight_digits(number % 100_000_000));
        }
        for (at, (text, value)) in texts.iter_mut().zip(values).enumerate() {
            *text = lay_out(*value, (low[at] as u128) << 64 | (high[at] as u128) << 56, 16 - places[at]);
        }
    }
}

/// `digits` are sixteen, of which `point` come before the point. Nothing here branches.
#[inline(always)]
fn lay_out(value: f32, digits: u128, point: u32) -> Text {
    let (size, is_negative) = (value.abs(), value.is_sign_negative());
    let (start, end) = ((digits.trailing_zeros() / 8).min(point - 1), 16 - digits.leading_zeros() / 8);
    let (ascii, whole) = ((digits | u128::from_le_bytes([b'0'; 16])) >> (8 * start), (point - start) & 7);
    let before_point = ascii & ((1u64 << (8 * whole)) - 1) as u128;
    let text = before_point | ((b'.' as u64) << (8 * whole)) as u128 | (ascii ^ before_point) << 8;
    let text = select_unpredictable(is_negative, text << 8 | b'-' as u128, text);
    let len = u32::from(is_negative) + whole + end.saturating_sub(point) + u32::from(end > point);
    (text.to_le_bytes(), select_unpredictable((1e-4..1e6).contains(&size) | (size == 0.0), len as usize, 0))
}

/// A number of up to nine digits, and how many of its places lie after the point.
///
/// It is scaled so that floats lie 1 to 10 apart. Then the nearest integer reads back as `size`, and at most one
/// multiple of ten does, which is shorter.
#[inline(always)]
fn decimal(size: f32) -> (u32, u32) {
    let binary_places = 150 - (size.to_bits() >> 23).clamp(113, 146);
    let places = ((binary_places * 1233) >> 12) + 1;
    let scaled = size as f64 * POWERS[places as usize];
    let half_step = f64::from_bits((1022 - binary_places as u64) << 52) * POWERS[places as usize];
    let ten = (scaled * 0.1 + ROUNDER - ROUNDER) * 10.0;
    let [shorter, nearest] = [ten, scaled].map(|number| (number + ROUNDER).to_bits() as u32);
    (select_unpredictable((ten - scaled).abs() < half_step, shorter, nearest), places)
}

/// A digit a byte, the first in the lowest. Each step divides all the parts of the one before at once.
#[inline(always)]
fn eight_digits(number: u32) -> u64 {
    let fours = (number / 10_000) as u64 | ((number % 10_000) as u64) << 32;
    let hundreds = (fours * 10_486) >> 20 & 0x7f_0000_007f;
    let twos = hundreds | (fours - 100 * hundreds) << 16;
    let tens = (twos * 103) >> 10 & 0xf_000f_000f_000f;
    tens | (twos - 10 * tens) << 8
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::on_every_level;

    fn texts(values: &[f32]) -> Vec<String> {
        let texts = on_every_level(|| {
            let mut texts = [Text::default(); LANES];
            plain(values, &mut texts[..values.len()]);
            texts
        });
        texts[..values.len()]
            .iter()
            .map(|(text, len)| String::from_utf8_lossy(&text[..*len]).into())
            .collect()
    }

    /// With `SOAK` set, it tries every number.
    #[test]
    fn agrees_with_a_general_formatter() {
        let step = if std::env::var_os("SOAK").is_some() { 1 } else { 9973 };
        let range = (1e-4f32.to_bits()..1e6f32.to_bits()).step_by(step).map(f32::from_bits);
        let powers = (-13..20).map(|exponent| 2f32.powi(exponent));
        let mut sizes =
            range.chain(powers).chain([0.0, 0.1, 100.0, 262_144.0 + 0.125, 1e6f32.next_down()]).peekable();
        while sizes.peek().is_some() {
            let values: Vec<f32> = sizes.by_ref().take(LANES / 2).flat_map(|size| [size, -size]).collect();
            for (value, text) in values.iter().zip(texts(&values)) {
                assert_eq!(text, zmij::Buffer::new().format(*value).trim_end_matches(".0"));
            }
        }
        assert_eq!(texts(&[1e6, 1e-4f32.next_down(), -1e-40, f32::NAN, f32::INFINITY, 3e38]), [""; 6]);
    }
}
