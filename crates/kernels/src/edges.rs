//! One-bit codes of a graph's edges: the signs of the difference between two rotated vectors.
//!
//! A node keeps its edges in groups of 16. A group is a run of 64-byte lines, each with one 32-bit word of
//! every edge's code. Bit `8 * b + j` of a word is its coordinate `4 * j + b`, so that one shift of a line
//! leaves four adjacent coordinates of each edge, as the int8 product wants them.

use crate::LANES;
use crate::int8::ROUNDER;
use crate::lanes::{Lanes, sum_terms};
use std::array::from_fn;

/// A code covers the first 512 coordinates at most.
pub const MAX_WORDS: usize = 16;
pub type Code = [u32; MAX_WORDS];
/// A code and its scale.
pub type Scaled<'a> = (&'a [i8], f32);

/// The mean magnitude of a standard normal number.
const MEAN_MAGNITUDE: f32 = 0.797_884_6;
/// What one standard deviation of a residual's coordinates is quantized to.
const STEPS: f32 = 32.0;

/// Keeps the top 16 bits of a squared length, whose sign is free for a flag. NaN marks an empty place.
#[inline(always)]
pub fn pack_length(length: f32, flag: bool) -> [u8; 2] {
    (((length.abs().to_bits() + 0x8000) >> 16) as u16 | (flag as u16) << 15).to_le_bytes()
}

#[inline(always)]
pub fn unpack_length(packed: [u8; 2]) -> (f32, bool) {
    let bits = u16::from_le_bytes(packed) as u32;
    (f32::from_bits((bits & 0x7fff) << 16), bits >> 15 == 1)
}

dispatch! {
    /// The squared distance, without the cancellation of a difference of norms.
    pub fn length<L>(from: Scaled, to: Scaled) -> f32 {
        sum_terms::<L, 1, _, _>(from.0, to.0, |a, b| [(to.1 * b as f32 - from.1 * a as f32).powi(2)])[0]
    }
}

dispatch! {
    /// Raises the crowding of each edge past `after` to its length over how far its end is `apart` from that one's.
    pub fn crowd(crowding: &mut [[f32; LANES]], lengths: &[[f32; LANES]], apart: &[[f32; LANES]], after: usize) {
        for group in (after + 1) / LANES..crowding.len() {
            let (old, lengths, apart) = (crowding[group], lengths[group], apart[group]);
            let skipped = (after + 1).saturating_sub(group * LANES) as u32;
            crowding[group] = from_fn(|at| {
                let new = lengths[at] / if apart[at] > f32::MIN_POSITIVE { apart[at] } else { f32::MIN_POSITIVE };
                if (at as u32 >= skipped) & (new > old[at]) { new } else { old[at] }
            });
        }
    }
}

dispatch! {
    /// The squared distances of one row from others, given their codes' products and each one's scale and squared norm.
    pub fn separate(own: [f32; 2], others: [&[[f32; LANES]]; 2], dots: &[[i32; LANES]], apart: &mut [[f32; LANES]]) {
        for (((apart, dots), scales), norms) in apart.iter_mut().zip(dots).zip(others[0]).zip(others[1]) {
            *apart = from_fn(|at| own[1] + norms[at] - 2.0 * own[0] * (scales[at] * dots[at] as f32));
        }
    }
}

/// Moves the even bits to the low half and the odd bits to the high half.
#[inline(always)]
fn unshuffle(mut word: u32) -> u32 {
    for (shift, mask) in [(1, 0x2222_2222), (2, 0x0c0c_0c0c), (4, 0x00f0_00f0), (8, 0x0000_ff00)] {
        let swapped = (word ^ word >> shift) & mask;
        word ^= swapped ^ swapped << shift;
    }
    word
}

dispatch! {
    /// A bit is set where the edge does not rise.
    pub fn encode<L>(from: Scaled, to: Scaled, words: usize) -> Code {
        let mut halves = [0u16; 2 * MAX_WORDS];
        let chunks = from.0.as_chunks::<LANES>().0.iter().zip(to.0.as_chunks::<LANES>().0);
        for (half, (a, b)) in halves[..2 * words].iter_mut().zip(chunks) {
            let mut rise = [0.0; LANES];
            for at in 0..LANES {
                rise[at] = to.1 * b[at] as f32 - from.1 * a[at] as f32;
            }
            *half = L::at_most(&rise, 0.0);
        }
        let mut code = [0; MAX_WORDS];
        for (word, halves) in code.iter_mut().zip(halves.as_chunks::<2>().0) {
            *word = unshuffle(unshuffle(halves[0] as u32 | (halves[1] as u32) << 16));
        }
        code
    }
}

/// Where `edge`'s word number `word` lies among a node's codes.
#[inline]
pub fn word_offset(edge: usize, word: usize, words: usize) -> usize {
    (edge / LANES * words + word) * 64 + edge % LANES * 4
}

/// The way from a node to the query is `point` less `node`, and its squared length is `distance`.
pub struct Residual<'a> {
    pub point: &'a [f32],
    pub node: Scaled<'a>,
    pub distance: f32,
}

dispatch! {
    /// For each edge `e`, estimates `base + weight * |e|^2 - 2 * (e . residual)`.
    pub fn estimate<L>(
        residual: &Residual,
        base: f32,
        weight: f32,
        lengths: &[[u8; 2]],
        codes: &[u8],
        estimates: &mut [f32],
    ) {
        let (width, words) = (residual.point.len(), codes.len() / 4 / lengths.len());
        let bits = width.min(32 * words);
        let step = ((residual.distance / width as f32).sqrt() / STEPS).max(1e-30);
        let (inverse, (node, scale)) = (step.recip(), residual.node);
        let (mut steps, mut sums) = ([[0i8; LANES]; 2 * MAX_WORDS], [0i32; LANES]);
        let chunks = residual.point[..bits].as_chunks::<LANES>().0.iter().zip(node.as_chunks::<LANES>().0);
        for (steps, (point, node)) in steps.iter_mut().zip(chunks) {
            let rounded = L::add(from_fn(|at| (point[at] - scale * node[at] as f32) * inverse), [ROUNDER; LANES]);
            for at in 0..LANES {
                let whole = (rounded[at].to_bits() as i32).wrapping_sub(ROUNDER.to_bits() as i32).clamp(-127, 127);
                steps[at] = whole as i8;
                sums[at] += whole;
            }
        }
        let total: i32 = sums.iter().sum();
        let factor = 2.0 * step * (width as f32).sqrt() / (MEAN_MAGNITUDE * bits as f32);
        let steps = steps.as_flattened().as_chunks::<4>().0.as_chunks::<8>().0;
        let groups = lengths.as_chunks::<LANES>().0.iter().zip(codes.as_chunks::<64>().0.chunks_exact(words));
        for ((lengths, lines), estimates) in groups.zip(estimates.as_chunks_mut::<LANES>().0) {
            // Four running sums hide the latency of the product.
            let mut sums = [L::sums(0); 4];
            for (line, steps) in lines.iter().zip(steps) {
                for bit in 0..8 {
                    sums[bit % 4] = L::add_products(sums[bit % 4], L::plane(line, bit as u32), steps[bit]);
                }
            }
            let sums = [L::totals(sums[0]), L::totals(sums[1]), L::totals(sums[2]), L::totals(sums[3])];
            for at in 0..LANES {
                let falling = sums[0][at] + sums[1][at] + sums[2][at] + sums[3][at];
                let length = unpack_length(lengths[at]).0;
                estimates[at] = base + weight * length - factor * length.sqrt() * (total - 2 * falling) as f32;
            }
        }
    }
}

dispatch! {
    /// Counts the bits in which `code` differs from each of a node's codes. Their share is the angle over pi.
    pub fn differences(code: &[u32], codes: &[u8], counts: &mut [u32]) {
        let groups = codes.as_chunks::<64>().0.chunks_exact(code.len());
        for (lines, counts) in groups.zip(counts.as_chunks_mut::<LANES>().0) {
            *counts = [0; LANES];
            for (line, word) in lines.iter().zip(code) {
                for (count, other) in counts.iter_mut().zip(line.as_chunks::<4>().0) {
                    *count += (u32::from_le_bytes(*other) ^ word).count_ones();
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::int8;
    use crate::testing::on_every_level;

    /// Bell-shaped, as coordinates are after a rotation.
    fn codes(seed: u64, len: usize) -> Vec<i8> {
        let mut rng = fastrand::Rng::with_seed(seed);
        (0..len).map(|_| (0..4).map(|_| rng.i8(-30..=30)).sum()).collect()
    }

    #[test]
    fn codes_estimate_distances_and_angles() {
        for (width, words) in [(16, 1), (304, 8), (304, 10), (1536, 16)] {
            let (node, others) = (codes(1, width), codes(2, 32 * width));
            let others: Vec<&[i8]> = others.chunks(width).collect();
            let (mut lengths, mut stored, mut last) = (Vec::new(), vec![0; 32 * 4 * words], [0; MAX_WORDS]);
            for (edge, other) in others.iter().enumerate() {
                last = on_every_level(|| encode((&node, 0.5), (other, 0.25), words));
                for word in 0..words {
                    stored[word_offset(edge, word, words)..][..4].copy_from_slice(&last[word].to_le_bytes());
                }
                lengths
                    .push(pack_length(on_every_level(|| length((&node, 0.5), (other, 0.25))), edge % 2 == 0));
            }
            let point: Vec<f32> = others[5].iter().map(|value| 0.25 * *value as f32).collect();
            let distance = int8::l2_squared(&point, &node, 0.5);
            let estimates = on_every_level(|| {
                let (residual, mut estimates) =
                    (Residual { point: &point, node: (&node, 0.5), distance }, [0.0; 32]);
                estimate(&residual, distance, 1.0, &lengths, &stored, &mut estimates);
                estimates
            });
            for (estimate, other) in estimates.iter().zip(&others) {
                let error = (estimate - int8::l2_squared(&point, other, 0.25)) / distance;
                assert!(error.abs() < 0.15 + 4.0 / (width.min(32 * words) as f32).sqrt(), "{width}: {error}");
            }
            let counts = on_every_level(|| {
                let mut counts = [0; 32];
                differences(&last[..words], &stored, &mut counts);
                counts
            });
            assert!(counts[31] == 0 && (width == 16 || counts[..31].iter().all(|count| *count > 16)));
        }
    }
}
