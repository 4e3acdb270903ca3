//! Half-precision vectors of finite values. Their distances have the same bits as [`crate::exact`]
//! gives for the widened values.

use crate::lanes::Lanes;
use half::f16;
use std::mem::MaybeUninit;

trait Convert {
    /// In operations that any instruction set can vectorize.
    #[inline(always)]
    fn widen_one(half: f16) -> f32 {
        const EXPONENT_GAP: f32 = (1u128 << 112) as f32;
        let bits = u32::from(half.to_bits());
        f32::from_bits((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * EXPONENT_GAP
    }

    #[inline(always)]
    fn widen(halves: [f16; 16]) -> [f32; 16] {
        halves.map(Self::widen_one)
    }

    /// Fewer than 16, padded with zeros.
    #[inline(always)]
    fn widen_few(halves: &[f16]) -> [f32; 16] {
        let mut padded = [f16::ZERO; 16];
        padded[..halves.len()].copy_from_slice(halves);
        Self::widen(padded)
    }

    #[inline(always)]
    fn narrow(floats: [f32; 8]) -> [f16; 8] {
        floats.map(f16::from_f32)
    }
}

impl Convert for crate::lanes::Scalar {}
#[cfg(target_arch = "aarch64")]
impl Convert for crate::lanes::arm::Neon {}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::{Convert, f16};
    use crate::lanes::x86::{Avx2, Avx512};
    use std::arch::x86_64::*;
    use zerocopy::transmute;

    impl Convert for Avx2 {
        #[inline(always)]
        fn widen_one(half: f16) -> f32 {
            // SAFETY: this level includes F16C.
            unsafe { _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(half.to_bits().into()))) }
        }

        #[inline(always)]
        fn widen(halves: [f16; 16]) -> [f32; 16] {
            let [low, high]: [__m128i; 2] = transmute!(halves);
            // SAFETY: this level includes F16C.
            transmute!(unsafe { [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)] })
        }

        #[inline(always)]
        fn narrow(floats: [f32; 8]) -> [f16; 8] {
            // SAFETY: as above.
            transmute!(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(transmute!(floats)) })
        }
    }

    impl Convert for Avx512 {
        #[inline(always)]
        fn widen_one(half: f16) -> f32 {
            Avx2::widen_one(half)
        }

        #[inline(always)]
        fn widen(halves: [f16; 16]) -> [f32; 16] {
            // SAFETY: this level includes AVX-512F.
            transmute!(unsafe { _mm512_cvtph_ps(transmute!(halves)) })
        }

        #[inline(always)]
        fn widen_few(halves: &[f16]) -> [f32; 16] {
            let mask = (1 << halves.len().min(15)) - 1;
            // SAFETY: this level includes AVX-512BW and VL, and the mask reads only within the slice.
            transmute!(unsafe { _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(mask, halves.as_ptr().cast())) })
        }

        #[inline(always)]
        fn narrow(floats: [f32; 8]) -> [f16; 8] {
            Avx2::narrow(floats)
        }
    }
}

dispatch! {
    /// Writes every element of `floats`, whose length is rounded up to a multiple of 16: a vector load that
    /// follows several small stores has to wait for them.
    pub fn widen<L>(halves: &[f16], floats: &mut [MaybeUninit<f32>]) {
        assert_eq!(halves.len().next_multiple_of(16), floats.len());
        let ((halves, rest), floats) = (halves.as_chunks(), floats.as_chunks_mut::<16>().0);
        for (halves, floats) in halves.iter().zip(&mut *floats) {
            floats.write_copy_of_slice(&L::widen(*halves));
        }
        if let Some(last) = floats.get_mut(halves.len()) {
            last.write_copy_of_slice(&L::widen_few(rest));
        }
    }
}

dispatch! {
    /// Rounds to nearest, ties to even.
    pub fn narrow<L>(floats: &[f32], halves: &mut [f16]) {
        assert_eq!(halves.len(), floats.len());
        let ((floats, last_floats), (halves, last_halves)) = (floats.as_chunks(), halves.as_chunks_mut());
        for (floats, halves) in floats.iter().zip(halves) {
            *halves = L::narrow(*floats);
        }
        for (float, half) in last_floats.iter().zip(last_halves) {
            *half = L::narrow([*float; 8])[0];
        }
    }
}

/// Sums each term in the order of [`crate::lanes::sum_terms`]. None overflows or underflows an `f32`.
///
/// A macro, because compilers vectorize named sums but scramble an array of them.
macro_rules! sum_terms {
    ($a:ident, $b:ident => $($sum:ident: $term:expr),*) => {
        assert_eq!($a.len(), $b.len());
        let ((a_blocks, a_rest), (b_blocks, b_rest)) = ($a.as_chunks(), $b.as_chunks());
        let ((a_pairs, a_odd), (b_pairs, b_odd)) = (a_blocks.as_chunks::<2>(), b_blocks.as_chunks::<2>());
        $(let mut $sum = ([0.0; 16], [0.0; 16]);)*
        for (a, b) in a_pairs.iter().zip(b_pairs) {
            let (first, second) = ((L::widen(a[0]), L::widen(b[0])), (L::widen(a[1]), L::widen(b[1])));
            $($sum = (add($sum.0, lanewise(first, $term)), add($sum.1, lanewise(second, $term)));)*
        }
        $(let mut $sum = add($sum.0, $sum.1);)*
        if let (Some(a), Some(b)) = (a_odd.first(), b_odd.first()) {
            let odd = (L::widen(*a), L::widen(*b));
            $($sum = add($sum, lanewise(odd, $term));)*
        }
        $(let mut $sum = L::add_across($sum);)*
        if !a_rest.is_empty() {
            let last = (L::widen_few(a_rest), L::widen_few(b_rest));
            // The padding adds zeros, so four at a time gives the same sum with fewer branches.
            for (a, b) in last.0.as_chunks::<4>().0.iter().zip(last.1.as_chunks::<4>().0).take(a_rest.len().div_ceil(4)) {
                $($sum = lanewise((*a, *b), $term).iter().fold($sum, |sum, term| sum + term);)*
            }
        }
        $(let $sum = f64::from($sum);)*
    };
}

#[inline(always)]
fn lanewise<const N: usize>(
    (mut a, b): ([f32; N], [f32; N]),
    operation: impl Fn(f32, f32) -> f32,
) -> [f32; N] {
    for lane in 0..N {
        a[lane] = operation(a[lane], b[lane]);
    }
    a
}

#[inline(always)]
fn add(a: [f32; 16], b: [f32; 16]) -> [f32; 16] {
    lanewise((a, b), |a, b| a + b)
}

dispatch! {
    pub fn l2_squared<L>(a: &[f16], b: &[f16]) -> f64 {
        sum_terms!(a, b => sum: |a, b| (a - b) * (a - b));
        sum
    }
}

dispatch! {
    pub fn dot<L>(a: &[f16], b: &[f16]) -> f64 {
        sum_terms!(a, b => sum: |a, b| a * b);
        if sum != 0.0 {
            return sum;
        }
        a.iter().zip(b).fold(0.0, |sum, (a, b)| sum + f64::from(L::widen_one(*a) * L::widen_one(*b)))
    }
}

dispatch! {
    pub fn l1<L>(a: &[f16], b: &[f16]) -> f64 {
        sum_terms!(a, b => sum: |a, b| (a - b).abs());
        sum
    }
}

dispatch! {
    /// NaN if either vector is zero.
    pub fn cosine_distance<L>(a: &[f16], b: &[f16]) -> f64 {
        sum_terms!(a, b => product: |a, b| a * b, a_squared: |a, _| a * a, b_squared: |_, b| b * b);
        1.0 - (product / (a_squared * b_squared).sqrt()).clamp(-1.0, 1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::exact;
    use crate::testing::{floats, on_every_level};

    #[test]
    fn widens_every_finite_half() {
        let halves: Vec<f16> = (0..=u16::MAX).map(f16::from_bits).filter(|half| half.is_finite()).collect();
        for halves in [&halves[..], &halves[1..]] {
            let widened = on_every_level(|| {
                let mut floats = vec![MaybeUninit::new(f32::NAN); halves.len().next_multiple_of(16)];
                widen(halves, &mut floats);
                floats.truncate(halves.len());
                // SAFETY: they began initialized.
                floats.iter().map(|float| unsafe { float.assume_init() }.to_bits()).collect::<Vec<_>>()
            });
            assert!(widened.into_iter().eq(halves.iter().map(|half| half.to_f32_const().to_bits())));
        }
    }

    #[test]
    fn distances_are_those_of_the_widened_values() {
        for len in (1..100).chain([300, 1536]) {
            let [a, b] =
                [1, 2].map(|seed| floats(seed, len).into_iter().map(f16::from_f32).collect::<Vec<_>>());
            let [x, y] = [&a, &b].map(|halves| halves.iter().map(|half| half.to_f32()).collect::<Vec<_>>());
            assert_eq!(on_every_level(|| l2_squared(&a, &b)), exact::l2_squared(&x, &y));
            assert_eq!(on_every_level(|| dot(&a, &b)), exact::dot(&x, &y));
            assert_eq!(on_every_level(|| l1(&a, &b)), exact::l1(&x, &y));
            assert_eq!(on_every_level(|| cosine_distance(&a, &b)), exact::cosine_distance(&x, &y));
        }
        let cancelling = [60000.0, 1e-3, -60000.0].map(f16::from_f32);
        assert_eq!(on_every_level(|| dot(&cancelling, &[f16::ONE; 3])), cancelling[1].to_f64());
    }

    #[test]
    fn narrows_to_the_nearest_half() {
        for scale in [1e-7, 1e-4, 1.0, 65519.0] {
            let mut values: Vec<f32> = floats(1, 1001).iter().map(|value| value * scale).collect();
            values.extend([2049.0, 2051.0]);
            let narrowed = on_every_level(|| {
                let mut halves = vec![f16::NAN; values.len()];
                narrow(&values, &mut halves);
                halves
            });
            assert!(narrowed.into_iter().eq(values.into_iter().map(f16::from_f32_const)));
        }
    }
}
