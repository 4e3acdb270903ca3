//! How a value lies in the `f32` words that the join passes about.

use crate::Value;
use crate::codec::Metric;
use vector_ann_kernels::sparse::Entries;
use zerocopy::IntoBytes;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Layout {
    /// The coordinates.
    #[default]
    Dense,
    /// The length, and the bytes padded with zeros.
    Bits,
    /// The number of dimensions, the indices and the values.
    Sparse,
}

pub(super) fn entries(words: &[f32]) -> Entries<'_> {
    let (indices, values) = words[1..].split_at(words.len() / 2);
    (zerocopy::transmute_ref!(indices), values)
}

impl Layout {
    pub fn pack_bits(len: usize, bytes: &[u8], words: &mut Vec<f32>) {
        words.clear();
        words.resize(1 + bytes.len().div_ceil(4), 0.0);
        words[0] = f32::from_bits(len as u32);
        words[1..].as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
    }

    pub fn pack_sparse(dimensions: usize, (indices, values): Entries, words: &mut Vec<f32>) {
        words.clear();
        words.push(f32::from_bits(dimensions as u32));
        words.extend(indices.iter().copied().map(f32::from_bits));
        words.extend_from_slice(values);
    }

    #[inline]
    pub fn dimensions(self, words: &[f32]) -> usize {
        if self == Layout::Dense { words.len() } else { words[0].to_bits() as usize }
    }

    pub fn is_zero(self, words: &[f32]) -> bool {
        match self {
            Layout::Dense => words.iter().all(|value| *value == 0.0),
            Layout::Bits => words[1..].iter().all(|word| word.to_bits() == 0),
            Layout::Sparse => Layout::Dense.is_zero(entries(words).1),
        }
    }

    pub(super) fn value(self, words: &[f32]) -> Value<'_> {
        let dimensions = self.dimensions(words);
        match self {
            Layout::Dense => words.into(),
            Layout::Bits => {
                Value::Bits { len: dimensions, bytes: words[1..].as_bytes()[..dimensions.div_ceil(8)].into() }
            }
            Layout::Sparse => {
                let (indices, values) = entries(words);
                Value::Sparse { dimensions, indices: indices.into(), values: values.into() }
            }
        }
    }

    /// What the SQL operator returns. Hamming and Jaccard are for bits, and the other metrics are not.
    #[inline]
    pub(super) fn distance(self, metric: Metric, a: &[f32], b: &[f32]) -> f64 {
        match self {
            Layout::Dense => metric.distance(a, b),
            Layout::Bits => metric.bit_distance(a[1..].as_bytes(), b[1..].as_bytes()),
            Layout::Sparse => metric.sparse_distance(entries(a), entries(b)),
        }
    }
}
