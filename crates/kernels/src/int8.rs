//! Vectors stored as a scale and one signed byte a coordinate.

use crate::lanes::{Lanes, sum_terms};

/// Adding this leaves a small number, rounded to nearest, in the low bits of the sum.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

#[inline(always)]
pub(crate) fn largest_magnitude(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |most, value| most.max(value.abs().to_bits())))
}

dispatch! {
    /// Fills `code` with numbers in -127..=127 that, times the returned scale, are nearest to `values`.
    pub fn quantize(values: &[f32], code: &mut [i8]) -> f32 {
        let scale = (largest_magnitude(values) / 127.0).max(f32::MIN_POSITIVE);
        let inverse = scale.recip();
        for (code, value) in code.iter_mut().zip(values) {
            *code = (value * inverse + ROUNDER).to_bits() as i8;
        }
        scale
    }
}

dispatch! {
    pub fn dot<L>(values: &[f32], code: &[i8]) -> f32 {
        sum_terms::<L, 1, _, _>(values, code, |value, code| [value * code as f32])[0]
    }
}

dispatch! {
    pub fn l2_squared<L>(values: &[f32], code: &[i8], scale: f32) -> f32 {
        l2_squared_with::<L>(values, code, scale)
    }
}

#[inline(always)]
fn l2_squared_with<L: Lanes>(values: &[f32], code: &[i8], scale: f32) -> f32 {
    sum_terms::<L, 1, _, _>(values, code, |value, code| [(value - scale * code as f32).powi(2)])[0]
}

dispatch! {
    /// Replaces each scale with [`l2_squared`] of its code. The codes start `stride` bytes apart.
    pub fn l2_squared_each<L>(values: &[f32], codes: &[i8], stride: usize, scales: &mut [f32]) {
        for (scale, code) in scales.iter_mut().zip(codes.chunks(stride)) {
            *scale = l2_squared_with::<L>(values, &code[..values.len()], *scale);
        }
    }
}

dispatch! {
    pub fn l1<L>(values: &[f32], code: &[i8], scale: f32) -> f32 {
        sum_terms::<L, 1, _, _>(values, code, |value, code| [(value - scale * code as f32).abs()])[0]
    }
}

dispatch! {
    /// Each code comes with its scale.
    pub fn l1_codes<L>(a: (&[i8], f32), b: (&[i8], f32)) -> f32 {
        sum_terms::<L, 1, _, _>(a.0, b.0, |x, y| [(a.1 * x as f32 - b.1 * y as f32).abs()])[0]
    }
}

dispatch! {
    pub fn dot_codes(a: &[i8], b: &[i8]) -> i32 {
        a.iter().zip(b).fold(0, |sum, (a, b)| sum.wrapping_add(*a as i32 * *b as i32))
    }
}

dispatch! {
    pub fn sum(code: &[i8]) -> i32 {
        code.iter().fold(0, |sum, code| sum.wrapping_add(*code as i32))
    }
}

dispatch! {
    pub fn add_scaled(sums: &mut [f32], code: &[i8], scale: f32) {
        for (sum, code) in sums.iter_mut().zip(code) {
            *sum += scale * *code as f32;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::exact;
    use crate::testing::{assert_close, floats, on_every_level};

    #[test]
    fn codes_stand_in_for_their_vectors() {
        for len in [1, 16, 48, 77, 304] {
            let (values, other) = (floats(3, len), floats(4, len));
            let (code, scale) = on_every_level(|| {
                let mut code = vec![0; len];
                let scale = quantize(&values, &mut code);
                (code, scale)
            });
            let decoded = on_every_level(|| {
                let mut decoded = vec![0.0; len];
                add_scaled(&mut decoded, &code, scale);
                decoded
            });
            assert!(values.iter().zip(&decoded).all(|(a, b)| (a - b).abs() <= 0.501 * scale));
            assert_close(scale * on_every_level(|| dot(&other, &code)), exact::dot(&other, &decoded));
            assert_close(
                on_every_level(|| l2_squared(&other, &code, scale)),
                exact::l2_squared(&other, &decoded),
            );
            let each = on_every_level(|| {
                let mut scales = [scale, 2.0];
                l2_squared_each(&other, &[&code[..], &[9], &code].concat(), len + 1, &mut scales);
                scales
            });
            assert_eq!(each, [scale, 2.0].map(|scale| l2_squared(&other, &code, scale)));
            assert_close(on_every_level(|| l1(&other, &code, scale)), exact::l1(&other, &decoded));
            assert_close(
                on_every_level(|| l1_codes((&code, 0.0), (&code, scale))),
                l1(&vec![0.0; len], &code, scale),
            );
            let square = on_every_level(|| dot_codes(&code, &code));
            assert_close(scale * scale * square as f32, exact::dot(&decoded, &decoded));
            assert_close(scale * on_every_level(|| sum(&code)) as f32, decoded.iter().sum::<f32>());
        }
    }

    #[test]
    fn zero_has_a_zero_code() {
        let mut code = [1; 16];
        assert!(quantize(&[0.0; 16], &mut code).is_finite());
        assert_eq!(code, [0; 16]);
    }
}
