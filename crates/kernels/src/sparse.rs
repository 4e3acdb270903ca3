//! Distances between sparse vectors, summed in `f64`. Swapping the arguments gives the same bits.

use std::array::from_fn;

/// The ascending indices of the non-zero coordinates, and their values.
pub type Entries<'a> = (&'a [u32], &'a [f32]);

const BLOCK: usize = 8;

/// Sums the `N` terms of every coordinate where either vector is non-zero.
///
/// Each entry of the shorter vector is compared with a whole block of the longer, so that there is one
/// unpredictable branch for a block where a merge has one for an entry.
#[inline(always)]
fn sum_terms<const N: usize>(a: Entries, b: Entries, terms: impl Fn(f64, f64) -> [f64; N]) -> [f64; N] {
    assert!(a.0.len() == a.1.len() && b.0.len() == b.1.len());
    let (short, long) = if (a.0.len(), a.0) <= (b.0.len(), b.0) { (a, b) } else { (b, a) };
    let mut sums = Sums { short, next: 0, of_long: [[0.0; BLOCK]; N], of_unmatched: [0.0; N] };
    let ((indices, last_indices), (values, last_values)) = (long.0.as_chunks(), long.1.as_chunks());
    for (indices, values) in indices.iter().zip(values) {
        sums.add_block(indices, values, &terms);
    }
    // Its padding lies past every index, so the last block uses up the shorter vector.
    let indices = from_fn(|lane| last_indices.get(lane).copied().unwrap_or(u32::MAX));
    sums.add_block(&indices, &from_fn(|lane| last_values.get(lane).copied().unwrap_or(0.0)), &terms);
    from_fn(|term| {
        let four: [f64; 4] = from_fn(|lane| sums.of_long[term][lane] + sums.of_long[term][lane + 4]);
        (four[0] + four[2]) + (four[1] + four[3]) + sums.of_unmatched[term]
    })
}

struct Sums<'a, const N: usize> {
    short: Entries<'a>,
    next: usize,
    of_long: [[f64; BLOCK]; N],
    of_unmatched: [f64; N],
}

impl<const N: usize> Sums<'_, N> {
    #[inline(always)]
    fn add_block(
        &mut self,
        indices: &[u32; BLOCK],
        values: &[f32; BLOCK],
        terms: &impl Fn(f64, f64) -> [f64; N],
    ) {
        let mut partners = [0u32; BLOCK];
        while let Some(&index) = self.short.0.get(self.next).filter(|index| **index <= indices[BLOCK - 1]) {
            let value = self.short.1[self.next].to_bits();
            let mut matched = 0;
            for lane in 0..BLOCK {
                let partner = if indices[lane] == index { value } else { 0 };
                partners[lane] |= partner;
                matched |= partner;
            }
            for (sum, term) in
                self.of_unmatched.iter_mut().zip(terms(f32::from_bits(value ^ matched).into(), 0.0))
            {
                *sum += term;
            }
            self.next += 1;
        }
        for (term, sums) in self.of_long.iter_mut().enumerate() {
            for lane in 0..BLOCK {
                sums[lane] += terms(f32::from_bits(partners[lane]).into(), values[lane].into())[term];
            }
        }
    }
}

dispatch! {
    pub fn l2_squared(a: Entries, b: Entries) -> f64 {
        sum_terms(a, b, |a, b| [(a - b) * (a - b)])[0]
    }
}

dispatch! {
    pub fn dot(a: Entries, b: Entries) -> f64 {
        sum_terms(a, b, |a, b| [a * b])[0]
    }
}

dispatch! {
    pub fn l1(a: Entries, b: Entries) -> f64 {
        sum_terms(a, b, |a, b| [(a - b).abs()])[0]
    }
}

dispatch! {
    /// NaN if either vector is zero.
    pub fn cosine_distance(a: Entries, b: Entries) -> f64 {
        let [product, a_squared, b_squared] = sum_terms(a, b, |a, b| [a * b, a * a, b * b]);
        1.0 - (product / (a_squared * b_squared).sqrt()).clamp(-1.0, 1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::exact;
    use crate::testing::{assert_close, floats, on_every_level};

    #[test]
    fn match_the_dense_distances_in_either_order() {
        type Pair = (fn(Entries, Entries) -> f64, fn(&[f32], &[f32]) -> f64);
        let pairs: [Pair; 4] = [
            (l2_squared, exact::l2_squared),
            (dot, exact::dot),
            (l1, exact::l1),
            (cosine_distance, exact::cosine_distance),
        ];
        let mut rng = fastrand::Rng::with_seed(1);
        for seed in 0..500 {
            let len = rng.usize(1..120);
            let [(a, a_indices, a_values), (b, b_indices, b_values)] = [seed, seed + 1000].map(|seed| {
                let (mut dense, kept) = (floats(seed, len), rng.f32() * 1.2);
                dense.iter_mut().for_each(|value| *value *= f32::from(rng.f32() < kept));
                let (indices, values): (Vec<u32>, Vec<f32>) =
                    (0..).zip(&dense).filter(|entry| *entry.1 != 0.0).unzip();
                (dense, indices, values)
            });
            let (x, y) = ((&a_indices[..], &a_values[..]), (&b_indices[..], &b_values[..]));
            for (sparse, dense) in pairs {
                if dense(&a, &b).is_nan() {
                    assert!(sparse(x, y).is_nan());
                } else {
                    assert_close(on_every_level(|| sparse(x, y)), dense(&a, &b));
                    assert_eq!(sparse(x, y), sparse(y, x));
                }
            }
        }
    }
}
