//! What each type can hold.

use crate::{ANY_DIMENSIONS, Class, Refusal, Result};

pub const MAX_DENSE_DIMENSIONS: usize = 16_000;
pub const MAX_NON_ZERO: usize = 16_000;
const MAX_SPARSE_DIMENSIONS: usize = 1_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    Vector,
    Halfvec,
    Sparsevec,
}

impl Type {
    pub fn name(self) -> &'static str {
        ["vector", "halfvec", "sparsevec"][self as usize]
    }

    #[inline]
    pub fn max_dimensions(self) -> i64 {
        (if self == Type::Sparsevec { MAX_SPARSE_DIMENSIONS } else { MAX_DENSE_DIMENSIONS }) as i64
    }

    #[inline]
    pub fn holds(self, value: f32) -> bool {
        value.abs() < if self == Type::Halfvec { 65520.0 } else { f32::INFINITY }
    }

    /// The greatest magnitude that is stored as zero.
    #[inline]
    pub fn too_small(self) -> f32 {
        if self == Type::Halfvec { 1.0 / (1 << 25) as f32 } else { 0.0 }
    }

    #[inline]
    pub fn check_dimensions(self, dimensions: i64, typmod: i32) -> Result<usize> {
        if dimensions < 1 {
            refuse!(Data, "{} must have at least 1 dimension", self.name());
        }
        if dimensions > self.max_dimensions() {
            refuse!(Limit, "{} cannot have more than {} dimensions", self.name(), self.max_dimensions());
        }
        check_typmod(dimensions as usize, typmod).map(|()| dimensions as usize)
    }

    #[cold]
    pub fn not_finite(self, is_nan: bool) -> Box<Refusal> {
        let what = if is_nan { "NaN" } else { "infinite value" };
        Refusal::new(Class::Data, format_args!("{what} not allowed in {}", self.name()))
    }
}

#[inline]
pub fn check_typmod(dimensions: usize, typmod: i32) -> Result<()> {
    if typmod != ANY_DIMENSIONS && typmod as usize != dimensions {
        refuse!(Data, "expected {typmod} dimensions, not {dimensions}");
    }
    Ok(())
}

#[inline]
pub fn check_non_zero_count(count: usize) -> Result<()> {
    if count > MAX_NON_ZERO {
        refuse!(Limit, "sparsevec cannot have more than {MAX_NON_ZERO} non-zero elements");
    }
    Ok(())
}

/// They must ascend within the dimensions.
#[inline]
pub(crate) fn check_indices(indices: &[u32], dimensions: usize) -> Result<()> {
    let ascending = indices.windows(2).fold(true, |so_far, pair| so_far & (pair[0] < pair[1]));
    if ascending && indices.last().is_none_or(|last| (*last as usize) < dimensions) {
        return Ok(());
    }
    if indices.iter().any(|index| *index as usize >= dimensions) {
        let mut refusal = Refusal::new(Class::Data, format_args!("sparsevec index out of bounds"));
        refusal.hint =
            Some(format!("Indices run from 1 to {dimensions} in text, and from 0 in the binary format."));
        return Err(refusal);
    }
    let rule = if indices.is_sorted() { "not contain duplicates" } else { "be in ascending order" };
    refuse!(Data, "sparsevec indices must {rule}")
}

#[cold]
pub fn out_of_range(number: &str, type_name: &str) -> Box<Refusal> {
    Refusal::new(Class::Range, format_args!("\"{number}\" is out of range for type {type_name}"))
}
