//! Distances between bit strings of one length, padded with zeros to whole bytes.

/// Counts the ones in each of the `N` combinations of the two strings.
#[inline(always)]
fn count_ones<const N: usize>(a: &[u8], b: &[u8], combine: impl Fn(u64, u64) -> [u64; N]) -> [u64; N] {
    assert_eq!(a.len(), b.len());
    let mut counts = [0; N];
    let mut add = |a, b| {
        for (count, word) in counts.iter_mut().zip(combine(a, b)) {
            *count += u64::from(word.count_ones());
        }
    };
    let ((a_words, a_rest), (b_words, b_rest)) = (a.as_chunks(), b.as_chunks());
    for (a, b) in a_words.iter().zip(b_words) {
        add(u64::from_ne_bytes(*a), u64::from_ne_bytes(*b));
    }
    for (a, b) in a_rest.iter().zip(b_rest) {
        add((*a).into(), (*b).into());
    }
    counts
}

dispatch! {
    pub fn hamming(a: &[u8], b: &[u8]) -> f64 {
        count_ones(a, b, |a, b| [a ^ b])[0] as f64
    }
}

dispatch! {
    /// 1 if the strings share no set bit, even when both are all zeros.
    pub fn jaccard(a: &[u8], b: &[u8]) -> f64 {
        let [both, either] = count_ones(a, b, |a, b| [a & b, a | b]);
        1.0 - both as f64 / either.max(1) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::on_every_level;

    #[test]
    fn match_counting_bit_by_bit() {
        let mut rng = fastrand::Rng::with_seed(1);
        for len in (2..80).chain([192, 2001]) {
            let [a, b] = [(); 2].map(|()| (0..len).map(|_| rng.u8(..)).collect::<Vec<_>>());
            let count = |test: fn(u8, u8) -> bool| {
                (0..len * 8).filter(|at| test(a[at / 8] >> (at % 8) & 1, b[at / 8] >> (at % 8) & 1)).count()
                    as f64
            };
            assert_eq!(on_every_level(|| hamming(&a, &b)), count(|a, b| a != b));
            assert_eq!(
                on_every_level(|| jaccard(&a, &b)),
                1.0 - count(|a, b| a + b == 2) / count(|a, b| a + b > 0)
            );
        }
        assert_eq!(jaccard(&[0], &[0]), 1.0);
    }
}
