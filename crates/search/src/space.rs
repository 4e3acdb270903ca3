//! What a row's code is, and how far two codes are apart.

use crate::rows::Row;
use vector_ann_kernels::edges;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Space {
    /// Int8 coordinates after a rotation, for l2, cosine and inner product.
    Rotated,
}

impl Space {
    /// The measure that a graph is linked by.
    #[inline]
    pub fn separation(self, a: Row, b: Row) -> f32 {
        edges::length((a.code, a.scale), (b.code, b.scale))
    }
}
