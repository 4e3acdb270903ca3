//! Product codes of residuals, and the estimates that they give.
//!
//! A row at `c + r` in the list of centroid `c` gets the codeword `w` that is nearest to the direction of
//! `r`. With `factor = |r|² / <w, r>`, the product `factor * <q, w>` estimates `<q, r>` without bias. So
//! `|q - c - r|² ≈ |q - c|² + bias - 2 * factor * <q, w>`, where `bias = |r|² + 2 * factor * <c, w>`, and one
//! table of `<q, w>` serves a query in every list.
//!
//! The codes describe the first coordinates of `r`, or with a learned rotation its products with the [`axes`].

use super::axes;
use super::blocks::Blocks;
use super::remainder::Remainder;
use crate::Result;
use crate::query::Query;
use crate::rows::Row;
use crate::store::{BODY_BYTES, Extent, Store};
use serde::{Deserialize, Serialize};
use vector_ann_kernels::fastscan::{self, BLOCK_ROWS, PARTS_STEP, Terms};
use vector_ann_kernels::panel::Panel;
use vector_ann_kernels::product::{self, BookRow, TableScale};
use vector_ann_kernels::{exact, int8};

/// With more, a block of codes would not fit in a page.
pub const MAX_CODE_BYTES: u32 = 240;
const _: () = assert!(2 * MAX_CODE_BYTES as usize <= vector_ann_kernels::fastscan::MAX_PARTS);
const DEFAULT_MAX_PARTS: usize = 256;
pub const MAX_DEPTH: usize = 4;
const TRAINING_ROUNDS: usize = 12;
/// How many coordinates of residuals are enough to train on.
pub const TRAINING_VALUES: usize = 1 << 17;

#[derive(Clone, Serialize, Deserialize)]
pub struct Quantizer {
    parts: u32,
    /// Either rotation makes all parts alike, so they share one codebook.
    book: Vec<BookRow>,
    /// The standard deviation of `<q, w>` around what it should be, for a unit `q`.
    pub(super) distortion: f32,
    /// A learned rotation, once it has been stored.
    pub(super) axes: Option<Extent>,
    pub(super) remainder: Remainder,
}

/// How many parts a code has. Without a record to refine it, a row is worth a larger code.
pub fn part_count(width: usize, code_bytes: Option<u32>, is_compact: bool) -> usize {
    match (code_bytes, width) {
        (Some(bytes), _) => (2 * bytes as usize).next_multiple_of(PARTS_STEP).min(width),
        (None, ..=48) => width,
        (None, ..=96) => width / 2,
        (None, _) if is_compact => (width / 2).min(2 * MAX_CODE_BYTES as usize),
        (None, _) => (width / MAX_DEPTH).min(DEFAULT_MAX_PARTS),
    }
}

impl Quantizer {
    /// For the fixed rotation. `directions` are [`standardize`]d residuals; with none, the codebook is a fair guess.
    pub fn train(width: usize, parts: usize, directions: &[&[f32]]) -> Quantizer {
        let depth = (width / parts).min(MAX_DEPTH);
        let mut quantizer =
            Quantizer::from_grid(width, parts, &vec![(MAX_DEPTH / depth, 1.0); depth], directions);
        // The floor is for rows unlike the few that a small or degenerate sample held.
        let floor = [0.09, 0.28, 0.4, 0.4][depth - 1] * ((parts * depth) as f32 / width as f32).sqrt();
        quantizer.distortion = quantizer.distortion.max(floor);
        quantizer
    }

    /// For a learned rotation, which `directions` have been through. Each bit goes where most variance is left.
    pub fn train_in_tiers(width: usize, parts: usize, depth: usize, directions: &[&[f32]]) -> Quantizer {
        let spread = |tier: usize| {
            let values = directions.iter().map(|direction| &direction[tier * parts..][..parts]);
            let sum: f64 = values.map(|values| exact::dot(values, values)).sum();
            (sum / (parts * directions.len().max(1)) as f64).sqrt() as f32
        };
        let mut grid: Vec<(usize, f32)> = (0..depth).map(|tier| (0, spread(tier))).collect();
        for _ in 0..MAX_DEPTH {
            let left = |(bits, spread): &(usize, f32)| spread / (1 << bits) as f32;
            grid.iter_mut()
                .max_by(|a, b| left(a).total_cmp(&left(b)))
                .into_iter()
                .for_each(|tier| tier.0 += 1);
        }
        let kept: f32 = grid.iter().map(|(_, spread)| spread * spread * parts as f32).sum();
        let remainder = Remainder::usually(1.0 - kept / width as f32);
        Quantizer { remainder, ..Quantizer::from_grid(width, parts, &grid, directions) }
    }

    /// Codewords start on an even grid, with some bits and a spread for each coordinate.
    fn from_grid(width: usize, parts: usize, grid: &[(usize, f32)], directions: &[&[f32]]) -> Quantizer {
        let mut used = 0;
        let row = |(bits, spread): &(usize, f32)| {
            let (shift, levels) = (used, 1 << bits);
            used += bits;
            let level = |word: usize| ((word >> shift) % levels) as f32 + 0.5;
            std::array::from_fn(|word| {
                spread * ((level(word) / levels as f32 - 0.5) * 4.0 + word as f32 * 1e-3)
            })
        };
        let book = grid.iter().map(row).collect();
        let mut quantizer = Quantizer {
            parts: parts as u32,
            book,
            distortion: 1.0,
            axes: None,
            remainder: Remainder::default(),
        };
        for _ in 0..if directions.is_empty() { 0 } else { TRAINING_ROUNDS } {
            quantizer.improve(width as f32, directions);
        }
        quantizer
    }

    /// One round of Lloyd's algorithm, which also measures the distortion.
    fn improve(&mut self, width: f32, directions: &[&[f32]]) {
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
            stray += (length_squared - product::dot(direction, &self.book, &codes).powi(2) / width) / width;
        }
        self.book = sums.iter().map(|sums| std::array::from_fn(|word| sums[word] / counts[word])).collect();
        self.distortion = (stray / directions.len() as f32).max(0.0).sqrt();
    }

    pub fn suits(&self, width: usize) -> bool {
        (1..=2 * MAX_CODE_BYTES).contains(&self.parts)
            && self.parts().is_multiple_of(PARTS_STEP)
            && (1..=MAX_DEPTH).contains(&self.book.len())
            && self.coordinates() <= width
            && self.axes.is_none_or(|axes| axes.len == axes::stored_bytes(self.coordinates(), width))
    }

    pub fn parts(&self) -> usize {
        self.parts as usize
    }

    /// How many coordinates the codes describe.
    pub fn coordinates(&self) -> usize {
        self.parts() * self.book.len()
    }

    /// A block is its [`Terms`] and then its codes.
    pub fn block_bytes(&self) -> usize {
        size_of::<Terms>() + self.parts() * BLOCK_ROWS / 2
    }

    pub fn blocks_per_page(&self) -> usize {
        BODY_BYTES / self.block_bytes()
    }

    /// For one query. A learned rotation is multiplied where it lies.
    pub fn tables(&self, store: &dyn Store, query: &Query) -> Result<Tables> {
        let turned = self.axes.map(|axes| axes::turn_stored(store, axes, self.coordinates(), query.row()));
        Ok(self.tables_of(query, turned.transpose()?.as_deref()))
    }

    fn tables_of(&self, query: &Query, turned: Option<&[f32]>) -> Tables {
        let mut entries = vec![[0; 16]; self.parts()];
        let scale = product::fill_tables(turned.unwrap_or(&query.point), &self.book, &mut entries);
        // It is the query's int8 code that was turned, and a codeword's coordinates have a variance under one.
        let own_error = if turned.is_some() { query.row().error } else { 0.0 };
        let rounding = (scale.step * (self.parts as f32 / 12.0).sqrt()).hypot(own_error);
        let is_product = query.gauge.is_product();
        let remainder = if is_product { Remainder::default() } else { self.remainder };
        Tables { entries, scale, rounding, distortion: self.distortion, remainder, is_product }
    }
}

/// A quantizer with its learned rotation in memory, for many rows or queries.
#[derive(Clone)]
pub struct Encoder {
    pub quantizer: Quantizer,
    pub(super) axes: Option<Panel>,
}

impl Encoder {
    pub fn load(store: &dyn Store, quantizer: &Quantizer, width: usize) -> Result<Encoder> {
        let axes = quantizer.axes.map(|axes| axes::read(store, axes, quantizer.coordinates(), width));
        Ok(Encoder { quantizer: quantizer.clone(), axes: axes.transpose()? })
    }

    pub fn tables(&self, query: &Query) -> Tables {
        let turned = self.axes.as_ref().map(|axes| axes::turn(axes, [query.row()]).concat());
        self.quantizer.tables_of(query, turned.as_deref())
    }

    /// Encodes `rows` for the list of `centroid`. Also returns the sum of their squared distances from it.
    pub fn encode<'a>(
        &self,
        rows: impl Iterator<Item = Row<'a>>,
        centroid: Row,
        is_product: bool,
    ) -> (Blocks, f32) {
        let (quantizer, centre, rows) = (&self.quantizer, centroid.decode(), rows.collect::<Vec<_>>());
        let (mut blocks, mut codes, mut spread) = (Blocks::new(quantizer), vec![0; quantizer.parts()], 0.0);
        let (book, width, mut residual) = (&quantizer.book, centre.len() as f32, vec![0.0; centre.len()]);
        let turned_centre = self.axes.as_ref().map(|axes| axes::turn(axes, [centroid]).concat());
        for rows in rows.chunks(axes::BATCH) {
            let mut turned = self.axes.as_ref().map(|axes| axes::turn(axes, rows.iter().copied()));
            for (at, row) in rows.iter().enumerate() {
                residual_of(*row, &centre, &mut residual);
                let length = standardize(&mut residual);
                let (direction, centre) = match turned.as_mut().zip(turned_centre.as_ref()) {
                    None => (&residual, &centre),
                    Some((turned, centre)) => {
                        let scale = standard_scale(length, residual.len());
                        turned[at]
                            .iter_mut()
                            .zip(centre)
                            .for_each(|(value, centre)| *value = (*value - centre) * scale);
                        (&turned[at], centre)
                    }
                };
                product::encode(direction, book, &mut codes);
                // The share of the residual that the estimate stands for, and the share that the bias does.
                let (covered, credited) = match self.axes {
                    None => (1.0, 0.0),
                    Some(_) => quantizer
                        .remainder
                        .shares(exact::dot(direction, direction) as f32 / width, is_product),
                };
                // A codeword that points badly would make the factor blow up.
                let least = 0.05 * quantizer.coordinates() as f32;
                let factor =
                    covered * length * width.sqrt() / product::dot(direction, book, &codes).max(least);
                let bias = match is_product {
                    true => -2.0 * credited * length,
                    false => {
                        (1.0 - 2.0 * credited) * length * length
                            + 2.0 * factor * product::dot(centre, book, &codes)
                    }
                };
                blocks.push(fastscan::fuse(&codes), bias, factor);
                spread += length * length;
            }
        }
        (blocks, spread)
    }
}

pub fn residual_of(row: Row, centroid: &[f32], residual: &mut [f32]) {
    residual.iter_mut().zip(centroid).for_each(|(residual, centroid)| *residual = -centroid);
    int8::add_scaled(residual, row.code, row.scale);
}

/// Scales `residual` so that its coordinates have variance one, and returns the length that it had.
pub fn standardize(residual: &mut [f32]) -> f32 {
    let length = exact::dot(residual, residual).sqrt() as f32;
    let scale = standard_scale(length, residual.len());
    residual.iter_mut().for_each(|value| *value *= scale);
    length
}

fn standard_scale(length: f32, width: usize) -> f32 {
    if length > 1e-20 { (width as f32).sqrt() / length } else { 0.0 }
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
    pub(super) rounding: f32,
    distortion: f32,
    pub remainder: Remainder,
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
