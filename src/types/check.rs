//! Raises the errors for values past the types' limits.

use super::text::float_text;
use crate::error::raise;
use pgrx::PgSqlErrorCode::*;
use pgrx::pg_sys;
use vector_ann_formats::{Class, Refusal, Result, Type, out_of_range};
use vector_ann_kernels::elementwise;

#[inline(always)]
pub fn accepted<T>(outcome: Result<T>) -> T {
    outcome.unwrap_or_else(|refusal| refuse(*refusal))
}

#[cold]
pub fn refuse(Refusal { class, message, detail, hint }: Refusal) -> ! {
    let code = match class {
        Class::Data => ERRCODE_DATA_EXCEPTION,
        Class::Limit => ERRCODE_PROGRAM_LIMIT_EXCEEDED,
        Class::Protocol => ERRCODE_PROTOCOL_VIOLATION,
        Class::Range => ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE,
        Class::Syntax => ERRCODE_INVALID_TEXT_REPRESENTATION,
    };
    raise(code, message, detail, hint)
}

#[inline]
pub fn check_dimensions(of: Type, dimensions: usize, typmod: i32) -> usize {
    accepted(of.check_dimensions(dimensions as i64, typmod))
}

#[inline]
pub fn check_typmod(dimensions: usize, typmod: i32) {
    accepted(vector_ann_formats::check_typmod(dimensions, typmod));
}

/// Raises the operators' error unless two values have the same dimensions.
#[inline]
pub fn check_same_dimensions(of: Type, a: usize, b: usize) {
    #[cold]
    fn differ(of: Type, a: usize, b: usize) -> ! {
        raise!(ERRCODE_DATA_EXCEPTION, "different {} dimensions {a} and {b}", of.name())
    }
    if a != b {
        differ(of, a, b);
    }
}

#[inline]
pub fn check_values(of: Type, values: &[f32]) {
    if !of.holds(elementwise::largest(values))
        && let Some(&first) = values.iter().find(|value| !of.holds(**value))
    {
        refuse(*if first.is_finite() {
            out_of_range(&float_text(first), of.name())
        } else {
            of.not_finite(first.is_nan())
        });
    }
}

fn typmod(of: Type, modifiers: *mut pg_sys::ArrayType) -> i32 {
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
    let (name, most) = (of.name(), of.max_dimensions());
    if dimensions < 1 {
        raise!(ERRCODE_INVALID_PARAMETER_VALUE, "dimensions for type {name} must be at least 1");
    }
    if i64::from(dimensions) > most {
        raise!(ERRCODE_INVALID_PARAMETER_VALUE, "dimensions for type {name} cannot exceed {most}");
    }
    dimensions
}

sql_functions! {
    fn vector_typmod(modifiers: *mut pg_sys::ArrayType) -> i32 { typmod(Type::Vector, modifiers) }
    fn halfvec_typmod(modifiers: *mut pg_sys::ArrayType) -> i32 { typmod(Type::Halfvec, modifiers) }
    fn sparsevec_typmod(modifiers: *mut pg_sys::ArrayType) -> i32 { typmod(Type::Sparsevec, modifiers) }
}
