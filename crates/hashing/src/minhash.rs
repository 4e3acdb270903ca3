//! MinHash (Broder): two sets' signatures agree at each place with a chance of their Jaccard similarity.

use vector_ann_kernels::{minima, rotation::mix};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};
use zerocopy::IntoBytes;

pub const MAX_HASHES: usize = 4096;

const SEED: u64 = u64::from_be_bytes(*b"min_hash");
const BATCH: usize = 256;

/// `None` for the empty set. A shorter signature is a prefix of a longer one.
pub fn signature(elements: impl Iterator<Item = impl AsRef<[u8]>>, hashes: usize) -> Option<Vec<u32>> {
    let mut elements = elements.map(|element| xxh3_64(element.as_ref())).peekable();
    elements.peek()?;
    // Whole vectors are quicker than a scalar tail.
    let padded = hashes.next_multiple_of(64);
    let multipliers: Vec<u32> = (0..padded as u64).map(|at| mix(SEED, at) as u32 | 1).collect();
    let (mut signature, mut batch) = (vec![u32::MAX; padded], Vec::with_capacity(BATCH));
    while elements.peek().is_some() {
        batch.clear();
        batch.extend(elements.by_ref().take(BATCH));
        minima::lower(&mut signature, &multipliers, &batch);
    }
    signature.truncate(hashes);
    Some(signature)
}

/// The signatures have one length, which is not zero.
pub fn similarity(a: &[u32], b: &[u32]) -> f64 {
    f64::from(a.iter().zip(b).map(|(a, b)| u32::from(a == b)).sum::<u32>()) / a.len() as f64
}

/// A key for each of `bands` equal parts, from 1 to the signature's length. A remainder is not used.
pub fn keys(signature: &[u32], bands: usize) -> Vec<u64> {
    let parts = signature.chunks_exact(signature.len() / bands).zip(0..bands as u64);
    parts.map(|(part, band)| xxh3_64_with_seed(part.as_bytes(), mix(SEED, band))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_rate, on_every_level};
    use std::ops::Range;

    fn of(numbers: Range<usize>, hashes: usize) -> Vec<u32> {
        signature(numbers.map(|number| number.to_string()), hashes).unwrap()
    }

    #[test]
    fn signatures_and_keys_never_change() {
        on_every_level(|| {
            assert_eq!(of(0..3, 3), [2174678542, 1581946010, 79982198]);
            assert_eq!(keys(&of(0..1000, 333), 2), [12266616646163639462, 8067420681818656162]);
        });
    }

    #[test]
    fn collisions_follow_the_formula() {
        for (len, shift, rows, bands) in [(2, 1, 2, 4), (9, 1, 8, 4), (30, 10, 4, 16), (90, 10, 6, 10)] {
            let jaccard = (len - shift) as f64 / (len + shift) as f64;
            let (pairs, hashes, mut agreements, mut collisions) = (1000, rows * bands, 0.0, 0);
            for start in (0..pairs).map(|pair| pair * 1000) {
                let (a, b) = (of(start..start + len, hashes), of(start + shift..start + shift + len, hashes));
                agreements += similarity(&a, &b) * hashes as f64;
                collisions += usize::from(keys(&a, bands).iter().any(|key| keys(&b, bands).contains(key)));
            }
            assert_rate(agreements.round() as usize, pairs * hashes, jaccard);
            assert_rate(collisions, pairs, 1.0 - (1.0 - jaccard.powi(rows as i32)).powi(bands as i32));
        }
    }

    #[test]
    fn a_union_has_the_least_of_its_parts() {
        let least = of(0..BATCH, 70).into_iter().zip(of(BATCH..700, 70)).map(|(a, b)| a.min(b));
        assert_eq!(of(0..700, 200)[..70], least.collect::<Vec<_>>());
    }
}
