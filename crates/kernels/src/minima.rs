//! MinHash's inner loop. Stored signatures depend on its every bit.

dispatch! {
    /// Lowers each minimum to the least image of `hashes` under the map of its multiplier.
    pub fn lower(minima: &mut [u32], multipliers: &[u32], hashes: &[u64]) {
        for &hash in hashes {
            let (low, high) = (hash as u32, (hash >> 32) as u32);
            for (minimum, multiplier) in minima.iter_mut().zip(multipliers) {
                *minimum = multiplier.wrapping_mul(low).wrapping_add(high).min(*minimum);
            }
        }
    }
}
