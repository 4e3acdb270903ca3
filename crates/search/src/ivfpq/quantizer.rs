//! Product codes of residuals, and the estimates that they give.
//!
//! A row at `c + r` in the list of centroid `c` gets the codeword `w` that is nearest to the direction of
//! `r`. With `factor = |r|² / <w, r>`, the product `factor * <q, w>` estimates `<q, r>` without bias. So
//! `|q - c - r|² ≈ |q - c|² + bias - 2 * factor * <q, w>`, where `bias = |r|² + 2 * factor * <c, w>`, and one
//! table of `<q, w>` serves a query in every list.

use crate::query::Query;
use crate::rows::Row;
use crate::store::BODY_BYTES;
use serde::{Deserialize, Serialize};
use vector_ann_kernels::fastscan::{self, BLOCK_ROWS, PARTS_STEP, Terms};
use vector_ann_kernels::product::{self, BookRow, TableScale};
use vector_ann_kernels::{exact, int8};
use zerocopy::{FromBytes, IntoBytes};

/// With more, a block of codes would not fit in a page.
pub const MAX_CODE_BYTES: u32 = 240;
const DEFAULT_MAX_PARTS: usize = 256;
const MAX_DEPTH: usize = 4;
const TRAINING_ROUNDS: usize = 12;
/// How many coordinates of residuals are enough to train on.
pub const TRAINING_VALUES: usize = 1 << 17;

#[derive(Clone, Serialize, Deserialize)]
pub struct Quantizer {
    parts: u32,
    /// The rotation makes all parts alike, so they share one codebook.
    book: Vec<BookRow>,
    /// The standard deviation of `<q, w>` around what it should be, for a unit `q`.
    distortion: f32,
}

impl Quantizer {
    /// `residuals` holds vectors of `width`; with none, the codebook is a fair guess.
    pub fn train(width: usize, code_bytes: Option<u32>, residuals: &[f32]) -> Quantizer {
        let parts = match (code_bytes, width) {
            (Some(bytes), _) => (2 * bytes as usize).next_multiple_of(PARTS_STEP).min(width),
            (None, ..=48) => width,
            (None, ..=96) => width / 2,
            (None, _) => (width / MAX_DEPTH).min(DEFAULT_MAX_PARTS),
        };
        let depth = (width / parts).min(MAX_DEPTH);
        // Codewords start on an even grid.
        let bits = MAX_DEPTH / depth;
        let level = |word: usize, at: usize| ((word >> (at * bits)) % (1 << bits)) as f32 + 0.5;
        let coordinate = |word, at| (level(word, at) / (1 << bits) as f32 - 0.5) * 4.0 + word as f32 * 1e-3;
        let book = (0..depth).map(|at| std::array::from_fn(|word| coordinate(word, at))).collect();
        let mut quantizer = Quantizer { parts: parts as u32, book, distortion: 1.0 };

        let mut directions = residuals.to_vec();
        directions.chunks_exact_mut(width).for_each(|residual| _ = standardize(residual));
        let directions: Vec<_> =
            directions.chunks_exact(width).filter(|unit| exact::dot(unit, unit) > 0.0).collect();
        for _ in 0..if directions.is_empty() { 0 } else { TRAINING_ROUNDS } {
            quantizer.improve(&directions);
        }
        quantizer
    }

    /// One round of Lloyd's algorithm, which also measures the distortion.
    fn improve(&mut self, directions: &[&[f32]]) {
        let (parts, mut codes) = (self.parts(), vec![0; self.parts()]);
        // Each codeword counts itself once, so that none is left without members.
        let (mut sums, mut counts, mut stray) = (self.book.clone(), [1.0f32; 16], 0.0);
        for direction in directions {
            product::encode(direction, &self.book, &mut codes);
            let mut length_squared = 0.0;
            for ((sums, row), values) in sums.iter_mut().zip(&self.book).zip(direction.chunks_exact(parts)) {
                for (code, value) in codes.iter().zip(values) {
                    sums[*code as usize] += value;
                    length_squared += row[*code as usize].powi(2);
                }
            }
            codes.iter().for_each(|code| counts[*code as usize] += 1.0);
            let width = direction.len() as f32;
            stray += (length_squared - product::dot(direction, &self.book, &codes).powi(2) / width) / width;
        }
        self.book = sums.iter().map(|sums| std::array::from_fn(|word| sums[word] / counts[word])).collect();
        // The floor is for rows unlike the few that a small or degenerate sample held.
        let floor = [0.09, 0.28, 0.4, 0.4][self.book.len() - 1]
            * ((parts * self.book.len()) as f32 / directions[0].len() as f32).sqrt();
        self.distortion = (stray / directions.len() as f32).max(0.0).sqrt().max(floor);
    }

    pub fn suits(&self, width: usize) -> bool {
        (1..=2 * MAX_CODE_BYTES).contains(&self.parts)
            && self.parts().is_multiple_of(PARTS_STEP)
            && (1..=MAX_DEPTH).contains(&self.book.len())
            && self.parts() * self.book.len() <= width
    }

    pub fn parts(&self) -> usize {
        self.parts as usize
    }

    /// A block is its [`Terms`] and then its codes.
    pub fn block_bytes(&self) -> usize {
        size_of::<Terms>() + self.parts() * BLOCK_ROWS / 2
    }

    pub fn blocks_per_page(&self) -> usize {
        BODY_BYTES / self.block_bytes()
    }

    /// Encodes `rows` for the list of `centroid`. Also returns their mean squared distance from it.
    pub fn encode<'a>(
        &self,
        rows: impl Iterator<Item = Row<'a>>,
        centroid: &[f32],
        is_product: bool,
    ) -> (Blocks, f32) {
        let (mut blocks, mut codes, mut spread) = (Blocks::new(self), vec![0; self.parts()], 0.0);
        let mut residual = vec![0.0; centroid.len()];
        for row in rows {
            residual_of(row, centroid, &mut residual);
            let length = standardize(&mut residual);
            product::encode(&residual, &self.book, &mut codes);
            // A codeword that points badly would make the factor blow up.
            let least = 0.05 * (self.parts() * self.book.len()) as f32;
            let factor = length * (centroid.len() as f32).sqrt()
                / product::dot(&residual, &self.book, &codes).max(least);
            let bias = || length * length + 2.0 * factor * product::dot(centroid, &self.book, &codes);
            blocks.push(fastscan::fuse(&codes), if is_product { 0.0 } else { bias() }, factor);
            spread += length * length;
        }
        let spread = spread / blocks.rows.max(1) as f32;
        (blocks, spread)
    }

    pub fn tables(&self, query: &Query) -> Tables {
        let mut entries = vec![[0; 16]; self.parts()];
        let scale = product::fill_tables(&query.point, &self.book, &mut entries);
        let rounding = scale.step * (self.parts as f32 / 12.0).sqrt();
        Tables { entries, scale, rounding, distortion: self.distortion, is_product: query.gauge.is_product() }
    }
}

pub fn residual_of(row: Row, centroid: &[f32], residual: &mut [f32]) {
    residual.iter_mut().zip(centroid).for_each(|(residual, centroid)| *residual = -centroid);
    int8::add_scaled(residual, row.code, row.scale);
}

/// Scales `residual` so that its coordinates have variance one, and returns the length that it had.
fn standardize(residual: &mut [f32]) -> f32 {
    let length = exact::dot(residual, residual).sqrt() as f32;
    let scale = if length > 1e-20 { (residual.len() as f32).sqrt() / length } else { 0.0 };
    residual.iter_mut().for_each(|value| *value *= scale);
    length
}

/// Product codes, 32 rows to a block.
pub struct Blocks {
    words: Vec<f32>,
    block_bytes: usize,
    pub rows: usize,
}

impl Blocks {
    pub fn new(quantizer: &Quantizer) -> Blocks {
        Blocks { words: Vec::new(), block_bytes: quantizer.block_bytes(), rows: 0 }
    }

    /// Adds a row of another block.
    pub fn copy_row(&mut self, (terms, codes): (&Terms, &[u8]), row: usize) {
        self.push(fastscan::fused_codes(codes, row), terms.bias[row], terms.factor[row]);
    }

    fn push(&mut self, fused: impl Iterator<Item = u8>, bias: f32, factor: f32) {
        let (start, row) = (self.rows / BLOCK_ROWS * self.block_bytes / 4, self.rows % BLOCK_ROWS);
        if row == 0 {
            self.words.extend([f32::NAN; BLOCK_ROWS]);
            self.words.resize(start + self.block_bytes / 4, 0.0);
        }
        let (terms, block) =
            Terms::mut_from_prefix(self.words[start..].as_mut_bytes()).expect("words are aligned");
        (terms.bias[row], terms.factor[row]) = (bias, factor);
        fastscan::put_row(block, row, fused);
        self.rows += 1;
    }

    pub fn bytes(&self) -> &[u8] {
        self.words.as_bytes()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Terms, &[u8])> {
        blocks_in(self.bytes(), self.block_bytes)
    }
}

pub fn blocks_in(bytes: &[u8], block_bytes: usize) -> impl Iterator<Item = (&Terms, &[u8])> {
    bytes.chunks_exact(block_bytes).map(|block| Terms::ref_from_prefix(block).expect("blocks are aligned"))
}

/// How many standard deviations a product code's estimate is given, to miss little beside `miss`.
pub fn deviations_for(miss: f32) -> f32 {
    (0.35 - 0.42 * miss.ln()).max(1.0)
}

/// One query's look-up tables.
pub struct Tables {
    pub entries: Vec<[u8; 16]>,
    scale: TableScale,
    /// The standard deviation that rounding the entries adds to their sum.
    rounding: f32,
    distortion: f32,
    is_product: bool,
}

impl Tables {
    /// The standard deviation of a row's estimate, over its factor, in a list whose centroid has this score.
    pub fn deviation(&self, centroid_score: f32) -> f32 {
        let reach_squared = if self.is_product { 1.0 } else { centroid_score.max(0.0) };
        2.0 * (reach_squared * self.distortion * self.distortion + self.rounding * self.rounding).sqrt()
    }

    /// Makes a block's scores its estimates, less the centroid's score and `margin` times each factor.
    pub fn scale(&self, margin: f32) -> TableScale {
        TableScale { step: -2.0 * self.scale.step, start: -2.0 * self.scale.start - margin }
    }
}
