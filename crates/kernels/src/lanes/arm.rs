use super::{Lanes, Line};
use std::arch::aarch64::*;
use zerocopy::transmute;

pub struct Neon;

/// The dot product instruction has no stable intrinsic.
#[inline]
#[target_feature(enable = "dotprod")]
fn signed_dot(mut sums: int32x4_t, rows: int8x16_t, query: int8x16_t) -> int32x4_t {
    // SAFETY: the instruction works on registers alone.
    unsafe {
        std::arch::asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sums, in(vreg) rows, in(vreg) query,
            options(pure, nomem, nostack),
        );
    }
    sums
}

impl Lanes for Neon {
    const TILE: (usize, usize) = (6, 1);
    type Sums = [int32x4_t; 4];
    type Rows = [int8x16_t; 4];

    #[inline(always)]
    fn sums(start: i32) -> Self::Sums {
        transmute!([start; 16])
    }

    #[inline(always)]
    fn rows(line: &Line) -> Self::Rows {
        let rows: Self::Rows = transmute!(*line);
        // SAFETY: the CPU supports this level (see the parent module).
        rows.map(|rows| unsafe { veorq_s8(rows, vdupq_n_s8(-128)) })
    }

    #[inline(always)]
    fn plane(line: &Line, bit: u32) -> Self::Rows {
        let rows: Self::Rows = transmute!(*line);
        // SAFETY: the CPU supports this level.
        rows.map(|rows| unsafe { vandq_s8(vshlq_s8(rows, vdupq_n_s8(-(bit as i8))), vdupq_n_s8(1)) })
    }

    #[inline(always)]
    fn add_products(mut sums: Self::Sums, rows: Self::Rows, query: [i8; 4]) -> Self::Sums {
        for (sums, rows) in sums.iter_mut().zip(rows) {
            // SAFETY: the CPU supports this level.
            *sums = unsafe { signed_dot(*sums, rows, vreinterpretq_s8_s32(vdupq_n_s32(transmute!(query)))) };
        }
        sums
    }

    #[inline(always)]
    fn totals(sums: Self::Sums) -> [i32; 16] {
        transmute!(sums)
    }

    #[inline(always)]
    fn at_most(scores: &[f32; 16], limit: f32) -> u16 {
        let scores: [float32x4_t; 4] = transmute!(*scores);
        let bits: [uint32x4_t; 4] = transmute!(std::array::from_fn::<u32, 16, _>(|at| 1 << at));
        // SAFETY: the CPU supports this level.
        unsafe {
            let mut mask = vdupq_n_u32(0);
            for (scores, bits) in scores.into_iter().zip(bits) {
                mask = vorrq_u32(mask, vandq_u32(vcleq_f32(scores, vdupq_n_f32(limit)), bits));
            }
            vaddvq_u32(mask) as u16
        }
    }

    #[inline(always)]
    fn look_up(codes: &[[u8; 64]], tables: &[[u8; 64]]) -> [[u16; 16]; 2] {
        let (columns, tables) =
            (codes.as_flattened().as_chunks::<32>().0, tables.as_flattened().as_chunks::<32>().0);
        // SAFETY: the CPU supports this level.
        unsafe {
            let (mut even, mut odd) = ([vdupq_n_u16(0); 2], [vdupq_n_u16(0); 2]);
            for (codes, tables) in columns.iter().zip(tables) {
                let (codes, [low, high]): ([uint8x16_t; 2], [uint8x16_t; 2]) =
                    (transmute!(*codes), transmute!(*tables));
                for half in 0..2 {
                    let entries = vreinterpretq_u16_u8(vaddq_u8(
                        vqtbl1q_u8(low, vandq_u8(codes[half], vdupq_n_u8(15))),
                        vqtbl1q_u8(high, vshrq_n_u8::<4>(codes[half])),
                    ));
                    even[half] = vaddq_u16(even[half], vandq_u16(entries, vdupq_n_u16(255)));
                    odd[half] = vsraq_n_u16::<8>(odd[half], entries);
                }
            }
            transmute!([even, odd])
        }
    }
}
