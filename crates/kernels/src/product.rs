//! Product codes of four bits a part, with one codebook for all the parts of a rotated vector.
//!
//! Of `parts` parts, part `p` holds the coordinates `p`, `p + parts`, `p + 2 * parts` and so on, one for
//! each row of the codebook.

use crate::int8::{ROUNDER, largest_magnitude};
use crate::lanes::{Lanes, sum_terms};

/// One coordinate of each of the 16 codewords.
pub type BookRow = [f32; 16];

dispatch! {
    /// Fills `codes` with each part's nearest codeword.
    pub fn encode(values: &[f32], book: &[BookRow], codes: &mut [u8]) {
        let parts = codes.len();
        let mut halved_norms = [0.0f32; 16];
        for row in book {
            halved_norms = std::array::from_fn(|word| halved_norms[word] + 0.5 * row[word] * row[word]);
        }
        for (chunk, codes) in codes.chunks_mut(16).enumerate() {
            let mut coordinates = [[0.0f32; 16]; 4];
            for (at, coordinates) in coordinates.iter_mut().enumerate().take(book.len()) {
                let values = &values[at * parts + 16 * chunk..];
                match values.first_chunk() {
                    Some(whole) => *coordinates = *whole,
                    None => coordinates[..values.len()].copy_from_slice(values),
                }
            }
            let (mut least, mut nearest) = ([f32::INFINITY; 16], [0u32; 16]);
            for word in 0..16 {
                let mut costs = [halved_norms[word]; 16];
                for (coordinates, row) in coordinates.iter().zip(book) {
                    costs = std::array::from_fn(|lane| costs[lane] - coordinates[lane] * row[word]);
                }
                for lane in 0..16 {
                    let nearer = costs[lane] < least[lane];
                    nearest[lane] = if nearer { word as u32 } else { nearest[lane] };
                    least[lane] = if nearer { costs[lane] } else { least[lane] };
                }
            }
            codes.copy_from_slice(&nearest.map(|word| word as u8)[..codes.len()]);
        }
    }
}

dispatch! {
    /// The inner product of `values` with the vector that `codes` stand for.
    pub fn dot<L>(values: &[f32], book: &[BookRow], codes: &[u8]) -> f32 {
        let mut sum = 0.0;
        for (row, values) in book.iter().zip(values.chunks_exact(codes.len())) {
            sum += sum_terms::<L, 1, _, _>(values, codes, |value, code| [value * row[code as usize & 15]])[0];
        }
        sum
    }
}

/// Turns a sum of table entries back into an inner product: `step * sum + start`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TableScale {
    pub step: f32,
    pub start: f32,
}

dispatch! {
    /// Fills each part's table with its inner products with the codewords, scaled to 0..=126.
    pub fn fill_tables<L>(values: &[f32], book: &[BookRow], tables: &mut [[u8; 16]]) -> TableScale {
        let parts = tables.len();
        let mut products = vec![[0.0f32; 16]; parts];
        for (row, values) in book.iter().zip(values.chunks_exact(parts)) {
            for (products, value) in products.iter_mut().zip(values) {
                *products = L::add(*products, std::array::from_fn(|word| value * row[word]));
            }
        }
        let step = (largest_magnitude(products.as_flattened()) / 63.0).max(f32::MIN_POSITIVE);
        let inverse = step.recip();
        for (entry, product) in tables.as_flattened_mut().iter_mut().zip(products.as_flattened()) {
            *entry = (product * inverse + (ROUNDER + 63.0)).to_bits() as u8;
        }
        TableScale { step, start: -63.0 * step * parts as f32 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, floats, on_every_level};

    #[test]
    fn codes_are_nearest_and_tables_add_up_to_the_product() {
        for (parts, depth) in [(4, 4), (16, 1), (64, 2), (76, 4)] {
            let (values, query, book) =
                (floats(1, parts * depth), floats(2, parts * depth), floats(3, 16 * depth));
            let book = book.as_chunks().0;
            let codes = on_every_level(|| {
                let mut codes = vec![0; parts];
                encode(&values, book, &mut codes);
                codes
            });
            let mut expected = 0.0;
            for (part, &code) in codes.iter().enumerate() {
                let cost = |word: usize| -> f32 {
                    (0..depth).map(|at| (values[at * parts + part] - book[at][word]).powi(2)).sum()
                };
                assert!((0..16).all(|word| cost(code as usize) <= cost(word) + 1e-5));
                expected +=
                    (0..depth).map(|at| query[at * parts + part] * book[at][code as usize]).sum::<f32>();
            }
            assert_close(on_every_level(|| dot(&query, book, &codes)), expected);

            let (tables, scale) = on_every_level(|| {
                let mut tables = vec![[0; 16]; parts];
                let scale = fill_tables(&query, book, &mut tables);
                (tables, scale)
            });
            let sum: f32 = tables.iter().zip(&codes).map(|(table, code)| table[*code as usize] as f32).sum();
            assert!(
                (scale.step * sum + scale.start - expected).abs() <= 1.5 * scale.step * (parts as f32).sqrt()
            );
        }
    }
}
