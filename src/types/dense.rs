//! Arithmetic and other functions of `vector` and `halfvec`.

use super::check::{check_dimensions, check_same_dimensions, check_typmod};
use super::element::{Element, Floats};
use super::output::Output;
use super::repeated::Repeated;
use super::with_dense;
use pgrx::pg_sys::{self, Datum};
use vector_ann_formats::ANY_DIMENSIONS;
use vector_ann_kernels::elementwise;

#[inline(always)]
fn arithmetic<T: Element>(a: &[T], b: &[T], kernel: impl Fn(&[f32], &[f32], &mut [f32]) -> f32) -> Output {
    check_same_dimensions(T::TYPE, a.len(), b.len());
    T::build(a.len(), |out| {
        if !T::TYPE.holds(kernel(T::widen(a, &mut Floats::new()), T::widen(b, &mut Floats::new()), out)) {
            raise!(ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE, "value out of range: overflow");
        }
    })
}

/// An out-of-line value's size gives its dimensions, so it is not fetched.
///
/// # Safety
/// `datum` is a vector of `T`.
#[inline(always)]
unsafe fn dimensions<T: Element>(datum: Datum) -> usize {
    // SAFETY: the caller's promise.
    unsafe {
        if *datum.cast_mut_ptr::<u8>() == 1 {
            return (pg_sys::toast_raw_datum_size(datum) - 8) / size_of::<T>();
        }
        with_dense(datum, <[T]>::len)
    }
}

dense_functions! {
    fn dims(vector: Datum) -> i32 {
        // SAFETY: the function is declared on this type.
        unsafe { dimensions::<T>(vector) as i32 }
    }

    fn fit_typmod(vector: Datum, typmod: i32) -> Datum {
        // SAFETY: the function is declared on this type.
        check_typmod(unsafe { dimensions::<T>(vector) }, typmod);
        vector
    }

    fn add(a: Repeated<&[T]>, b: Repeated<&[T]>) -> Output {
        arithmetic(a.0, b.0, elementwise::add)
    }

    fn sub(a: Repeated<&[T]>, b: Repeated<&[T]>) -> Output {
        arithmetic(a.0, b.0, elementwise::subtract)
    }

    fn mul(a: Repeated<&[T]>, b: Repeated<&[T]>) -> Output {
        arithmetic(a.0, b.0, |a, b, out| {
            if elementwise::product_vanishes(a, b, T::TYPE.too_small()) {
                raise!(ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE, "value out of range: underflow");
            }
            elementwise::multiply(a, b, out)
        })
    }

    fn concat(a: Repeated<&[T]>, b: Repeated<&[T]>) -> Output {
        let len = check_dimensions(T::TYPE, a.0.len() + b.0.len(), ANY_DIMENSIONS);
        let mut output = T::zeros(len);
        let (front, back) = output.body().split_at_mut(a.0.len());
        front.copy_from_slice(a.0);
        back.copy_from_slice(b.0);
        output
    }

    /// Positions count from 1, and those outside the vector are left out, as by `substring`.
    fn subvector(elements: &[T], start: i32, count: i32) -> Output {
        let first = i64::from(start).max(1) - 1;
        let end = (i64::from(start) - 1 + i64::from(count)).min(elements.len() as i64);
        let mut output = T::zeros(check_dimensions(T::TYPE, (end - first).max(0) as usize, ANY_DIMENSIONS));
        output.body().copy_from_slice(&elements[first as usize..end as usize]);
        output
    }

    fn norm(elements: &[T]) -> f64 {
        elementwise::norm(T::widen(elements, &mut Floats::new()))
    }

    fn l2_normalize(elements: &[T]) -> Output {
        T::build(elements.len(), |out| normalize(T::widen(elements, &mut Floats::new()), out))
    }

    fn binary_quantize(elements: &[T]) -> Output {
        let mut output = Output::varlena(elements.len() as u32, elements.len().div_ceil(8));
        elementwise::mark_positive(T::widen(elements, &mut Floats::new()), output.body());
        output
    }
}

/// Leaves `out` alone if `values` are all zero.
#[inline]
pub fn normalize(values: &[f32], out: &mut [f32]) {
    let norm = elementwise::norm(values);
    if norm > 0.0 {
        elementwise::divide(values, norm, out);
    }
}
