//! The loops behind SQL's arithmetic, casts, aggregates and binary format.

use crate::lanes::Lanes;
use crate::set_bits;

/// Ordered as the magnitudes are, with NaN above infinity.
#[inline(always)]
fn magnitude(value: f32) -> u32 {
    value.abs().to_bits()
}

#[inline(always)]
fn combine(a: &[f32], b: &[f32], out: &mut [f32], operation: impl Fn(f32, f32) -> f32) -> f32 {
    assert!(a.len() == out.len() && b.len() == out.len());
    let mut largest = 0;
    for ((out, a), b) in out.iter_mut().zip(a).zip(b) {
        *out = operation(*a, *b);
        largest = largest.max(magnitude(*out));
    }
    f32::from_bits(largest)
}

macro_rules! arithmetic {
    ($($name:ident: $operator:tt),*) => {$(
        dispatch! {
            /// Returns the largest magnitude written.
            pub fn $name(a: &[f32], b: &[f32], out: &mut [f32]) -> f32 {
                combine(a, b, out, |a, b| a $operator b)
            }
        }
    )*};
}

arithmetic!(add: +, subtract: -, multiply: *);

dispatch! {
    /// Whether two non-zero factors have a product no larger than `tiny`.
    pub fn product_vanishes(a: &[f32], b: &[f32], tiny: f32) -> bool {
        a.iter().zip(b).fold(false, |found, (a, b)| found | ((a * b).abs() <= tiny) & (*a != 0.0) & (*b != 0.0))
    }
}

dispatch! {
    /// The largest magnitude, or NaN if there is one.
    pub fn largest(values: &[f32]) -> f32 {
        f32::from_bits(values.iter().fold(0, |largest, value| largest.max(magnitude(*value))))
    }
}

dispatch! {
    pub fn norm(values: &[f32]) -> f64 {
        let square = |value: f32| f64::from(value) * f64::from(value);
        let (blocks, rest) = values.as_chunks::<16>();
        let mut total = rest.iter().fold(0.0, |sum, value| sum + square(*value));
        if !blocks.is_empty() {
            let mut sums = [0.0; 16];
            for block in blocks {
                for lane in 0..16 {
                    sums[lane] += square(block[lane]);
                }
            }
            // Seeing how the lanes are added up makes the compiler split the loop above.
            let sums = std::hint::black_box(sums);
            total += (0..4).map(|lane| (sums[lane] + sums[lane + 8]) + (sums[lane + 4] + sums[lane + 12])).sum::<f64>();
        }
        total.sqrt()
    }
}

dispatch! {
    pub fn divide(values: &[f32], divisor: f64, out: &mut [f32]) {
        out.iter_mut().zip(values).for_each(|(out, value)| *out = (f64::from(*value) / divisor) as f32);
    }
}

dispatch! {
    pub fn accumulate(values: &[f32], sums: &mut [f64]) {
        sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += f64::from(*value));
    }
}

dispatch! {
    pub fn round_doubles(values: &[f64], out: &mut [f32]) {
        out.iter_mut().zip(values).for_each(|(out, value)| *out = *value as f32);
    }
}

dispatch! {
    pub fn round_integers(values: &[i32], out: &mut [f32]) {
        out.iter_mut().zip(values).for_each(|(out, value)| *out = *value as f32);
    }
}

dispatch! {
    /// Copies elements of `width` bytes, 2 or 4, between native and network byte order.
    pub fn copy_big_endian(width: usize, from: &[u8], to: &mut [u8]) {
        assert_eq!(from.len(), to.len());
        if width == 2 {
            for (to, from) in to.as_chunks_mut().0.iter_mut().zip(from.as_chunks().0) {
                *to = u16::from_ne_bytes(*from).to_be_bytes();
            }
        } else {
            for (to, from) in to.as_chunks_mut().0.iter_mut().zip(from.as_chunks().0) {
                *to = u32::from_ne_bytes(*from).to_be_bytes();
            }
        }
    }
}

dispatch! {
    /// Sets a bit for each positive value, highest bit first.
    pub fn mark_positive<L>(values: &[f32], bits: &mut [u8]) {
        let (blocks, rest) = values.as_chunks();
        let (pairs, last) = bits.split_at_mut(2 * blocks.len());
        for (pair, block) in pairs.as_chunks_mut().0.iter_mut().zip(blocks) {
            *pair = (!L::at_most(block, 0.0)).reverse_bits().to_be_bytes();
        }
        for (byte, values) in last.iter_mut().zip(rest.chunks(8)) {
            *byte = values.iter().fold(0, |byte, value| byte << 1 | u8::from(*value > 0.0)) << (8 - values.len());
        }
    }
}

dispatch! {
    pub fn count_non_zero(values: &[f32]) -> usize {
        values.iter().map(|value| u32::from(*value != 0.0)).sum::<u32>() as usize
    }
}

dispatch! {
    /// Lists the non-zero values and their positions. The outputs have room for all of them.
    pub fn gather_non_zero<L>(dense: &[f32], indices: &mut [u32], values: &mut [f32]) {
        let (blocks, rest) = dense.as_chunks::<16>();
        let mut count = 0;
        for (first, block) in (0..).step_by(16).zip(blocks) {
            let kept = !L::at_most(&std::array::from_fn(|lane| block[lane].abs()), 0.0);
            if kept == u16::MAX {
                indices[count..][..16].iter_mut().zip(first..).for_each(|(index, at)| *index = at);
                values[count..][..16].copy_from_slice(block);
                count += 16;
                continue;
            }
            for lane in set_bits(kept.into()) {
                (indices[count], values[count]) = (first + lane as u32, block[lane]);
                count += 1;
            }
        }
        for (at, value) in (16 * blocks.len() as u32..).zip(rest).filter(|entry| *entry.1 != 0.0) {
            (indices[count], values[count]) = (at, *value);
            count += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, floats, on_every_level};
    use zerocopy::IntoBytes;

    fn written<T: Clone + Default + PartialEq + std::fmt::Debug>(
        len: usize,
        write: impl Fn(&mut [T]),
    ) -> Vec<T> {
        on_every_level(|| {
            let mut out = vec![T::default(); len];
            write(&mut out);
            out
        })
    }

    #[test]
    fn arithmetic_matches_plain_loops() {
        for len in (1..70).chain([301]) {
            let (a, b) = (floats(1, len), floats(2, len));
            let pairs = |operation: fn(f32, f32) -> f32| {
                (0..len).map(|at| operation(a[at], b[at])).collect::<Vec<_>>()
            };
            assert_eq!(written(len, |out| assert_eq!(add(&a, &b, out), largest(out))), pairs(|a, b| a + b));
            assert_eq!(
                written(len, |out| assert_eq!(subtract(&a, &b, out), largest(out))),
                pairs(|a, b| a - b)
            );
            assert_eq!(
                written(len, |out| assert_eq!(multiply(&a, &b, out), largest(out))),
                pairs(|a, b| a * b)
            );
            assert_eq!(written(len, |out| divide(&a, 4.0, out)), pairs(|a, _| a / 4.0));
            assert!(
                written(len, |sums| accumulate(&a, sums)).into_iter().eq(a.iter().map(|a| f64::from(*a)))
            );
            assert_eq!(on_every_level(|| largest(&a)), a.iter().fold(0.0, |most, a| a.abs().max(most)));
            assert_close(on_every_level(|| norm(&a)), pairs(|a, _| a * a).iter().sum::<f32>().sqrt());
            let vanishes = pairs(|a, b| a * b).iter().any(|product| product.abs() <= 0.01);
            assert_eq!(on_every_level(|| product_vanishes(&a, &b, 0.01)), vanishes);
        }
        assert!(largest(&[f32::INFINITY, -f32::NAN, 1.0]).is_nan());
        assert!(!product_vanishes(&[0.0, 1.0], &[1.0, -0.0], 0.0));
    }

    #[test]
    fn conversions_match_plain_loops() {
        for len in (1..70).chain([301]) {
            let scale = [2.0, 50.0][len % 2];
            let values: Vec<f32> = floats(1, len).iter().map(|value| (value * scale).trunc()).collect();
            let doubles: Vec<f64> = values.iter().map(|value| f64::from(*value) * (1.0 + 1e-9)).collect();
            assert_eq!(written(len, |out| round_doubles(&doubles, out)), values);
            let integers: Vec<i32> = values.iter().map(|value| *value as i32).collect();
            assert_eq!(written(len, |out| round_integers(&integers, out)), values);
            for width in [2, 4] {
                let swapped = written(4 * len, |out| copy_big_endian(width, values.as_bytes(), out));
                assert!(
                    swapped.iter().eq(values.as_bytes().chunks(width).flat_map(|bytes| bytes.iter().rev()))
                );
            }
            let bits = written(len.div_ceil(8), |bits| mark_positive(&values, bits));
            for at in 0..8 * bits.len() {
                assert_eq!(bits[at / 8] >> (7 - at % 8) & 1 == 1, at < len && values[at] > 0.0);
            }
            let expected: (Vec<u32>, Vec<f32>) = (0..).zip(&values).filter(|entry| *entry.1 != 0.0).unzip();
            let gathered = on_every_level(|| {
                let count = count_non_zero(&values);
                let mut entries = (vec![0; count], vec![0.0; count]);
                gather_non_zero(&values, &mut entries.0, &mut entries.1);
                entries
            });
            assert_eq!(gathered, expected);
        }
    }
}
