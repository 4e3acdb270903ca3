//! Conversion between half and single precision, for finite values.

use half::f16;
use std::mem::MaybeUninit;

/// Finite values only, in operations that any instruction set can vectorize.
#[inline(always)]
fn widen_one(half: f16) -> f32 {
    const EXPONENT_GAP: f32 = (1u128 << 112) as f32;
    let bits = u32::from(half.to_bits());
    f32::from_bits((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * EXPONENT_GAP
}

trait Convert {
    #[inline(always)]
    fn widen(halves: [f16; 8]) -> [f32; 8] {
        halves.map(widen_one)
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
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};
    use zerocopy::transmute;

    macro_rules! with_f16c {
        ($($level:ty),*) => {$(
            impl Convert for $level {
                #[inline(always)]
                fn widen(halves: [f16; 8]) -> [f32; 8] {
                    // SAFETY: this level includes F16C.
                    transmute!(unsafe { _mm256_cvtph_ps(transmute!(halves)) })
                }

                #[inline(always)]
                fn narrow(floats: [f32; 8]) -> [f16; 8] {
                    // SAFETY: as above.
                    transmute!(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(transmute!(floats)) })
                }
            }
        )*};
    }

    with_f16c!(Avx2, Avx512);
}

dispatch! {
    /// Writes every element of `floats`.
    pub fn widen<L>(halves: &[f16], floats: &mut [MaybeUninit<f32>]) {
        assert_eq!(halves.len(), floats.len());
        let ((halves, last_halves), (floats, last_floats)) = (halves.as_chunks(), floats.as_chunks_mut::<8>());
        for (halves, floats) in halves.iter().zip(floats) {
            floats.write_copy_of_slice(&L::widen(*halves));
        }
        for (half, float) in last_halves.iter().zip(last_floats) {
            float.write(widen_one(*half));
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{floats, on_every_level};

    #[test]
    fn widens_every_finite_half() {
        let halves: Vec<f16> = (0..=u16::MAX).map(f16::from_bits).filter(|half| half.is_finite()).collect();
        for halves in [&halves[..], &halves[1..]] {
            let widened = on_every_level(|| {
                let mut floats = vec![MaybeUninit::new(f32::NAN); halves.len()];
                widen(halves, &mut floats);
                // SAFETY: they began initialized.
                floats.iter().map(|float| unsafe { float.assume_init() }.to_bits()).collect::<Vec<_>>()
            });
            assert!(widened.into_iter().eq(halves.iter().map(|half| half.to_f32_const().to_bits())));
        }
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
