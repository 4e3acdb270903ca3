//! A seeded random rotation in O(n log n): rounds of sign flips and Walsh-Hadamard transforms.
//!
//! It spreads a vector's length evenly over its coordinates, which is what the quantizers need.
//! Stored codes depend on its every bit.

use crate::LANES;
use crate::lanes::Lanes;
use std::array::from_fn;

const ROUNDS: usize = 4;

/// SplitMix64's output function.
#[inline(always)]
pub fn mix(seed: u64, at: u64) -> u64 {
    let mut bits = seed.wrapping_add(at.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

#[derive(Clone, Debug)]
pub struct Rotation {
    /// For each coordinate, a bit a round that flips its sign.
    flips: Vec<u8>,
}

impl Rotation {
    /// `width` is a multiple of [`LANES`].
    pub fn new(width: usize, seed: u64) -> Rotation {
        assert!(width > 0 && width.is_multiple_of(LANES));
        let words: Vec<[u8; 8]> = (0..width as u64 / 8).map(|at| mix(seed, at).to_le_bytes()).collect();
        Rotation { flips: words.into_flattened() }
    }

    pub fn apply(&self, values: &mut [f32]) {
        assert_eq!(values.len(), self.flips.len());
        rotate(values, &self.flips);
    }
}

dispatch! {
    fn rotate<L>(values: &mut [f32], flips: &[u8]) {
        let (len, window) = (values.len(), 1 << values.len().ilog2());
        let scale = (window as f32).sqrt().recip();
        for round in 0..ROUNDS {
            let start = round % 2 * (len - window);
            let part = &mut values[start..start + window];
            for (value, flip) in part.iter_mut().zip(&flips[start..]) {
                *value = f32::from_bits((*value * scale).to_bits() ^ ((*flip >> round) as u32) << 31);
            }
            hadamard::<L>(part);
            if window < len {
                // The two windows may barely overlap, so the halves are mixed as well.
                let (low, high) = values.split_at_mut(len / 2);
                for (low, high) in low.iter_mut().zip(high) {
                    let half = std::f32::consts::FRAC_1_SQRT_2;
                    (*low, *high) = ((*low + *high) * half, (*low - *high) * half);
                }
            }
        }
    }
}

#[inline(always)]
fn hadamard<L: Lanes>(values: &mut [f32]) {
    let chunks = values.as_chunks_mut::<LANES>().0;
    for chunk in chunks.iter_mut() {
        *chunk = butterfly::<L, 8>(butterfly::<L, 4>(butterfly::<L, 2>(butterfly::<L, 1>(*chunk))));
    }
    for stride in (0..chunks.len().ilog2()).map(|level| 1 << level) {
        for at in (0..chunks.len() / 2).map(|pair| pair + (pair & !(stride - 1))) {
            let (low, high) = (chunks[at], chunks[at + stride]);
            chunks[at] = L::add(low, high);
            chunks[at + stride] = L::add(low, from_fn(|lane| -high[lane]));
        }
    }
}

#[inline(always)]
fn butterfly<L: Lanes, const STRIDE: usize>(values: [f32; LANES]) -> [f32; LANES] {
    let signed = from_fn(|at| f32::from_bits(values[at].to_bits() ^ ((at & STRIDE != 0) as u32) << 31));
    L::add(from_fn(|at| values[at ^ STRIDE]), signed)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::exact::dot;
    use crate::testing::{assert_close, floats, on_every_level};

    fn rotated(values: &[f32]) -> Vec<f32> {
        on_every_level(|| {
            let mut values = values.to_vec();
            Rotation::new(values.len(), 7).apply(&mut values);
            values
        })
    }

    #[test]
    fn keeps_inner_products() {
        for width in [16, 48, 128, 304, 496, 1536] {
            let (a, b) = (floats(5, width), floats(6, width));
            assert_close(dot(&rotated(&a), &rotated(&b)), dot(&a, &b));
            assert_close(dot(&rotated(&a), &rotated(&a)), dot(&a, &a));
        }
    }

    #[test]
    fn spreads_a_single_coordinate() {
        for (width, at) in [(128, 0), (304, 303), (496, 0), (496, 495), (784, 400)] {
            let mut axis = vec![0.0; width];
            axis[at] = (width as f32).sqrt();
            assert!(rotated(&axis).iter().all(|value| value.abs() < 5.0));
        }
    }
}
