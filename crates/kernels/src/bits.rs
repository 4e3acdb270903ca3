//! Distances between bit strings of one length, padded with zeros to whole bytes.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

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

/// [`count_ones`] with the vector instruction for it, which came later than [`crate::Level::Avx512`].
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512vpopcntdq")]
#[inline]
fn count_ones_wide<const N: usize>(
    a: &[u8],
    b: &[u8],
    combine: impl Fn(__m512i, __m512i) -> [__m512i; N],
) -> [u64; N] {
    use zerocopy::transmute;

    assert_eq!(a.len(), b.len());
    let mut counts = [_mm512_setzero_si512(); N];
    let mut add = |a, b| {
        for (count, line) in counts.iter_mut().zip(combine(a, b)) {
            *count = _mm512_add_epi64(*count, _mm512_popcnt_epi64(line));
        }
    };
    let ((a_lines, a_rest), (b_lines, b_rest)) = (a.as_chunks::<64>(), b.as_chunks::<64>());
    for (a, b) in a_lines.iter().zip(b_lines) {
        add(transmute!(*a), transmute!(*b));
    }
    if !a_rest.is_empty() {
        // SAFETY: the mask reads just the bytes of the slice.
        let padded =
            |rest: &[u8]| unsafe { _mm512_maskz_loadu_epi8((1 << rest.len()) - 1, rest.as_ptr().cast()) };
        add(padded(a_rest), padded(b_rest));
    }
    std::array::from_fn(|term| _mm512_reduce_add_epi64(counts[term]) as u64)
}

/// Defines a function around `distance`, a closure that measures two strings with the best instructions.
macro_rules! with_distance {
    (
        [$combine:expr, $combine_wide:expr, |$counts:pat_param| $formula:expr],
        $(#[$meta:meta])* fn $name:ident<$distance:ident>($($arg:ident: $type:ty),*) -> $out:ty $body:block
    ) => {
        $(#[$meta])*
        #[inline]
        pub fn $name($($arg: $type),*) -> $out {
            #[cfg(target_arch = "x86_64")]
            if crate::Level::current() == crate::Level::Avx512 && is_x86_feature_detected!("avx512vpopcntdq") {
                #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vpopcntdq")]
                fn wide($($arg: $type),*) -> $out {
                    let $distance = |a: &[u8], b: &[u8]| {
                        let $counts = count_ones_wide(a, b, $combine_wide);
                        $formula
                    };
                    $body
                }
                // SAFETY: the CPU has these instructions.
                return unsafe { wide($($arg),*) };
            }
            dispatch! {
                fn by_words($($arg: $type),*) -> $out {
                    let $distance = |a: &[u8], b: &[u8]| {
                        let $counts = count_ones(a, b, $combine);
                        $formula
                    };
                    $body
                }
            }
            by_words($($arg),*)
        }
    };
}

macro_rules! distance {
    ($(#[$meta:meta])* $name:ident, $each:ident, $how:tt) => {
        with_distance!($how, $(#[$meta])* fn $name<distance>(a: &[u8], b: &[u8]) -> f64 { distance(a, b) });
        with_distance!(
            $how,
            /// The distance to the string that ends each of `records`, which are `stride` bytes long.
            fn $each<distance>(a: &[u8], records: &[u8], stride: usize, distances: &mut [f32]) -> () {
                for (record, slot) in records.chunks_exact(stride).zip(distances) {
                    *slot = distance(a, &record[stride - a.len()..]) as f32;
                }
            }
        );
    };
}

distance!(
    hamming,
    hamming_each,
    [|a, b| [a ^ b], |a, b| [_mm512_xor_si512(a, b)], |[differing]| differing as f64]
);
distance!(
    /// 1 if the strings share no set bit, even when both are all zeros.
    jaccard,
    jaccard_each,
    [
        |a, b| [a & b, a | b],
        |a, b| [_mm512_and_si512(a, b), _mm512_or_si512(a, b)],
        |[both, either]| 1.0 - both as f64 / either.max(1) as f64
    ]
);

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
            let records = [&[7][..], &b, &[9], &a].concat();
            let each = |measure: fn(&[u8], &[u8], usize, &mut [f32])| {
                on_every_level(|| {
                    let mut distances = [0.0; 2];
                    measure(&a, &records, len + 1, &mut distances);
                    distances
                })
            };
            assert_eq!(each(hamming_each), [hamming(&a, &b) as f32, 0.0]);
            assert_eq!(each(jaccard_each), [jaccard(&a, &b) as f32, 0.0]);
        }
        assert_eq!(jaccard(&[0], &[0]), 1.0);
    }
}
