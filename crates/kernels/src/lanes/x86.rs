use super::{Lanes, Line};
use std::arch::x86_64::*;
use zerocopy::transmute;

pub struct Avx512;
pub struct Avx2;

impl Lanes for Avx512 {
    const TILE: (usize, usize) = (6, 4);
    const LINE_OFFSET: i32 = 128;
    type Sums = __m512i;
    type Rows = __m512i;

    #[inline(always)]
    fn sums(start: i32) -> __m512i {
        transmute!([start; 16])
    }

    #[inline(always)]
    fn rows(line: &Line) -> __m512i {
        transmute!(*line)
    }

    #[inline(always)]
    fn plane(line: &Line, bit: u32) -> __m512i {
        // SAFETY: the CPU supports this level.
        unsafe {
            _mm512_and_si512(_mm512_srlv_epi32(transmute!(*line), transmute!([bit; 16])), _mm512_set1_epi8(1))
        }
    }

    #[inline(always)]
    fn add_products(sums: __m512i, rows: __m512i, query: [i8; 4]) -> __m512i {
        // SAFETY: the CPU supports this level (see the parent module).
        unsafe { _mm512_dpbusd_epi32(sums, rows, _mm512_set1_epi32(transmute!(query))) }
    }

    #[inline(always)]
    fn totals(sums: __m512i) -> [i32; 16] {
        transmute!(sums)
    }

    #[inline(always)]
    fn at_most(scores: &[f32; 16], limit: f32) -> u16 {
        // SAFETY: the CPU supports this level.
        unsafe { _mm512_cmp_ps_mask::<_CMP_LE_OQ>(transmute!(*scores), _mm512_set1_ps(limit)) }
    }

    #[inline(always)]
    fn compress(values: &[u32; 16], mask: u16, packed: &mut [u32; 16]) {
        // SAFETY: the CPU supports this level.
        *packed = transmute!(unsafe { _mm512_maskz_compress_epi32(mask, transmute!(*values)) });
    }

    #[inline(always)]
    fn look_up(codes: &[[u8; 64]], tables: &[[u8; 64]]) -> [[u16; 16]; 2] {
        // SAFETY: the CPU supports this level.
        unsafe {
            let nibble = _mm512_set1_epi8(15);
            let (mut both, mut odd) = (_mm512_setzero_si512(), _mm512_setzero_si512());
            for (codes, tables) in codes.iter().zip(tables) {
                let (codes, tables): (__m512i, __m512i) = (transmute!(*codes), transmute!(*tables));
                let low_tables = _mm512_shuffle_i32x4::<0b10_10_00_00>(tables, tables);
                let high_tables = _mm512_shuffle_i32x4::<0b11_11_01_01>(tables, tables);
                let entries = _mm512_add_epi8(
                    _mm512_shuffle_epi8(low_tables, _mm512_and_si512(codes, nibble)),
                    _mm512_shuffle_epi8(high_tables, _mm512_and_si512(_mm512_srli_epi16::<4>(codes), nibble)),
                );
                both = _mm512_add_epi16(both, entries);
                odd = _mm512_add_epi16(odd, _mm512_srli_epi16::<8>(entries));
            }
            let ([both, both_high], [odd, odd_high]): ([__m256i; 2], [__m256i; 2]) =
                (transmute!(both), transmute!(odd));
            split_bytes(_mm256_add_epi16(both, both_high), _mm256_add_epi16(odd, odd_high))
        }
    }

    #[inline(always)]
    fn transpose(row: impl Fn(usize) -> [u8; 16]) -> [Line; 4] {
        // SAFETY: the CPU supports this level.
        unsafe {
            let mut fours = [_mm512_setzero_si512(); 4];
            for (at, four) in fours.iter_mut().enumerate() {
                *four = _mm512_castsi128_si512(transmute!(row(at)));
                *four = _mm512_inserti32x4::<1>(*four, transmute!(row(at + 4)));
                *four = _mm512_inserti32x4::<2>(*four, transmute!(row(at + 8)));
                *four = _mm512_inserti32x4::<3>(*four, transmute!(row(at + 12)));
            }
            let [a, b, c, d] = fours;
            let (low, high) = (_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
            let (next_low, next_high) = (_mm512_unpacklo_epi32(c, d), _mm512_unpackhi_epi32(c, d));
            transmute!([
                _mm512_unpacklo_epi64(low, next_low),
                _mm512_unpackhi_epi64(low, next_low),
                _mm512_unpacklo_epi64(high, next_high),
                _mm512_unpackhi_epi64(high, next_high),
            ])
        }
    }

    #[inline(always)]
    fn add(a: [f32; 16], b: [f32; 16]) -> [f32; 16] {
        // SAFETY: the CPU supports this level.
        transmute!(unsafe { _mm512_add_ps(transmute!(a), transmute!(b)) })
    }

    #[inline(always)]
    fn min(a: [f32; 16], b: [f32; 16]) -> [f32; 16] {
        // SAFETY: the CPU supports this level.
        transmute!(unsafe { _mm512_min_ps(transmute!(a), transmute!(b)) })
    }

    #[inline(always)]
    fn add_across(values: [f32; 16]) -> f32 {
        // SAFETY: the CPU supports this level.
        unsafe {
            let values: __m512 = transmute!(values);
            add_across_eight(_mm256_add_ps(
                _mm512_castps512_ps256(values),
                _mm512_extractf32x8_ps::<1>(values),
            ))
        }
    }
}

impl Lanes for Avx2 {
    const TILE: (usize, usize) = (4, 1);
    type Sums = [__m256i; 2];
    type Rows = [__m256i; 2];

    #[inline(always)]
    fn sums(start: i32) -> Self::Sums {
        transmute!([start; 16])
    }

    #[inline(always)]
    fn rows(line: &Line) -> Self::Rows {
        let [low, high]: [__m256i; 2] = transmute!(*line);
        // SAFETY: the CPU supports this level.
        unsafe {
            [_mm256_xor_si256(low, _mm256_set1_epi8(-128)), _mm256_xor_si256(high, _mm256_set1_epi8(-128))]
        }
    }

    #[inline(always)]
    fn plane(line: &Line, bit: u32) -> Self::Rows {
        let ([low, high], bit): ([__m256i; 2], __m256i) = (transmute!(*line), transmute!([bit; 8]));
        // SAFETY: the CPU supports this level.
        unsafe {
            let ones = _mm256_set1_epi8(1);
            [
                _mm256_and_si256(_mm256_srlv_epi32(low, bit), ones),
                _mm256_and_si256(_mm256_srlv_epi32(high, bit), ones),
            ]
        }
    }

    #[inline(always)]
    fn add_products(mut sums: Self::Sums, rows: Self::Rows, query: [i8; 4]) -> Self::Sums {
        // SAFETY: the CPU supports this level.
        unsafe {
            let query = _mm256_set1_epi32(transmute!(query));
            for (sums, rows) in sums.iter_mut().zip(rows) {
                // With the sign moved over to the rows, a pair of products cannot saturate 16 bits.
                let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(query), _mm256_sign_epi8(rows, query));
                *sums = _mm256_add_epi32(*sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
            }
        }
        sums
    }

    #[inline(always)]
    fn totals(sums: Self::Sums) -> [i32; 16] {
        transmute!(sums)
    }

    #[inline(always)]
    fn at_most(scores: &[f32; 16], limit: f32) -> u16 {
        let [low, high]: [__m256; 2] = transmute!(*scores);
        // SAFETY: the CPU supports this level.
        unsafe {
            let low = _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_LE_OQ>(low, _mm256_set1_ps(limit)));
            let high = _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_LE_OQ>(high, _mm256_set1_ps(limit)));
            (low | high << 8) as u16
        }
    }

    #[inline(always)]
    fn look_up(codes: &[[u8; 64]], tables: &[[u8; 64]]) -> [[u16; 16]; 2] {
        let (columns, tables) =
            (codes.as_flattened().as_chunks::<32>().0, tables.as_flattened().as_chunks::<32>().0);
        // SAFETY: the CPU supports this level.
        unsafe {
            let nibble = _mm256_set1_epi8(15);
            let (mut both, mut odd) = (_mm256_setzero_si256(), _mm256_setzero_si256());
            for (codes, tables) in columns.iter().zip(tables) {
                let (codes, [low, high]): (__m256i, [__m128i; 2]) = (transmute!(*codes), transmute!(*tables));
                let high_codes = _mm256_and_si256(_mm256_srli_epi16::<4>(codes), nibble);
                let entries = _mm256_add_epi8(
                    _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(low), _mm256_and_si256(codes, nibble)),
                    _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(high), high_codes),
                );
                both = _mm256_add_epi16(both, entries);
                odd = _mm256_add_epi16(odd, _mm256_srli_epi16::<8>(entries));
            }
            split_bytes(both, odd)
        }
    }

    #[inline(always)]
    fn add(a: [f32; 16], b: [f32; 16]) -> [f32; 16] {
        let (a, b): ([__m256; 2], [__m256; 2]) = (transmute!(a), transmute!(b));
        // SAFETY: the CPU supports this level.
        transmute!(unsafe { [_mm256_add_ps(a[0], b[0]), _mm256_add_ps(a[1], b[1])] })
    }

    #[inline(always)]
    fn min(a: [f32; 16], b: [f32; 16]) -> [f32; 16] {
        let (a, b): ([__m256; 2], [__m256; 2]) = (transmute!(a), transmute!(b));
        // SAFETY: the CPU supports this level.
        transmute!(unsafe { [_mm256_min_ps(a[0], b[0]), _mm256_min_ps(a[1], b[1])] })
    }

    #[inline(always)]
    fn add_across(values: [f32; 16]) -> f32 {
        let [low, high]: [__m256; 2] = transmute!(values);
        // SAFETY: the CPU supports this level.
        unsafe { add_across_eight(_mm256_add_ps(low, high)) }
    }
}

/// Recovers the sums of the even bytes from sums of whole words and of their odd bytes.
#[inline]
#[target_feature(enable = "avx2")]
fn split_bytes(both: __m256i, odd: __m256i) -> [[u16; 16]; 2] {
    transmute!([_mm256_sub_epi16(both, _mm256_slli_epi16::<8>(odd)), odd])
}

#[inline]
#[target_feature(enable = "avx2")]
fn add_across_eight(values: __m256) -> f32 {
    let four = _mm_add_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps::<1>(values));
    let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
}
