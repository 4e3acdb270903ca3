//! What a row's code is, and how far two codes are apart.

use crate::rows::{Row, Rows};
use crate::sparse::entries;
use vector_ann_kernels::{bits, edges, int8, sparse};
use zerocopy::IntoBytes;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Space {
    /// Int8 coordinates after a rotation, for l2, cosine and inner product.
    Rotated,
    /// Int8 coordinates as they are, for l1.
    Manhattan,
    /// The bits themselves.
    Hamming,
    Jaccard,
    /// The entries of a sparse vector, which for cosine has been normalized.
    SparseL2,
    SparseL1,
    /// For inner product, under which the nearest rows by l2 would be just the shortest.
    SparseAngle,
}

impl Space {
    pub fn is_sparse(self) -> bool {
        matches!(self, Space::SparseL2 | Space::SparseL1 | Space::SparseAngle)
    }

    /// The [`Space::separation`] of `own` from each of `others`.
    pub fn separations(self, own: Row, others: &Rows, separations: &mut [f32]) {
        let (code, records, stride) = (own.code.as_bytes(), others.bytes(), others.stride());
        match self {
            Space::Hamming => bits::hamming_each(code, records, stride, separations),
            Space::Jaccard => bits::jaccard_each(code, records, stride, separations),
            _ => separations
                .iter_mut()
                .zip(others.iter())
                .for_each(|(apart, other)| *apart = self.separation(own, other)),
        }
    }

    /// The measure that a graph is linked by.
    #[inline]
    pub fn separation(self, a: Row, b: Row) -> f32 {
        match self {
            Space::Rotated => edges::length((a.code, a.scale), (b.code, b.scale)),
            Space::Manhattan => int8::l1_codes((a.code, a.scale), (b.code, b.scale)),
            Space::Hamming => bits::hamming(a.code.as_bytes(), b.code.as_bytes()) as f32,
            Space::Jaccard => bits::jaccard(a.code.as_bytes(), b.code.as_bytes()) as f32,
            Space::SparseL2 => sparse::l2_squared(entries(a), entries(b)) as f32,
            Space::SparseL1 => sparse::l1(entries(a), entries(b)) as f32,
            Space::SparseAngle => sparse::cosine_distance(entries(a), entries(b)).min(2.0) as f32,
        }
    }
}
