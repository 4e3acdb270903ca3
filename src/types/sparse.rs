//! Building a `sparsevec`, and its functions.

use super::Sparse;
use super::check::{accepted, check_typmod};
use super::datum::{Scratch, View};
use super::dense::normalize;
use super::element::Floats;
use super::output::Output;
use pgrx::pg_sys::Datum;
use vector_ann_formats::check_non_zero_count;
use vector_ann_kernels::elementwise;
use zerocopy::transmute_mut;

/// A new value with room for `count` entries.
#[inline(always)]
pub fn zeros(dimensions: usize, count: usize) -> Output {
    accepted(check_non_zero_count(count));
    Output::varlena([dimensions as u32, count as u32, 0], 8 * count)
}

/// A new value with `count` entries, whose indices and values `fill` writes.
#[inline(always)]
pub fn build(dimensions: usize, count: usize, fill: impl FnOnce(&mut [u32], &mut [f32])) -> Output {
    let mut output = zeros(dimensions, count);
    let (indices, values) = output.body::<u32>().split_at_mut(count);
    fill(indices, transmute_mut!(values));
    output
}

#[inline]
pub fn from_dense(dense: &[f32]) -> Output {
    build(dense.len(), elementwise::count_non_zero(dense), |indices, values| {
        elementwise::gather_non_zero(dense, indices, values);
    })
}

sql_functions! {
    in sparsevec:

    fn fit_typmod(vector: Datum, typmod: i32) -> Datum {
        let mut scratch = Scratch::default();
        // SAFETY: the function is declared on this type.
        check_typmod(Sparse::of(unsafe { scratch.payload(vector) }).dimensions, typmod);
        scratch.take_copy().unwrap_or(vector)
    }

    fn norm(vector: Sparse) -> f64 {
        elementwise::norm(vector.values)
    }

    fn l2_normalize(vector: Sparse) -> Output {
        let mut room = Floats::new();
        let scaled = room.zeros(vector.values.len());
        normalize(vector.values, scaled);
        let count = elementwise::count_non_zero(scaled);
        build(vector.dimensions, count, |indices, values| {
            if count == scaled.len() {
                indices.copy_from_slice(vector.indices);
                values.copy_from_slice(scaled);
            } else {
                elementwise::gather_non_zero(scaled, indices, values);
                indices.iter_mut().for_each(|index| *index = vector.indices[*index as usize]);
            }
        })
    }
}
