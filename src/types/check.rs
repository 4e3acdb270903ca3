//! The limits of the types, and the errors for values past them.

use super::Kind;
use super::text::float_text;
use pgrx::pg_sys;
use vector_ann_kernels::elementwise;

pub const MAX_DENSE_DIMENSIONS: usize = 16_000;
pub const MAX_NON_ZERO: usize = 16_000;
const MAX_SPARSE_DIMENSIONS: usize = 1_000_000_000;

/// The type modifier of a type declared without dimensions.
pub const ANY_DIMENSIONS: i32 = -1;

impl Kind {
    fn max_dimensions(self) -> i64 {
        (if self == Kind::Sparsevec { MAX_SPARSE_DIMENSIONS } else { MAX_DENSE_DIMENSIONS }) as i64
    }

    /// The least magnitude that cannot be stored.
    #[inline]
    pub(super) fn too_large(self) -> f32 {
        if self == Kind::Halfvec { 65520.0 } else { f32::INFINITY }
    }

    /// The greatest magnitude that is stored as zero.
    #[inline]
    pub(super) fn too_small(self) -> f32 {
        if self == Kind::Halfvec { 1.0 / (1 << 25) as f32 } else { 0.0 }
    }

    #[inline]
    pub(super) fn check_dimensions(self, dimensions: i64, typmod: i32) -> usize {
        if dimensions < 1 {
            raise!(ERRCODE_DATA_EXCEPTION, "{} must have at least 1 dimension", self.name());
        }
        if dimensions > self.max_dimensions() {
            let (name, most) = (self.name(), self.max_dimensions());
            raise!(ERRCODE_PROGRAM_LIMIT_EXCEEDED, "{name} cannot have more than {most} dimensions");
        }
        check_typmod(dimensions as usize, typmod);
        dimensions as usize
    }

    /// Raises the operators' error unless two values have the same dimensions.
    #[inline]
    pub fn check_same_dimensions(self, a: usize, b: usize) {
        #[cold]
        fn differ(kind: Kind, a: usize, b: usize) -> ! {
            let what = if kind == Kind::Bit { "lengths" } else { "dimensions" };
            raise!(ERRCODE_DATA_EXCEPTION, "different {} {what} {a} and {b}", kind.name())
        }
        if a != b {
            differ(self, a, b);
        }
    }

    #[inline]
    pub(super) fn check_values(self, values: &[f32]) {
        if !self.holds(elementwise::largest(values))
            && let Some(first) = values.iter().find(|value| !self.holds(**value))
        {
            self.refuse(*first);
        }
    }

    #[inline]
    pub(super) fn holds(self, value: f32) -> bool {
        value.abs() < self.too_large()
    }

    #[cold]
    pub(super) fn refuse(self, value: f32) -> ! {
        if value.is_finite() {
            out_of_range(&float_text(value), self.name());
        }
        let what = if value.is_nan() { "NaN" } else { "infinite value" };
        raise!(ERRCODE_DATA_EXCEPTION, "{what} not allowed in {}", self.name())
    }

    fn typmod(self, modifiers: *mut pg_sys::ArrayType) -> i32 {
        let mut count = 0;
        // SAFETY: the argument is a `cstring[]`, from which PostgreSQL makes `count` integers.
        let dimensions = unsafe {
            let modifiers = pg_sys::pg_detoast_datum(modifiers.cast());
            let integers = pg_sys::ArrayGetIntegerTypmods(modifiers.cast(), &mut count);
            if count != 1 {
                raise!(ERRCODE_INVALID_PARAMETER_VALUE, "invalid type modifier");
            }
            *integers
        };
        let (name, most) = (self.name(), self.max_dimensions());
        if dimensions < 1 {
            raise!(ERRCODE_INVALID_PARAMETER_VALUE, "dimensions for type {name} must be at least 1");
        }
        if i64::from(dimensions) > most {
            raise!(ERRCODE_INVALID_PARAMETER_VALUE, "dimensions for type {name} cannot exceed {most}");
        }
        dimensions
    }
}

#[inline]
pub fn check_typmod(dimensions: usize, typmod: i32) {
    if typmod != ANY_DIMENSIONS && typmod as usize != dimensions {
        raise!(ERRCODE_DATA_EXCEPTION, "expected {typmod} dimensions, not {dimensions}");
    }
}

#[inline]
pub fn check_non_zero_count(count: usize) {
    if count > MAX_NON_ZERO {
        raise!(
            ERRCODE_PROGRAM_LIMIT_EXCEEDED,
            "sparsevec cannot have more than {MAX_NON_ZERO} non-zero elements"
        );
    }
}

#[cold]
pub fn out_of_range(number: &str, type_name: &str) -> ! {
    raise!(ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE, "\"{number}\" is out of range for type {type_name}")
}

sql_functions! {
    fn vector_typmod(modifiers: *mut pg_sys::ArrayType) -> i32 { Kind::Vector.typmod(modifiers) }
    fn halfvec_typmod(modifiers: *mut pg_sys::ArrayType) -> i32 { Kind::Halfvec.typmod(modifiers) }
    fn sparsevec_typmod(modifiers: *mut pg_sys::ArrayType) -> i32 { Kind::Sparsevec.typmod(modifiers) }
}
