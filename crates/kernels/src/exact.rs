//! The distances that SQL's operators return.
//!
//! Sums run in `f32`, and again in `f64` where that overflowed or may have underflowed.

use crate::lanes::sum_terms;

/// Below this, terms lost to underflow could matter.
const TINY: f32 = 1e-30;

fn in_range(sum: f32) -> bool {
    (TINY..=f32::MAX).contains(&sum.abs())
}

#[cold]
fn wide_sum(a: &[f32], b: &[f32], term: impl Fn(f64, f64) -> f64) -> f64 {
    a.iter().zip(b).fold(0.0, |sum, (a, b)| sum + term(*a as f64, *b as f64))
}

macro_rules! summed {
    ($name:ident, |$a:ident, $b:ident| $term:expr) => {
        dispatch! {
            pub fn $name<L>(a: &[f32], b: &[f32]) -> f64 {
                let [sum] = sum_terms::<L, 1, _, _>(a, b, |$a, $b| [$term]);
                if in_range(sum) { sum as f64 } else { wide_sum(a, b, |$a, $b| $term) }
            }
        }
    };
}

summed!(l2_squared, |a, b| (a - b) * (a - b));
summed!(dot, |a, b| a * b);
summed!(l1, |a, b| (a - b).abs());

dispatch! {
    /// NaN if either vector is zero.
    pub fn cosine_distance<L>(a: &[f32], b: &[f32]) -> f64 {
        let sums = sum_terms::<L, 3, _, _>(a, b, |a, b| [a * b, a * a, b * b]);
        let [product, a_squared, b_squared] = if sums[0].is_finite() && in_range(sums[1]) && in_range(sums[2]) {
            sums.map(f64::from)
        } else {
            [(a, b), (a, a), (b, b)].map(|(a, b)| wide_sum(a, b, |a, b| a * b))
        };
        1.0 - (product / (a_squared * b_squared).sqrt()).clamp(-1.0, 1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, floats, on_every_level};

    #[test]
    fn match_double_precision_at_every_length() {
        for len in (1..100).chain([300, 1536]) {
            let (a, b) = (floats(1, len), floats(2, len));
            let product = |a, b| wide_sum(a, b, |a, b| a * b);
            assert_close(on_every_level(|| dot(&a, &b)), product(&a, &b));
            assert_close(on_every_level(|| l2_squared(&a, &b)), wide_sum(&a, &b, |a, b| (a - b).powi(2)));
            assert_close(on_every_level(|| l1(&a, &b)), wide_sum(&a, &b, |a, b| (a - b).abs()));
            let cosine = product(&a, &b) / (product(&a, &a) * product(&b, &b)).sqrt();
            assert_close(on_every_level(|| cosine_distance(&a, &b)), 1.0 - cosine);
        }
    }

    #[test]
    fn survive_huge_and_tiny_values() {
        assert_close(l2_squared(&[3e38], &[-3e38]).sqrt() / 1e38, 6.0);
        assert_close(l2_squared(&[1e-30], &[0.0]).sqrt() * 1e30, 1.0);
        assert_eq!(dot(&[3e38, 3e38], &[3e38, -3e38]), 0.0);
        assert_eq!(cosine_distance(&[3e38, 0.0], &[1e-40, 0.0]), 0.0);
        assert!(cosine_distance(&[0.0, 0.0], &[1.0, 0.0]).is_nan());
    }
}
