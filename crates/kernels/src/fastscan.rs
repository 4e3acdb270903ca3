//! Scores 32 product codes at a time, with byte shuffles as table look-ups.
//!
//! A block's codes are columns of 32 bytes, one for each two parts. A byte holds one row's two codes.
//! Rows 0 to 15 take the even bytes and rows 16 to 31 the odd ones, so that sums kept in 16-bit words
//! come out in row order.

use crate::lanes::Lanes;
use crate::product::TableScale;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const BLOCK_ROWS: usize = 32;
/// The parts of a code are a multiple of this.
pub const PARTS_STEP: usize = 4;
/// With more parts a sum could overflow.
pub const MAX_PARTS: usize = 512;

/// A row's score is `bias + factor * (its inner product from the tables)`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Terms {
    /// NaN for a row that is not there.
    pub bias: [f32; BLOCK_ROWS],
    pub factor: [f32; BLOCK_ROWS],
}

fn byte_of(row: usize) -> usize {
    row % 16 * 2 + row / 16
}

/// Packs codes two to a byte.
pub fn fuse(codes: &[u8]) -> impl Iterator<Item = u8> {
    codes.as_chunks().0.iter().map(|[low, high]| low | high << 4)
}

pub fn put_row(block: &mut [u8], row: usize, fused: impl Iterator<Item = u8>) {
    for (column, pair) in block.as_chunks_mut::<BLOCK_ROWS>().0.iter_mut().zip(fused) {
        column[byte_of(row)] = pair;
    }
}

/// A row's codes, two to a byte.
pub fn fused_codes(block: &[u8], row: usize) -> impl Iterator<Item = u8> {
    block.as_chunks::<BLOCK_ROWS>().0.iter().map(move |column| column[byte_of(row)])
}

dispatch! {
    /// Fills `scores` and returns a bit for each one that is no more than `limit`.
    pub fn score_block<L>(
        terms: &Terms,
        codes: &[u8],
        tables: &[[u8; 16]],
        scale: TableScale,
        limit: f32,
        scores: &mut [f32; BLOCK_ROWS],
    ) -> u32 {
        finish::<L>(L::look_up(codes.as_chunks().0, tables.as_flattened().as_chunks().0), terms, scale, limit, scores)
    }
}

dispatch! {
    /// As [`score_block`], for the rows' [`fused_codes`] one after another and tables of 256 entries.
    pub fn score_fused<L>(
        terms: &Terms,
        codes: &[u8],
        tables: &[[u8; 256]],
        scale: TableScale,
        limit: f32,
        scores: &mut [f32; BLOCK_ROWS],
    ) -> u32 {
        let mut sums = [[0; 16]; 2];
        for (sum, codes) in sums.as_flattened_mut().iter_mut().zip(codes.chunks_exact(tables.len())) {
            *sum = codes.iter().zip(tables).map(|(code, table)| table[*code as usize] as u16).sum();
        }
        finish::<L>(sums, terms, scale, limit, scores)
    }
}

#[inline(always)]
fn finish<L: Lanes>(
    sums: [[u16; 16]; 2],
    terms: &Terms,
    scale: TableScale,
    limit: f32,
    scores: &mut [f32; BLOCK_ROWS],
) -> u32 {
    for (row, sum) in sums.as_flattened().iter().enumerate() {
        scores[row] = terms.bias[row] + terms.factor[row] * (scale.step * *sum as f32 + scale.start);
    }
    let halves = scores.as_chunks::<16>().0;
    L::at_most(&halves[0], limit) as u32 | (L::at_most(&halves[1], limit) as u32) << 16
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::on_every_level;

    #[test]
    fn scores_are_sums_of_table_entries() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (parts, least) in [(PARTS_STEP, 0), (76, 0), (MAX_PARTS, 125)] {
            let tables: Vec<[u8; 16]> = (0..parts).map(|_| [0; 16].map(|_| rng.u8(least..=126))).collect();
            let rows: Vec<Vec<u8>> =
                (0..BLOCK_ROWS).map(|_| (0..parts).map(|_| rng.u8(..16)).collect()).collect();
            let mut block = vec![0; parts * 16];
            rows.iter().enumerate().for_each(|(at, codes)| put_row(&mut block, at, fuse(codes)));
            let terms = Terms { bias: std::array::from_fn(|row| row as f32), factor: [2.0; BLOCK_ROWS] };
            let scale = TableScale { step: 0.5, start: 1.0 };
            let expected: [f32; BLOCK_ROWS] = std::array::from_fn(|row| {
                let entries = tables.iter().zip(&rows[row]).map(|(table, code)| table[*code as usize] as f32);
                row as f32 + entries.sum::<f32>() + 2.0
            });
            let (scores, mask) = on_every_level(|| {
                let mut scores = [0.0; BLOCK_ROWS];
                let mask = score_block(&terms, &block, &tables, scale, expected[7], &mut scores);
                (scores, mask)
            });
            assert_eq!(scores, expected);
            assert!((0..BLOCK_ROWS).all(|row| (mask >> row & 1 == 1) == (expected[row] <= expected[7])));
            let fused: Vec<u8> = (0..BLOCK_ROWS).flat_map(|row| fused_codes(&block, row)).collect();
            let fuse_tables =
                |[low, high]: &[[u8; 16]; 2]| std::array::from_fn(|code| low[code % 16] + high[code / 16]);
            let short: Vec<[u8; 256]> = tables.as_chunks().0.iter().map(fuse_tables).collect();
            let by_short_tables = on_every_level(|| {
                let mut scores = [0.0; BLOCK_ROWS];
                let mask = score_fused(&terms, &fused, &short, scale, expected[7], &mut scores);
                (scores, mask)
            });
            assert_eq!(by_short_tables, (scores, mask));
        }
    }
}
